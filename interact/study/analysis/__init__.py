"""Measurements of the terms: accuracy, geometry, attention and the logit lens."""
