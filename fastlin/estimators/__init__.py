"""scikit-learn estimators: they check parameters, call a solver and set fitted attributes."""
