"""The tokens, activations, terms and scores that all experiments on a design share."""
