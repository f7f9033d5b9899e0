"""Work-precision, compile-time and gradient benchmarks. Run them with `make bench`."""
