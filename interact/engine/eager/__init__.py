"""The eager backends, which run the model's own forward pass under hooks."""
