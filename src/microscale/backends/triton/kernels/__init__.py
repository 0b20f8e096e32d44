"""Code that runs on the GPU. Names in capitals are compile-time constants.

Triton 3.6 can pass a dataclass to a function only from a variable annotated `tl.constexpr`.
"""
