"""Prompt templates, factors, cells and answers. It does not import torch."""
