"""Model loading, and a common interface to HookedTransformer and TransformerBridge."""
