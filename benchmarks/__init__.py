"""Work-precision and compile-time benchmarks. Run them with `make bench`."""
