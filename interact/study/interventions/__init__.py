"""Causal experiments: ablation, patching, steering and transplants."""
