"""Two-point boundary-value problems, by collocation at Gauss points on an adaptive mesh.

Ascher, Mattheij & Russell, Numerical Solution of Boundary Value Problems for Ordinary Differential
Equations, SIAM, 1995, chapters 5, 8 and 9.
"""
