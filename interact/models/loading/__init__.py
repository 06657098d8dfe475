"""Loading of checkpoints, and their conversion to a TransformerLens model."""
