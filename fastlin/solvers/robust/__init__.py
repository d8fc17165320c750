"""Huber and quantile regression, in a few passes over the rows. `passes` gives the method."""
