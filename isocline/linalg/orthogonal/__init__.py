"""QR and singular value decompositions, and what follows from them."""
