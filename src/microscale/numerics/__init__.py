"""The arithmetic of formats, gates and routing in plain PyTorch, which the kernels must match."""
