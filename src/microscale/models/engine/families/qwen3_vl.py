"""The text models of Qwen3-VL, which on text are Qwen3 and Qwen3-MoE without a sliding window."""

from ..registry import binds
from . import llama, mixtral

binds("qwen3_vl.Qwen3VLTextModel", "qwen3_vl_moe.Qwen3VLMoeTextModel")(llama.trunk)
binds("qwen3_vl.Qwen3VLTextAttention")(llama.normed_attention)
binds("qwen3_vl_moe.Qwen3VLMoeTextAttention")(llama.normed_attention)
binds("qwen3_vl_moe.Qwen3VLMoeTextTopKRouter")(mixtral.router)
