"""Prompt templates, their slots and their variants."""
