"""The coefficients of the methods. `README.md` gives the file format and the sources."""
