"""Linear systems and determinants, by triangular factorisations."""
