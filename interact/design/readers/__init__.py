"""Readers that build a design from a table, from pairs or from a TOML file."""
