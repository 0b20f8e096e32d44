"""Mixtral: Mistral with experts, whose router always renormalizes."""

from typing import Any

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama, qwen_moe
from .common import causal_lm

binds("mixtral.MixtralRMSNorm")(llama.rms_norm)
binds("mixtral.MixtralAttention")(llama.attention)
binds("mixtral.MixtralSparseMoeBlock")(qwen_moe.moe)
binds("mixtral.MixtralDecoderLayer")(llama.layer)
binds("mixtral.MixtralModel")(llama.trunk_with_one_window)
binds("mixtral.MixtralForCausalLM")(causal_lm)


@binds("mixtral.MixtralTopKRouter")
def router(b: Builder, m: Any, x: Value) -> Value:
    return b.emit(p.Route(b.emit(p.Linear(x, m.weight)), m.top_k))
