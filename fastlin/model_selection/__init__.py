"""Cross-validation folds, test errors and regression metrics."""
