"""Quantizes a trainer's weights one at a time, for vLLM, SGLang or vllm-ascend."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.checkpoint import AnyTensor
from ..checkpoints.engines import SGLANG_PACKED_EXPERTS
from ..checkpoints.folders.naming import Location
from ..checkpoints.skeleton import build_skeleton
from ..checkpoints.values import check_values, take, unstack
from ..models.fusion import fused_with, shares_format_with
from ..models.layers import in_packed_order, packed_shape
from ..models.recipe import RecipeLike, to_recipe
from ..tensor import QuantizedTensor
from .loader import Update, WeightLoader, quantize_scale_groups
from .lora import NamedTensors
from .targets import TARGETS, EngineLayout, encode


def quantize_weights(
    named_tensors: NamedTensors,
    config: Any,
    recipe: RecipeLike = "mxfp8",
    target: str = "vllm",
    *,
    peft_config: Any = None,
    partial: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Lazily yields the quantized (name, tensor) pairs that the `target` engine loads.

    Names follow the model's published checkpoint, with separate tensors for each expert.

    Args:
        named_tensors: The policy's weights, which may be DTensors. Experts may be stacked or not.
        config: The model's transformers configuration, which decides what is quantized.
        recipe: A Recipe, a TOML file of one, or a name.
        target: "vllm", "sglang" or "ascend".
        peft_config: Says which LoRA adapters among the tensors to merge: the policy (its active
            adapters), a LoraConfig, or {adapter name: LoraConfig}.
        partial: Allows `named_tensors` to be only part of the model, such as one transfer bucket.
    """
    exporter = _Exporter(config, recipe, target)
    return exporter.send(exporter.loader.updates(named_tensors, peft_config, partial))


def ascend_description(config: Any, recipe: RecipeLike = "mxfp8") -> dict[str, Any]:
    """Returns the contents of quant_model_description.json, which vllm-ascend reads."""
    exporter, description = _Exporter(config, recipe, "ascend"), {}
    for name in exporter.loader.params:
        layout = exporter.layouts.get(name)
        for key in itertools.chain(*exporter.expert_keys(name) or [[exporter.key(name)]]):
            description[key] = layout.label if layout else "FLOAT"
            description |= {key + layout.scales: layout.label} if layout else {}
    return {"quant_method": "ascend", "group_size": 32, **description}


class _Exporter:
    def __init__(self, config: Any, recipe: RecipeLike, target: str) -> None:
        if not isinstance(target, str) or target.lower() not in TARGETS:
            raise ValueError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
        if not hasattr(config, "model_type"):
            raise TypeError(f"config is a {type(config).__name__}, but must be the model's config")
        self._target = target.lower()
        self.loader = WeightLoader(
            build_skeleton(config, None, "the model", None), to_recipe(recipe)
        )
        self.key = self.loader.naming.key
        self.expert_keys = functools.cache(self._expert_keys)
        self.layouts = {
            name: self._layout(name, weight.kind)
            for weight, _ in self.loader.plan
            for name in weight.names
        }

    def _layout(self, name: str, kind: str) -> EngineLayout:
        loader, target, known = self.loader, self._target, TARGETS[self._target]
        format, columns = loader.formats[name], packed_shape(loader.skeleton, name)[-1]
        remedy = "; leave it out of the recipe with an override"
        if format.name not in known:
            names = ", ".join(known)
            raise ValueError(f"{name} would be {format.name}, but {target} takes {names}")
        if kind == "embeddings" or (kind == "experts" and not loader.naming.can_split(name)):
            raise ValueError(f"{target} cannot load {name} quantized{remedy}")
        if columns % format.block and not known[format.name].any_width:
            raise ValueError(
                f"{name} has {columns} columns, but {target} needs a multiple of "
                f"{format.block}{remedy}"
            )
        for other in shares_format_with(name, loader.params):
            if loader.formats.get(other) != format:
                raise ValueError(f"{target} joins {name} and {other}; give them one format")
        is_plain = (kind, target, format.name) == ("experts", "sglang", "mxfp4")
        if is_plain and loader.skeleton.config.model_type not in SGLANG_PACKED_EXPERTS:
            return known[format.name]._replace(codes="")
        return known[format.name]

    def _expert_keys(self, name: str) -> list[list[str]] | None:
        return self.loader.naming.expert_keys(name, always=name in self.loader.formats)

    def send(self, updates: Iterator[Update]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, AnyTensor] = {}  # Held until all that share a global scale arrive.
        for update in quantize_scale_groups(self.loader, updates):
            name = update.location.name
            if name not in self.layouts:
                check_values(update.key, update.values)
                yield from self._matrices(update)
                continue
            for key, matrix in self._matrices(update):
                group = [key]
                if self.loader.formats[name].has_global_scale:
                    group = self._group(key, name)
                    matrix = matrix.clone() if isinstance(matrix, Tensor) else matrix
                waiting[key] = matrix
                if all(member in waiting for member in group):
                    yield from self._encoded(update, {key: waiting.pop(key) for key in group})
        for key in waiting:
            raise ValueError(f"{key} shares its global scale with a matrix that the weights lack")

    def _matrices(self, update: Update) -> list[tuple[str, Any]]:
        name, expert, matrix, _ = update.location
        keys = self.expert_keys(name)
        if expert is not None:
            return [(keys[expert][matrix] if keys else update.key, update.values)]
        if not keys:
            return [(self.key(name), update.values)]
        if isinstance(values := update.values, Tensor):
            values = in_packed_order(self.loader.skeleton, name, values)
        return unstack(values, keys)

    def _group(self, key: str, name: str) -> list[str]:
        if keys := self.expert_keys(name):
            return keys[int(key.split(".")[-3])]
        return [self.key(other) for other in fused_with(name, self.loader.params)]

    def _encoded(self, update: Update, group: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        layout, matrices = self.layouts[update.location.name], list(group.values())
        rule = self.loader.recipe.scale_rule or layout.scale_rule
        label = update.key if len(group) == 1 else " or ".join(group)
        # The matrices are [N, K] already, like one expert's, and must not be rearranged.
        location = Location(update.location.name, expert=0)
        quantized = functools.partial(self.loader.quantized, label, location)
        if len(group) == 1:
            matrices = [quantized(matrices[0], rule)]
        elif all(isinstance(matrix, Tensor) for matrix in matrices):
            joined = quantized(torch.cat(matrices), rule)
            ends = itertools.pairwise([0, *itertools.accumulate(map(len, matrices))])
            matrices = [take(joined, 0, slice(*run)) for run in ends]
        elif not all(_shares_global_scale(matrix, matrices[0]) for matrix in matrices):
            raise ValueError(f"{', '.join(group)} must share one global scale; send them as floats")
        for key, q in zip(group, matrices, strict=True):
            yield from encode(key, q, layout)


def _shares_global_scale(one: AnyTensor, other: AnyTensor) -> bool:
    if not isinstance(one, QuantizedTensor) or not isinstance(other, QuantizedTensor):
        return False
    assert one.global_scale is not None and other.global_scale is not None
    return torch.equal(one.global_scale, other.global_scale)
