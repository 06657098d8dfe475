"""Function-vector tasks: their pairs, splits and prompts."""
