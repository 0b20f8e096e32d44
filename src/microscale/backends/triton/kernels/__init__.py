"""Code that runs on the GPU. Names in capitals are compile-time constants.

Triton 3.6 takes a record as an argument only from a variable marked `tl.constexpr`.
"""
