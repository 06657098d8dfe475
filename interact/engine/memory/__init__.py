"""The memory budget, and eviction of cached activations."""
