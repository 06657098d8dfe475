"""Conversion of a design's prompts and answers to tokens, and the names of token positions."""
