"""The performance report: a Markdown page with charts, made from one run of the suite."""
