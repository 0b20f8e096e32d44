"""Prefill and decode for `generate`, through the fast decoder or the model's own forward pass."""
