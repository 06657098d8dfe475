"""The cells of a design: which combinations of levels run, and their values."""
