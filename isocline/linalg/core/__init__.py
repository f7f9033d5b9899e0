"""What every routine uses: safe arithmetic, the choice of route, and the calling convention."""
