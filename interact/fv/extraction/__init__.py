"""Extraction of function vectors from few-shot prompts."""
