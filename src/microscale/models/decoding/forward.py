"""The fast decoder's forward pass, either in PyTorch or on a backend's fused kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ...backends import backend_for, interface
from ...backends.interface import AttentionBlock, DecoderKernels, MlpBlock, MoeBlock, RmsNorm
from ...formats import get_format
from ...numerics.gates import Gate
from ...ops.matmul import linear
from ..distributed import DistributedExperts
from ..modules import PackedExperts, PackedLinear, PackedWeight
from .cache import KvCache, Tokens
from .network import Network


class PortableLayers:
    """Runs the layers in PyTorch on any device. Decode has no host sync, so CUDA graphs work."""

    def __init__(self, network: Network, cache: KvCache) -> None:
        self._network, self._cache = network, cache

    def cache_moved(self) -> None:
        """Updates any pointers into the KV cache, after the runner has reallocated it."""

    def embed(self, ids: Tensor) -> Tensor:
        return self._network.embedding(ids).float()

    def head(self, hidden: Tensor) -> Tensor:
        network, head = self._network, self._network.head
        x = _rms_norm(hidden, network.norm).to(network.dtype)
        if not isinstance(head, PackedLinear):
            return head(x).float()
        weight, format = head.weight.tensor, head.activation_format
        return linear(x, weight, head.bias, activation_format=format, out_dtype=torch.float32)

    def run(
        self, hidden: Tensor, tokens: Tokens, logit_rows: Tensor | None, expert_ids: Tensor | None
    ) -> Tensor:
        """Returns the final hidden states at `logit_rows`. Fills `expert_ids` [layers, rows, k]."""
        multiplier, routed = self._network.residual_multiplier, 0
        for (attention, mlp), cache in zip(self._network.layers, self._cache.layers, strict=True):
            hidden = hidden.add(self._attention(attention, hidden, tokens, cache), alpha=multiplier)
            x = _rms_norm(hidden, mlp.norm).to(self._network.dtype)
            if isinstance(mlp, MlpBlock):
                gated = mlp.activation(mlp.gate_proj(x)) * mlp.up_proj(x)
                hidden = hidden.add(mlp.down_proj(gated), alpha=multiplier)
                continue
            ids, routing_weights = _route(mlp, x)
            if expert_ids is not None:
                expert_ids[routed], routed = ids, routed + 1
            hidden = hidden.add(mlp.experts(x, ids, routing_weights), alpha=multiplier)
        return hidden if logit_rows is None else hidden[logit_rows]

    def _attention(self, block: AttentionBlock, x: Tensor, tokens: Tokens, kv: Tensor) -> Tensor:
        network = self._network
        x = _rms_norm(x, block.norm).to(network.dtype)
        q, k = _rms_norm(block.q_proj(x), block.q_norm), _rms_norm(block.k_proj(x), block.k_norm)
        parts = [q, k, block.v_proj(x)]
        if block.clip_qkv:
            parts = [part.clamp(-block.clip_qkv, block.clip_qkv) for part in parts]
        q, k, v = (part.unflatten(1, (-1, network.head_dim)) for part in parts)
        q, k = (_apply_rope(part, tokens.cos_sin).to(network.dtype) for part in (q, k))
        keys, values = kv
        keys[tokens.slots, :, tokens.positions] = k
        values[tokens.slots, :, tokens.positions] = v.to(values.dtype)  # Autocast may have cast v.

        q = q.unflatten(1, (network.kv_heads, -1))  # [rows, KV heads, group, head_dim]
        attend = _attend_prefill if tokens.runs else _attend_decode
        return block.o_proj(attend(block, q, keys, values, tokens).flatten(1))


def _rms_norm(x: Tensor, norm: RmsNorm) -> Tensor:
    """Normalizes in float32, over each group of as many values as the weight has."""
    if norm.weight is None:
        return x
    groups = x.float().unflatten(-1, (-1, len(norm.weight)))
    normed = groups * groups.square().mean(-1, keepdim=True).add_(norm.epsilon).rsqrt_()
    return normed.mul_(norm.weight).flatten(-2)


def _apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    (first, second), (cosine, sine) = x.chunk(2, -1), cos_sin[:, None].chunk(2, -1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)


def _causal_mask(positions: Tensor, length: int, window: int) -> Tensor:
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return (distance >= 0) & (distance < window)


def _attend_decode(
    block: AttentionBlock, q: Tensor, keys: Tensor, values: Tensor, tokens: Tokens
) -> Tensor:
    """Runs attention for all KV cache slots, since selecting the active ones would copy them."""
    queries, positions = q.new_zeros(len(keys), *q.shape[1:]), tokens.positions.new_zeros(len(keys))
    queries[tokens.slots], positions[tokens.slots] = q, tokens.positions
    mask = _causal_mask(positions, tokens.kv_length, block.window)[:, None, None]
    keys, values = keys[:, :, : tokens.kv_length], values[:, :, : tokens.kv_length]
    result = scaled_dot_product_attention(queries, keys, values, mask, scale=block.scale)
    return result[tokens.slots]


def _attend_prefill(
    block: AttentionBlock, q: Tensor, keys: Tensor, values: Tensor, tokens: Tokens
) -> Tensor:
    results, first = [], 0
    for slot, start, rows in tokens.runs or ():
        own, end = slice(first, first + rows), start + rows
        mask = _causal_mask(tokens.positions[own], end, block.window)
        seen = keys[slot, None, :, :end], values[slot, None, :, :end]
        queries = q[own].flatten(1, 2).transpose(0, 1)[None]
        result = scaled_dot_product_attention(
            queries, *seen, mask, scale=block.scale, enable_gqa=True
        )
        results.append(result[0].transpose(0, 1))
        first += rows
    return torch.cat(results)


def _route(block: MoeBlock, x: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the router, and returns each token's top-k expert ids and their routing weights."""
    logits = torch.nn.functional.linear(x, block.router).float()
    largest, ids = logits.topk(block.top_k)
    weights = largest.softmax(-1) if block.renormalizes else logits.softmax(-1).gather(1, ids)
    return ids, weights.to(x.dtype)


def native_kernels(network: Network) -> DecoderKernels | None:
    """Returns the backend's decoder kernels, if it has any and they can run every layer."""
    layers = _gemm_layers(network)
    if not all(isinstance(layer, PackedLinear | PackedExperts) for layer in layers):
        return None
    kernels = backend_for(network.device).DECODER
    can_run = (
        kernels is not None
        and len({layer.activation_format for layer in layers}) == 1
        and all(_accepts(kernels, weight) for layer in layers for weight in layer.children())
        and all(_gate(mlp.activation) for _, mlp in network.layers if isinstance(mlp, MlpBlock))
    )
    return kernels if can_run else None


class NativeLayers(PortableLayers):
    """Runs the layers on a backend's fused kernels, converting the weights for them only once.

    A float embedding or an unsupported LM head still runs in PyTorch.
    """

    def __init__(self, network: Network, cache: KvCache, kernels: DecoderKernels) -> None:
        super().__init__(network, cache)
        self._kernels, bind = kernels, kernels.bind
        format = _gemm_layers(network)[0].activation_format
        self._activation_format = get_format(format).name if format else ""
        self._blocks = [[bind(_with_weights(block)) for block in pair] for pair in network.layers]
        self._layer_caches: list[interface.LayerCache] = []
        self._final_norm = bind(network.norm)
        table: Any = network.embedding.weight
        self._table = bind(table.tensor) if _accepts(kernels, table) else None
        head, self._head, self._head_format = network.head, None, ""
        if _accepts(kernels, head.weight) and head.activation_format == format:
            self._head, self._head_format = bind(_with_weights(head)), self._activation_format
        elif type(head) is nn.Linear and head.bias is None and head.weight.is_contiguous():
            self._head = bind(interface.Linear(head.weight, None))

    def embed(self, ids: Tensor) -> Tensor:
        if self._table is None:
            return super().embed(ids)
        hidden = ids.new_empty(len(ids), self._network.embedding.embedding_dim, dtype=torch.float32)
        self._kernels.embed(self._table, self._kernels.bind(ids), self._kernels.bind(hidden))
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        if self._head is None:
            return super().head(hidden)
        logits = hidden.new_empty(len(hidden), self._network.head.weight.shape[0])
        residual = self._residual(hidden, self._head_format)
        self._kernels.lm_head(residual, self._final_norm, self._head, self._kernels.bind(logits))
        return logits

    def cache_moved(self) -> None:
        sizes = self._cache.slots, self._cache.capacity, self._network.head_dim
        caches = (interface.LayerCache(keys, values, *sizes) for keys, values in self._cache.layers)
        self._layer_caches = list(map(self._kernels.bind, caches))

    def run(
        self, hidden: Tensor, tokens: Tokens, logit_rows: Tensor | None, expert_ids: Tensor | None
    ) -> Tensor:
        kernels, last = self._kernels, len(self._blocks) - 1
        residual = self._residual(hidden, self._activation_format)
        token_inputs = tuple(map(kernels.bind, (tokens.slots, tokens.positions, tokens.cos_sin)))
        scratch_ids, routed = None, 0
        for index, (attention, mlp) in enumerate(self._blocks):
            kernels.attention_block(residual, attention, self._layer_caches[index], *token_inputs)
            if index == last and logit_rows is not None and expert_ids is None:
                # After the last attention, only the rows that need logits matter.
                hidden, logit_rows, scratch_ids = hidden[logit_rows], None, None
                residual = self._residual(hidden, self._activation_format)
            described = self._network.layers[index][1]
            if isinstance(described, MlpBlock):
                kernels.mlp_block(residual, mlp)
                continue
            if isinstance(described.experts, DistributedExperts):
                ids = self._expert_parallel_moe(residual, hidden, mlp, described.experts)
                if expert_ids is not None:
                    expert_ids[routed] = ids
            elif expert_ids is not None:
                kernels.moe_block(residual, mlp, kernels.bind(expert_ids[routed]))
            else:
                if scratch_ids is None:
                    scratch_ids = kernels.bind(tokens.slots.new_empty(len(hidden), mlp.top_k))
                kernels.moe_block(residual, mlp, scratch_ids)
            routed += 1
        return hidden if logit_rows is None else hidden[logit_rows]

    def _expert_parallel_moe(
        self, residual: interface.Residual, hidden: Tensor, block: Any, experts: DistributedExperts
    ) -> Tensor:
        """Runs an MoE block whose experts are spread over ranks, and returns the chosen ids."""
        normed, weights = torch.empty_like(hidden), hidden.new_empty(len(hidden), block.top_k)
        ids = torch.empty_like(weights, dtype=torch.int64)
        self._kernels.route(residual, block, *map(self._kernels.bind, (normed, ids, weights)))
        x = normed if self._activation_format else normed.to(self._network.dtype)
        hidden.add_(
            experts.forward_float32(x, ids, weights), alpha=self._network.residual_multiplier
        )
        return ids

    def _residual(self, hidden: Tensor, activation_format: str) -> interface.Residual:
        bound, multiplier = self._kernels.bind(hidden), self._network.residual_multiplier
        return interface.Residual(bound, len(hidden), multiplier, activation_format)


def _gemm_layers(network: Network) -> list[Any]:
    layers = []
    for attention, mlp in network.layers:
        layers += [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        if isinstance(mlp, MlpBlock):
            layers += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        else:
            layers.append(mlp.experts)
    return layers


def _accepts(kernels: DecoderKernels, weight: Any) -> bool:
    return isinstance(weight, PackedWeight) and kernels.accepts(weight.tensor)


def _gate(activation: Any) -> Gate | None:
    """Returns the kernels' equivalent of an activation module, if they have one."""
    from transformers.activations import GELUActivation, SiLUActivation

    if type(activation) in (nn.SiLU, SiLUActivation):
        return Gate("silu")
    is_gelu = type(activation) is GELUActivation and activation.act is nn.functional.gelu
    return Gate("gelu") if is_gelu else None


def _with_weights(value: Any) -> Any:
    """Replaces each module in a block by the struct that the kernels take for it."""
    if isinstance(value, tuple):
        return type(value)(*map(_with_weights, value))
    if isinstance(value, PackedLinear):
        return interface.Linear(value.weight.tensor, value.bias)
    if isinstance(value, PackedExperts):
        return value.operands()
    return _gate(value) if isinstance(value, nn.Module) else value
