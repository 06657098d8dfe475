"""A common interface to both TransformerLens model classes."""
