"""Evaluation of function vectors by steering, patching and the logit lens."""
