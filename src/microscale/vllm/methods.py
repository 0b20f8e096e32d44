"""Runs vLLM's linear layers, embeddings and experts on packed weights."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.utils import refill_derived, set_weight_attrs

from ..backends.interface import Experts
from ..numerics.gates import Gate
from ..ops.codec import decode
from ..ops.experts import run_experts
from ..ops.matmul import linear
from .shards import Shard

_CALLS: "weakref.WeakValueDictionary[int, _Call]" = weakref.WeakValueDictionary()


class _Call:
    """A function from inputs [..., K] to [..., width] that torch.compile does not look into.

    vLLM traces a model once and drops the guards, but the kernel that a weight needs depends on
    its values, which updates change. The graph names the function by a tensor's address, so all
    layers still have the same graph.
    """

    def __init__(self, function: Any, width: int, like: Tensor) -> None:
        self.function, self._width, self._handle = function, width, like.new_empty(1)
        _CALLS[self._handle.data_ptr()] = self

    def __call__(self, *inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _opaque_call(self._handle, list(inputs), self._width)
        return self.function(*inputs)


@torch.library.custom_op("microscale::vllm_layer", mutates_args=())
def _opaque_call(handle: Tensor, inputs: list[Tensor], width: int) -> Tensor:
    return _CALLS[handle.data_ptr()].function(*inputs).to(handle.dtype).contiguous()


@_opaque_call.register_fake
def _opaque_shape(handle: Tensor, inputs: list[Tensor], width: int) -> Tensor:
    return handle.new_empty(*inputs[0].shape[:-1], width)


class LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Also serves the embeddings and the output head."""

    def create_weights(self, layer: nn.Module, *sizes: Any, **options: Any) -> None:
        with torch.device("meta"):
            UnquantizedLinearMethod().create_weights(layer, *sizes, **options)

    def hold(
        self, shards: list[Shard], order: Tensor | None, activation_format: str | None, like: Tensor
    ) -> None:
        """`order` rearranges the shards' outputs, side by side, into the layer's."""
        self._shards, self._format = shards, activation_format
        self._host_order, self._order = (
            order,
            None if order is None else order.to(like.device, copy=True),
        )
        self._dtype, self._width = like.dtype, shards[0].shape[1]
        self._linear = _Call(self._run, sum(shard.shape[0] for shard in shards), like)
        self._embedding = _Call(self._look_up, self._width, like)

    def refresh(self, layer: nn.Module) -> None:
        """Runs after each update, since vLLM's deepest sleep discards the device's memory."""
        if self._order is not None and self._host_order is not None:
            self._order.copy_(self._host_order)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._linear(x) if bias is None else self._linear(x, bias)

    def embedding(self, layer: nn.Module, ids: Tensor) -> Tensor:
        return self._embedding(ids[..., None])

    def _run(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._order is None:
            return self._matmul(x, self._shards[0], bias)
        y = torch.cat([self._matmul(x, shard, None) for shard in self._shards], -1)
        return y[..., self._order] if bias is None else y[..., self._order] + bias

    def _matmul(self, x: Tensor, shard: Shard, bias: Tensor | None) -> Tensor:
        if isinstance(weight := shard.weight, Tensor):
            return nn.functional.linear(x, weight, bias)
        return linear(x, weight, bias, activation_format=self._format)

    def _look_up(self, ids: Tensor) -> Tensor:
        table: Any = self._shards[0].weight
        return decode(table, ids[..., 0], self._dtype)


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition  # Our kernels need no padding.

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        def add(name: str, *shape: int, device: str | None = None) -> None:
            values = torch.zeros(num_experts, *shape, dtype=params_dtype, device=device)
            layer.register_parameter(name, nn.Parameter(values, requires_grad=False))
            set_weight_attrs(getattr(layer, name), attributes)

        inner = intermediate_size_per_partition
        both = 2 * inner if self.moe.is_act_and_mul else inner
        add("w13_weight", both, hidden_size, device="meta")
        add("w2_weight", hidden_size, inner, device="meta")
        if self.moe.has_bias:
            add("w13_bias", both)
            add("w2_bias", hidden_size)

    @property
    def is_interleaved(self) -> bool:
        """Whether vLLM alternates gate and up rows, as gpt-oss does."""
        return bool(self.moe.activation.value == "swigluoai")

    def hold(
        self, shards: list[Shard], gate: Gate, activation_format: str | None, like: Tensor
    ) -> None:
        self._shards, self._gate, self._format = shards, gate, activation_format
        self._gate_up_bias: Tensor | None = None
        self._down_bias: Tensor | None = None
        self._experts = _Call(self._run, shards[1].shape[1], like)

    def refresh(self, layer: Any) -> None:
        """Runs after each update, to take the biases that vLLM's loader has written."""
        if self.moe.has_bias:
            bias = layer.w13_bias.data
            bias = bias.unflatten(1, (-1, 2)).mT.flatten(1) if self.is_interleaved else bias.clone()
            refill_derived(self, "_gate_up_bias", bias)
            self._down_bias = layer.w2_bias.data

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        # vLLM's runner adds the shared experts, and sums over the ranks.
        ids = topk_ids.long()
        if layer.expert_map is not None:  # It holds -1 for the experts of other ranks.
            ids = layer.expert_map[ids].masked_fill(ids < 0, -1)
        if not layer.apply_router_weight_on_input:
            return self._experts(x, ids, topk_weights)
        rows, ids = (x[:, None] * topk_weights[..., None]).to(x.dtype), ids.reshape(-1, 1)
        y = self._experts(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=x.dtype))
        return y.view(rows.shape).sum(1)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        stacks: Any = [shard.weight for shard in self._shards]
        experts = Experts(*stacks, self._gate_up_bias, self._down_bias, self._gate)  # type: ignore[call-arg]
        return run_experts(x, experts, ids, weights, self._format)
