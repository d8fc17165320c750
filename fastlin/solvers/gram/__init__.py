"""The Gram method: p×p algebra on the moments from one pass over the rows."""
