"""The lean decoder's layers in PyTorch, for any device and for weights that are not packed.

A step of decoding reads nothing back from the device, so that it can be captured as a graph.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...ops.matmul import linear
from ..modules import PackedLinear
from .cache import Cache, Tokens
from .network import Attention, ExpertsBlock, Mlp, Network


class PortableLayers:
    def __init__(self, network: Network, cache: Cache) -> None:
        self._network, self._cache = network, cache

    def cache_moved(self) -> None:
        pass

    def embed(self, ids: Tensor) -> Tensor:
        hidden: Tensor = self._network.embedding(ids).float()
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        network, head = self._network, self._network.head
        x = network.norm(hidden).to(network.dtype)
        if not isinstance(head, PackedLinear):
            return head(x).float()
        weight, rounding = head.weight.tensor, head.activation_format
        return linear(x, weight, head.bias, activation_format=rounding, out_dtype=torch.float32)

    def run(
        self, hidden: Tensor, tokens: Tokens, wanted: Tensor | None, chosen: Tensor | None
    ) -> Tensor:
        gain, routed = self._network.block_gain, 0
        for (attention, rest), cache in zip(self._network.layers, self._cache.layers, strict=True):
            hidden = hidden.add(self._attention(attention, hidden, tokens, cache), alpha=gain)
            x = rest.norm(hidden).to(self._network.dtype)
            if isinstance(rest, Mlp):
                gate, up, down = rest.projections
                hidden = hidden.add(down(rest.activation(gate(x)) * up(x)), alpha=gain)
                continue
            ids, shares = _route(rest, x)
            if chosen is not None:
                chosen[routed], routed = ids, routed + 1
            hidden = hidden.add(rest.experts(x, ids, shares), alpha=gain)
        return hidden if wanted is None else hidden[wanted]

    def _attention(self, block: Attention, hidden: Tensor, tokens: Tokens, cache: Tensor) -> Tensor:
        network = self._network
        x = block.norm(hidden).to(network.dtype)
        parts = [projection(x) for projection in block.projections[:3]]
        for index, norm in enumerate((block.query_norm, block.key_norm)):
            parts[index] = norm(parts[index]) if norm else parts[index]
        if network.clip:
            parts = [part.clamp(-network.clip, network.clip) for part in parts]
        q, k, v = (part.unflatten(1, (-1, network.head_size)) for part in parts)
        q, k = (_rotated(part, tokens.rotations).to(network.dtype) for part in (q, k))
        keys, values = cache
        keys[tokens.slots, :, tokens.positions] = k
        values[tokens.slots, :, tokens.positions] = v.to(values.dtype)  # autocast may differ

        q = q.unflatten(1, (network.key_heads, -1))  # [rows, key heads, group, size]
        attend = _attend_runs if tokens.runs else _attend_singles
        return block.projections[3](attend(block, q, keys, values, tokens).flatten(1))


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    (first, second), (cosine, sine) = x.chunk(2, -1), rotations[:, None].chunk(2, -1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)


def _visible(positions: Tensor, length: int, window: int) -> Tensor:
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < window)


def _attend_singles(
    block: Attention, q: Tensor, keys: Tensor, values: Tensor, tokens: Tokens
) -> Tensor:
    """Goes through every slot, idle or not, since gathering the live ones would copy the cache."""
    queries, positions = q.new_zeros(len(keys), *q.shape[1:]), tokens.positions.new_zeros(len(keys))
    queries[tokens.slots], positions[tokens.slots] = q, tokens.positions
    mask = _visible(positions, tokens.longest, block.window)[:, None, None]
    keys, values = keys[:, :, : tokens.longest], values[:, :, : tokens.longest]
    return scaled_dot_product_attention(queries, keys, values, mask, scale=block.scale)[
        tokens.slots
    ]


def _attend_runs(
    block: Attention, q: Tensor, keys: Tensor, values: Tensor, tokens: Tokens
) -> Tensor:
    results, first = [], 0
    for slot, start, rows in tokens.runs or ():
        own, end = slice(first, first + rows), start + rows
        mask = _visible(tokens.positions[own], end, block.window)
        seen = keys[slot, None, :, :end], values[slot, None, :, :end]
        queries = q[own].flatten(1, 2).transpose(0, 1)[None]
        result = scaled_dot_product_attention(
            queries, *seen, mask, scale=block.scale, enable_gqa=True
        )
        results.append(result[0].transpose(0, 1))
        first += rows
    return torch.cat(results)


def _route(block: ExpertsBlock, x: Tensor) -> tuple[Tensor, Tensor]:
    logits = torch.nn.functional.linear(x, block.router).float()
    largest, ids = logits.topk(block.top_k)
    shares = largest.softmax(-1) if block.renormalizes else logits.softmax(-1).gather(1, ids)
    return ids, shares.to(x.dtype)
