"""Finds linear layers that vLLM and SGLang fuse into one GEMM, with one NVFP4 global scale.

The tables use the modules' names in transformers.
"""

import functools
from collections.abc import Callable, Container, Iterable

from torch import Tensor

from ..formats import get_format
from ..ops.codec import amax_of
from .experts import EXPERT_WEIGHTS, UNGATED_WEIGHTS
from .plan import Plan

# The layers in each tuple are fused whenever they are siblings, so they must also share one format.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_a_proj", "kv_proj"),
    ("wq_a", "wkv"),  # The row above, by DeepSeek-V4's keys.
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# The layers in each tuple are fused only in some architectures, or by one engine. They share a
# global scale, which does no harm where they stay apart, but their formats may differ.
_SOMETIMES_FUSED = (
    ("q_proj", "g_proj", "r_proj"),  # gated attention, OLMo Hybrid, Inkling
    ("self_attn.q_proj", "self_attn.gate_proj"),  # Beam
    ("q_proj", "indexer.q_proj", "indexer.k_proj"),  # MiniMax M3
    ("q_proj", "b_proj", "a_proj", "g_a_proj", "forget_gate.f_a_proj", "forget_gate.f_proj"),
    ("g_b_proj", "forget_gate.f_b_proj"),  # with the row above, delta attention
    ("q_a_proj", "g_proj"),  # gated latent attention
    ("wk", "weights_proj"),  # DeepSeek V3.2's indexer
    ("kv_proj", "gate_proj"),  # DeepSeek V4's compressor
    ("key_proj", "value_proj"),  # with the row below, Qwen4
    ("input_mix_weight_down", "block_inject_weight"),
)


def _members(name: str, names: Container[str], table: Iterable[tuple[str, ...]]) -> list[str]:
    """Returns the weights in `names` that are listed with `name` in a tuple of `table`."""
    module, _, attribute = name.rpartition(".")
    found = [
        f"{module.removesuffix(own)}{other}.{attribute}"
        for row in table
        for own in row
        if f".{module}".endswith(f".{own}")
        for other in row
    ]
    return [member for member in dict.fromkeys(found) if member in names]


def fused_with(name: str, names: Container[str]) -> list[str]:
    """Returns the weights that are fused with `name`, itself included, in the fused order."""
    return _members(name, names, _FUSED) or [name]


def shares_format_with(name: str, names: Container[str]) -> list[str]:
    """Returns the weights fused with `name`, or for experts the layer's gate_up and down."""
    module, _, attribute = name.rpartition(".")
    if attribute in (stacks := dict.fromkeys(UNGATED_WEIGHTS[:1] + EXPERT_WEIGHTS)):
        return [stack for other in stacks if (stack := f"{module}.{other}") in names]
    return fused_with(name, names)


def scale_groups(plan: Plan) -> dict[str, frozenset[str]]:
    """Maps each weight that shares a global scale to its group. Tied weights use their first name.

    An expert's gate and up are one matrix of a stack, so they share a global scale already.
    """
    first_names = {
        name: weight.names[0]
        for weight, format in plan
        if weight.kind == "linear" and get_format(format).has_global_scale
        for name in weight.names
    }
    groups = {first: frozenset([first]) for first in first_names.values()}
    for name in first_names:
        members = _members(name, first_names, _FUSED + _SOMETIMES_FUSED)
        # A weight that is in two groups, as a tied weight can be, merges them.
        merged = frozenset[str]().union(*(groups[first_names[member]] for member in members))
        groups |= dict.fromkeys(merged, merged)
    return {name: group for name, group in groups.items() if len(group) > 1}


def shared_amax(plan: Plan, read: Callable[[str], Tensor]) -> Callable[[str], Tensor | None]:
    """Returns a lookup of the amax (largest magnitude) of the weights that share a global scale.

    The lookup takes a weight's name, and returns None if that weight shares no scale. Its first
    call for a group reads the group's weights, one at a time.
    """
    groups = scale_groups(plan)
    of_group = functools.cache(lambda group: amax_of(map(read, sorted(group))))
    return lambda name: of_group(groups[name]) if name in groups else None
