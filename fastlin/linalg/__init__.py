"""Symmetric linear systems in float64 and double-double, independent of rows and models."""
