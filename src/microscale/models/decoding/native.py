"""The lean decoder's layers on the CPU: two calls of the native core for each."""

from typing import Any

import torch
from torch import Tensor, nn

from ...backends import backend_for, cpu
from ...backends.cpu import native
from ...backends.cpu.panels import Panels
from ...formats import get_format
from ...tensor import (
    storage,
)
from ..distributed import DistributedExperts
from ..modules import PackedExperts, PackedLinear, PackedWeight
from .cache import Cache, Tokens
from .network import Attention, ExpertsBlock, Mlp, Network, Norm
from .portable import PortableLayers


def _gate_name(activation: Any) -> str | None:
    """The native gate that computes this activation function, if there is one."""
    from transformers.activations import GELUActivation, SiLUActivation

    if type(activation) in (nn.SiLU, SiLUActivation):
        return "silu"
    is_gelu = type(activation) is GELUActivation and activation.act is nn.functional.gelu
    return "gelu" if is_gelu else None


def _products(network: Network) -> list[nn.Module]:
    modules: list[nn.Module] = []
    for attention, rest in network.layers:
        modules += attention.projections
        modules += rest.projections if isinstance(rest, Mlp) else [rest.experts]
    return modules


def _is_prepared(weight: Any) -> bool:
    return isinstance(weight, PackedWeight) and isinstance(storage(weight.tensor).layout, Panels)


def can_run(network: Network) -> bool:
    """Every matrix of the layers must be packed, for the native kernels."""
    products = _products(network)
    weights = [child for module in products for child in module.children()]
    return (
        all(isinstance(module, PackedLinear | PackedExperts) for module in products)
        and len({module.activation_format for module in products}) == 1
        and all(map(_is_prepared, weights))
        and backend_for(network.device) is cpu
        and all(_gate_name(mlp.activation) for _, mlp in network.layers if isinstance(mlp, Mlp))
    )


class NativeLayers(PortableLayers):
    """csrc/core/api.h describes the arguments, which are made once.

    Embeddings that are not packed stay with PyTorch, as does an unusual head.
    """

    def __init__(self, network: Network, cache: Cache) -> None:
        super().__init__(network, cache)
        rounding: Any = _products(network)[0].activation_format
        self._rounding = get_format(rounding).name if rounding else ""
        self._attentions = [self._attention_argument(block) for block, _ in network.layers]
        self._feed_forwards = [self._feed_forward_argument(block) for _, block in network.layers]
        self._caches: list[Any] = []
        table, head = network.embedding.weight, network.head
        self._table = _matrix(table, None)[0] if _is_prepared(table) else None
        self._head: tuple[Any, str, Any] | None = None  # the block, its rounding and its matrix
        if _is_prepared(head.weight) and head.activation_format == rounding:
            self._head = native.core.head_block, self._rounding, _matrix(head.weight, head.bias)
        elif type(head) is nn.Linear and head.bias is None and head.weight.is_contiguous():
            self._head = native.core.plain_head_block, "", native.held(head.weight)
        self._last_norm = _norm(network.norm)

    def embed(self, ids: Tensor) -> Tensor:
        if self._table is None:
            return super().embed(ids)
        hidden = ids.new_empty(len(ids), self._network.embedding.embedding_dim, dtype=torch.float32)
        native.core.embed(self._table, native.buffer(ids), native.buffer(hidden))
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            return super().head(hidden)
        block, rounding, matrix = self._head
        logits = hidden.new_empty(len(hidden), self._network.head.weight.shape[0])
        stream = (*self._stream(hidden)[:-1], rounding)
        block(stream, self._last_norm, matrix, native.buffer(logits), torch.get_num_threads())
        return logits

    def cache_moved(self) -> None:
        cache = self._cache
        self._caches = [
            (native.held(keys), native.held(values), cache.slots, cache.capacity)
            for keys, values in cache.layers
        ]

    def run(
        self, hidden: Tensor, tokens: Tokens, wanted: Tensor | None, chosen: Tensor | None
    ) -> Tensor:
        core, threads, last = native.core, torch.get_num_threads(), len(self._attentions) - 1
        stream = self._stream(hidden)
        places = tuple(map(native.held, (tokens.slots, tokens.positions, tokens.rotations)))
        scratch_ids, routed = None, 0
        for index, (_, block) in enumerate(self._network.layers):
            core.attention_block(
                stream, self._attentions[index], self._caches[index], places, threads
            )
            if index == last and wanted is not None and chosen is None:
                hidden, wanted, scratch_ids = hidden[wanted], None, None  # nothing reads the others
                stream = self._stream(hidden)
            if isinstance(block, Mlp):
                core.mlp_block(stream, self._feed_forwards[index], threads)
                continue
            if isinstance(block.experts, DistributedExperts):
                picked = self._run_elsewhere(stream, hidden, index, block.experts)
                if chosen is not None:
                    chosen[routed], routed = picked, routed + 1
                continue
            if chosen is None and scratch_ids is None:
                scratch_ids = native.held(tokens.slots.new_empty(len(hidden), block.top_k))
            ids = scratch_ids if chosen is None else native.buffer(chosen[routed])
            core.experts_block(stream, self._feed_forwards[index], ids, threads)
            routed += 1
        return hidden if wanted is None else hidden[wanted]

    def _run_elsewhere(
        self, stream: Any, hidden: Tensor, index: int, experts: DistributedExperts
    ) -> Tensor:
        """Takes the very steps of `experts_block`, and returns the chosen experts."""
        norm, router, *_ = self._feed_forwards[index]
        normed, shares = torch.empty_like(hidden), hidden.new_empty(len(hidden), router[1])
        ids = torch.empty_like(shares, dtype=torch.int64)
        outputs = map(native.buffer, (normed, ids, shares))
        native.core.route_block(stream, norm, router, *outputs, torch.get_num_threads())
        x = normed if self._rounding else normed.to(self._network.dtype)
        hidden.add_(experts.sums(x, ids, shares), alpha=self._network.block_gain)
        return ids

    def _stream(self, hidden: Tensor) -> tuple[Any, ...]:
        return native.held(hidden), len(hidden), float(self._network.block_gain), self._rounding

    def _attention_argument(self, block: Attention) -> tuple[Any, ...]:
        network = self._network
        heads = (network.head_size, block.scale, float(network.clip or 0), block.window)
        matrices = (_matrix(module.weight, module.bias) for module in block.projections)
        return _norm(block.norm), *matrices, _norm(block.query_norm), _norm(block.key_norm), heads

    def _feed_forward_argument(self, block: Mlp | ExpertsBlock) -> tuple[Any, ...]:
        if isinstance(block, Mlp):
            matrices = (_matrix(module.weight, module.bias) for module in block.projections)
            return _norm(block.norm), *matrices, (_gate_name(block.activation), 0.0, 0.0)
        experts: Any = block.experts
        return (
            _norm(block.norm),
            (native.held(block.router), block.top_k, block.renormalizes),
            _matrix(experts.gate_up_proj, experts.gate_up_proj_bias),
            _matrix(experts.down_proj, experts.down_proj_bias),
            (experts.gate.name, experts.gate.alpha, experts.gate.limit),
        )


def _norm(norm: Norm | None) -> tuple[Any, float]:
    return (None, 0.0) if norm is None else (native.held(norm.weight), norm.epsilon)


def _matrix(weight: Any, bias: Tensor | None) -> tuple[Any, ...]:
    q, layout = weight.tensor, storage(weight.tensor).layout
    assert isinstance(layout, Panels)
    name, dimensions, *_ = layout.argument(q)
    parts = map(native.held, (storage(q).codes, storage(q).scales, storage(q).global_scale))
    return (name, dimensions, *parts), layout.ordinary, native.held(bias)
