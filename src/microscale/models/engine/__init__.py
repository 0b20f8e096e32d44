"""The inference engine: a scheduler, per-layer states, and models bound to primitives."""
