"""The working-set method, for sparse solutions: moments of only the candidate features."""
