"""Fitted models as JSON, SQL and ONNX. Importing these modules loads only the standard library."""
