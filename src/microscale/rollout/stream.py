"""A trainer's tensors, quantized one by one for another engine."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.checkpoint import AnyTensor
from ..checkpoints.finite import check_values
from ..checkpoints.folders.naming import Location, split_stack
from ..checkpoints.skeleton import build_skeleton
from ..checkpoints.values import take
from ..models.fusion import fused_with, shares_format_with
from ..models.recipe import RecipeLike, to_recipe
from ..tensor import QuantizedTensor
from .adapters import NamedTensors
from .assembly import sharing_scales
from .intake import Intake, Piece
from .targets import TARGETS, Spelling, encode, for_experts


def quantize_weights(
    named_tensors: NamedTensors,
    config: Any,
    recipe: RecipeLike = "mxfp8",
    target: str = "vllm",
    *,
    peft_config: Any = None,
    partial: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """The (name, tensor) pairs that `target` loads, each made when it is asked for.

    Names are those of the model's published checkpoint, with experts one by one.

    Args:
        named_tensors: The policy's weights, with fused experts or one by one; DTensors too.
        config: The model's transformers configuration, which decides what is quantized.
        recipe: A Recipe, a TOML file of one, or a name.
        target: "vllm", "sglang" or "ascend".
        peft_config: For LoRA adapters among the tensors: the policy, whose active ones are merged;
            or a LoraConfig, or a mapping to one from the name of each adapter to merge.
        partial: Allows a part of the model, such as one bucket.
    """
    sender = _Sender(config, recipe, target)
    return sender.send(sender.intake.pieces(named_tensors, peft_config, partial))


def ascend_description(config: Any, recipe: RecipeLike = "mxfp8") -> dict[str, Any]:
    """What vllm-ascend reads from quant_model_description.json, in the model's folder."""
    sender, description = _Sender(config, recipe, "ascend"), {}
    for name in sender.intake.slots:
        spelling = sender.spellings.get(name)
        for key in itertools.chain(*sender.expert_keys(name) or [[sender.key(name)]]):
            description[key] = spelling.label if spelling else "FLOAT"
            description |= {key + spelling.scales: spelling.label} if spelling else {}
    return {"quant_method": "ascend", "group_size": 32, **description}


class _Sender:
    def __init__(self, config: Any, recipe: RecipeLike, target: str) -> None:
        if not isinstance(target, str) or target.lower() not in TARGETS:
            raise ValueError(f"unknown target {target!r}; the targets are {', '.join(TARGETS)}")
        if not hasattr(config, "model_type"):
            raise TypeError(f"config is a {type(config).__name__}, but must be the model's config")
        self._target = target.lower()
        self.intake = Intake(build_skeleton(config, None, "the model", None), to_recipe(recipe))
        self.key = self.intake.naming.key
        self.expert_keys = functools.cache(self._expert_keys)
        self.spellings = {
            name: self._spelling(name, weight.kind)
            for weight, _ in self.intake.plan
            for name in weight.names
        }

    def _spelling(self, name: str, kind: str) -> Spelling:
        intake, target, known = self.intake, self._target, TARGETS[self._target]
        format, columns = intake.formats[name], intake.slots[name].shape[-1]
        remedy = "; leave it out of the recipe with an override"
        if format.name not in known:
            raise ValueError(
                f"{name} would be {format.name}, but {target} takes {', '.join(known)}"
            )
        if kind == "embeddings" or (kind == "experts" and not intake.naming.can_split(name)):
            raise ValueError(f"{target} cannot load {name} quantized{remedy}")
        if columns % format.block and not known[format.name].any_width:
            raise ValueError(
                f"{name} has {columns} columns, but {target} needs a multiple of "
                f"{format.block}{remedy}"
            )
        for other in shares_format_with(name, intake.slots):
            if intake.formats.get(other) != format:
                raise ValueError(f"{target} joins {name} and {other}; give them one format")
        if kind == "experts":
            return for_experts(target, format.name, intake.skeleton.config.model_type)
        return known[format.name]

    def _expert_keys(self, name: str) -> list[list[str]] | None:
        return self.intake.naming.expert_keys(name, always=name in self.intake.formats)

    def send(self, pieces: Iterator[Piece]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, AnyTensor] = {}  # NVFP4 matrices, for the rest of their group
        for piece in sharing_scales(self.intake, pieces):
            name = piece.place.name
            if name not in self.spellings:
                check_values(piece.key, piece.values)
                yield from self._matrices(piece)
                continue
            for key, matrix in self._matrices(piece):
                group = [key]
                if self.intake.formats[name].has_global_scale:
                    group = self._group(key, name)
                    matrix = matrix.clone() if isinstance(matrix, Tensor) else matrix
                waiting[key] = matrix
                if all(member in waiting for member in group):
                    yield from self._encoded(piece, {key: waiting.pop(key) for key in group})
        for key in waiting:
            raise ValueError(f"{key} shares its global scale with a matrix that the weights lack")

    def _matrices(self, piece: Piece) -> list[tuple[str, Any]]:
        name, expert, matrix, _ = piece.place
        keys = self.expert_keys(name)
        if expert is not None:
            return [(keys[expert][matrix] if keys else piece.key, piece.values)]
        return split_stack(piece.values, keys) if keys else [(self.key(name), piece.values)]

    def _group(self, key: str, name: str) -> list[str]:
        if keys := self.expert_keys(name):
            return keys[int(key.split(".")[-3])]
        return [self.key(other) for other in fused_with(name, self.intake.slots)]

    def _encoded(self, piece: Piece, group: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        spelling, matrices = self.spellings[piece.place.name], list(group.values())
        rule = self.intake.recipe.scale_rule or spelling.scale_rule
        label = piece.key if len(group) == 1 else " or ".join(group)
        quantized = functools.partial(self.intake.quantized, label, Location(piece.place.name))
        if len(group) == 1:
            matrices = [quantized(matrices[0], rule)]
        elif all(isinstance(matrix, Tensor) for matrix in matrices):
            joined = quantized(torch.cat(matrices), rule)
            ends = itertools.pairwise([0, *itertools.accumulate(map(len, matrices))])
            matrices = [take(joined, 0, slice(*run)) for run in ends]
        elif not all(_shares_global_scale(matrix, matrices[0]) for matrix in matrices):
            raise ValueError(f"{', '.join(group)} must share one global scale; send them as floats")
        for key, q in zip(group, matrices, strict=True):
            yield from encode(key, q, spelling)


def _shares_global_scale(one: AnyTensor, other: AnyTensor) -> bool:
    if not isinstance(one, QuantizedTensor) or not isinstance(other, QuantizedTensor):
        return False
    assert one.global_scale is not None and other.global_scale is not None
    return torch.equal(one.global_scale, other.global_scale)
