"""Where GGUF orders a tensor's rows otherwise than the model does."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...models.layers import from_moe_order, is_experts, owner_of, to_moe_order
from ..checkpoint import AnyTensor, LazyTensor
from ..values import concatenate, take
from .architectures import Architecture
from .settings import head_size


def pieces_of(tensor_name: str) -> list[str]:
    """The gate and up of the experts are two tensors in GGUF."""
    if "ffn_gate_up_exps" in tensor_name:
        return [tensor_name.replace("gate_up", half) for half in ("gate", "up")]
    return [tensor_name]


def split_qkv(key: str, fused: LazyTensor, config: Any) -> dict[str, LazyTensor]:
    """The three tensors that the converter's --fuse-qkv has joined; or none, if they do not fit."""
    kv_heads = config.num_key_value_heads
    heights = [head_size(config) * n for n in (config.num_attention_heads, kv_heads, kv_heads)]
    parts, first = {}, 0
    for letter, rows in zip("qkv", heights, strict=True):
        part = fused.mapped(functools.partial(take, axis=0, index=slice(first, first + rows)))
        shape, nbytes = (rows, *fused.shape[1:]), fused.nbytes * rows // sum(heights)
        parts[key.replace("qkv", letter)] = LazyTensor(shape, fused.format, nbytes, part.read)
        first += rows
    return parts if fused.shape[0] == first else {}


def to_file(
    architecture: Architecture, skeleton: Any, name: str, values: AnyTensor
) -> list[AnyTensor]:
    """One of the model's tensors as its `pieces_of`."""
    module, attribute = owner_of(skeleton, name)
    if isinstance(values, Tensor):
        values = to_moe_order(values, module, attribute)
    if is_experts(module) and attribute.startswith("gate_up"):
        half = values.shape[1] // 2
        return [take(values, 1, slice(first, first + half)) for first in (0, half)]
    rows = _rotation_order(architecture, skeleton, name, len(values))
    return [values if rows is None else take(values, 0, rows)]


def to_model(
    architecture: Architecture, skeleton: Any, name: str, pieces: list[AnyTensor]
) -> AnyTensor:
    values = concatenate(pieces, 1) if len(pieces) > 1 else pieces[0]
    module, attribute = owner_of(skeleton, name)
    if is_experts(module) and isinstance(values, Tensor):
        return from_moe_order(values, module, attribute)
    rows = _rotation_order(architecture, skeleton, name, len(values))
    return values if rows is None else take(values, 0, rows.argsort())


def _rotation_order(
    architecture: Architecture, skeleton: Any, name: str, rows: int
) -> Tensor | None:
    """For each row in the file, the model's row."""
    if not architecture.pairs_neighbours or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return None
    return torch.arange(rows).view(-1, 2, head_size(skeleton.config) // 2).mT.flatten()
