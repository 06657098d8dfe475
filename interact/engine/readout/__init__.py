"""Readouts, which reduce the final hidden states to scores or generated tokens."""
