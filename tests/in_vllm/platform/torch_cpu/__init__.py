"""A platform for vLLM's published wheel, which has no CPU extension, on a machine without a GPU.

Everything is vLLM's own CPU platform, except for a few operations that are written in PyTorch.
None of them touches a quantized weight. vLLM finds it through the dist-info folder beside it.
"""


def register():
    return "torch_cpu.platform.Platform"
