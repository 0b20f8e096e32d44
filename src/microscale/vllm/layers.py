"""Gives each layer of a model that vLLM has built its packed weights, or its floats back."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor

from ..display import listed
from ..models.layers import from_moe_order, owner_of, packed_shape
from .methods import ExpertsMethod, LinearMethod
from .shards import Shard
from .source import Source
from .tracing import Placement, Target, Tracer, placement_of


@dataclass
class Packing:
    """Where this rank keeps each entry of the transformers model's state dict."""

    shards: dict[str, list[Shard]] = field(default_factory=dict)  # Ours, by each source's name.
    parameters: dict[str, list[str]] = field(default_factory=dict)  # vLLM's names for those.
    unused: set[str] = field(default_factory=set)  # Such as the layers of other pipeline stages.
    restored: dict[str, Tensor] = field(default_factory=dict)  # Linear layers that stay in floats.

    def check_floats_are_loaded(self) -> None:
        """vLLM skips keys that it does not know, and never checks that a linear layer got one."""
        floats, self.restored = self.restored, {}
        if missing := [name for name, weight in floats.items() if weight.isnan().any()]:
            raise ValueError(f"vLLM's {listed(missing)} got no weights, or a NaN, from this model")


@dataclass(eq=False)
class _Slot:
    """A parameter of vLLM's that we could replace. A tied one has several owners."""

    attribute: str
    target: Target
    owners: list[tuple[str, Any]] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.owners[0][0]

    @property
    def method(self) -> Any:
        return self.owners[0][1].quant_method


def pack_layers(model: Any, source: Source, like: Tensor) -> Packing:
    """Replaces the placeholders that `Config` gave out. `like` has the model's device and dtype."""
    slots = _find_slots(model)
    tracer = Tracer({param: slot.target for param, slot in slots.items()})
    traced = _traced_names(source)
    model.load_weights(_stand_ins(source, tracer, traced))

    packed, as_floats = _choose(list(slots.values()), source, tracer.elsewhere)
    if expanded := as_floats & source.formats.keys():
        warnings.warn(
            f"vLLM needs {listed(expanded)} as floats, so their quantized values are expanded",
            stacklevel=1,
        )
    packing, stacks = Packing(), dict[ExpertsMethod, list[Shard]]()
    for param, slot in slots.items():
        if slot not in packed:
            packing.restored |= _restore_floats(param, slot, like)
            continue
        shards, order = _shards(slot, source, like)
        for shard in shards:
            for name in shard.placements:
                packing.shards.setdefault(name, []).append(shard)
                packing.parameters.setdefault(name, []).append(f"{slot.label}.{slot.attribute}")
        if isinstance(slot.method, ExpertsMethod):
            stacks.setdefault(slot.method, []).extend(shards)
        else:
            method = LinearMethod()
            method.hold(shards, order, source.activation_format, like)
            for _, layer in slot.owners:
                layer.quant_method, layer.use_fused_embedding = method, False
        # Some models read the weight's dtype and device. Any use of its values fails on its shape.
        empty = nn.Parameter(like.new_empty(0), requires_grad=False)
        for _, layer in slot.owners:
            setattr(layer, slot.attribute, empty)
            layer._skip_layerwise_reload = True  # That would bring the placeholder back.
    for method, pair in stacks.items():
        method.hold(pair, source.gates[min(pair[0].placements)], source.activation_format, like)
    packing.unused = set(traced) - as_floats - packing.shards.keys()
    return packing


def _find_slots(model: nn.Module) -> dict[Tensor, _Slot]:
    slots: dict[Tensor, _Slot] = {}
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, ExpertsMethod):
            attributes = {"w13_weight": method.is_interleaved, "w2_weight": False}
        elif isinstance(method, LinearMethod) or isinstance(layer, VocabParallelEmbedding):
            attributes = {"weight": False}
        else:
            continue
        for attribute, is_interleaved in attributes.items():
            param = getattr(layer, attribute)
            slot = _Slot(attribute, Target(tuple(param.shape), is_interleaved))
            slots.setdefault(param, slot).owners.append((name, layer))
    return slots


def _traced_names(source: Source) -> list[str]:
    """Returns the packed weights, and the float matrices that vLLM could fuse with one."""
    layers = source.layers
    return [
        weight.names[0]
        for weight in layers.weights + layers.routers
        if weight.kind != "experts" or weight.names[0] in source.formats
    ]


def _stand_ins(source: Source, tracer: Tracer, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    for name in names:
        module, attribute = owner_of(source.skeleton, name)
        arrange = functools.partial(from_moe_order, experts=module, attribute=attribute)
        shape = packed_shape(source.skeleton, name)
        yield from source.published(
            name, tracer.stand_in(name, shape, source.skeleton.dtype, arrange)
        )


def _choose(slots: list[_Slot], source: Source, elsewhere: set[str]) -> tuple[set[_Slot], set[str]]:
    """Returns the slots to pack, and the sources that vLLM's loader must get as floats."""

    def can_pack(slot: _Slot) -> bool:
        placements = slot.target.placements
        is_whole = all(placements.values()) and as_floats.isdisjoint(placements)
        return is_whole and not source.formats.keys().isdisjoint(placements)

    # A source cannot go both ways, so each slot that stays in floats may take others with it.
    as_floats = set(elsewhere)
    while more := {n for s in slots if not can_pack(s) for n in s.target.placements} - as_floats:
        as_floats |= more
    return set(filter(can_pack, slots)), as_floats


def _restore_floats(param: Tensor, slot: _Slot, like: Tensor) -> dict[str, Tensor]:
    if isinstance(slot.method, ExpertsMethod):
        raise ValueError(
            f"vLLM loads {slot.label} in a way that packed experts cannot follow; use a recipe "
            "without experts"
        )
    if not isinstance(slot.method, LinearMethod):
        return {}
    with like.device:
        floats = materialize_meta_tensor(param).fill_(torch.nan)
    for _, layer in slot.owners:
        layer.weight, layer.quant_method = floats, UnquantizedLinearMethod()
    return {slot.label: floats}


def _shards(slot: _Slot, source: Source, like: Tensor) -> tuple[list[Shard], Tensor | None]:
    """Returns a shard for each format, and if there are several, the order of their rows."""
    shape, layer = slot.target.shape, slot.owners[0][1]
    placements = {name: p for name, p in slot.target.placements.items() if p}
    by_format: dict[Any, dict[str, Placement]] = {}
    for name, placement in placements.items():
        _check_split(name, placement.first_column, shape[-1], source)
        format = source.formats.get(name)
        by_format.setdefault(format and format.by_rows(), {})[name] = placement

    filled = {name: placement.rows()[1] for name, placement in placements.items()}
    height, count = torch.Size(shape[:-1]).numel(), sum(map(len, filled.values()))
    # Embeddings and some fused layers end in rows of padding.
    is_padded = len(by_format) == 1 and count < height and getattr(layer, "padding_size", None)
    if count != height and not is_padded:
        raise ValueError(
            f"{listed(placements)} fill {count} of the {height} rows of vLLM's {slot.label}; "
            "leave them out of the recipe with an override"
        )
    if len(by_format) == 1:
        return [Shard(next(iter(by_format)), shape, placements, like)], None
    if len(shape) > 2:
        raise ValueError(f"vLLM stacks {listed(placements)} in {slot.label}; give them one format")

    shards, columns = [], []
    for format, own in by_format.items():
        rows, renumbered = 0, {}
        for name, placement in own.items():
            sources, targets = placement.rows()
            new_rows = torch.arange(rows, rows + len(sources))
            renumbered[name] = placement_of(placement.first_column, sources, new_rows)
            columns.append(targets)
            rows += len(sources)
        shards.append(Shard(format, (rows, shape[1]), renumbered, like))
    return shards, torch.cat(columns).argsort()


def _check_split(name: str, first: int, width: int, source: Source) -> None:
    whole = packed_shape(source.skeleton, name)[-1]
    # All ranks have the same width, so if that cuts a block, all of them raise.
    if (format := source.formats.get(name)) and width != whole and (first | width) % format.block:
        is_experts = source.checkpoint.packable[name].kind == "experts"
        raise ValueError(
            f"tensor parallelism would cut the {whole} columns of {name} into parts of {width}, "
            f"but {format.name} has blocks of {format.block}; use a smaller "
            f"--tensor-parallel-size{', or --enable-expert-parallel' * is_experts}"
        )
