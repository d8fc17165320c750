"""Absorbing fixed effects: subtracting from each column its least-squares fit on some factors."""
