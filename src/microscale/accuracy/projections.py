"""Runs a model's projections for calibration: fast, and with activations rounded on request."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from ..models.layers import (
    expert_biases,
    expert_weights,
    is_experts,
    output_norm,
    own_gate,
    to_moe_order,
)
from ..ops.codec import dequantize, quantize
from .layerwise import Layerwise

_ROW_STEP = 32  # oneDNN compiles a GEMM for each shape, so experts' rows are padded to a multiple.


def gemm_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 where the hardware has it, since it is about four times as fast there."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if has_bf16 else torch.float32


def rounded(x: Tensor, activation_format: str | None) -> Tensor:
    """Rounds as a matmul does on the way in. The gradient passes straight through."""
    if activation_format is None or not x.numel():
        return x
    rows = x.detach().reshape(-1, 1, x.shape[-1])  # Each row gets its own global scale.
    values = dequantize(quantize(rows, activation_format), x.dtype).view(x.shape)
    return values + (x - x.detach()) if x.requires_grad else values


def choices_of(ids: Tensor, weights: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Returns each expert's tokens [n] and routing weights [n, 1], from both as [T, k]."""
    # A model marks a skipped or zero-computation choice by giving some expert a weight of zero.
    ids = ids.masked_fill(weights == 0, -1)
    chosen = ((ids == expert).nonzero().unbind(1) for expert in range(count))
    return [(tokens, weights[tokens, slots, None]) for tokens, slots in chosen]


class Projections:
    """Replaces the forward of a runner's linear layers and experts, for good.

    `packed` names the weights whose inputs are rounded inside `rounding_activations`.
    """

    def __init__(self, runner: Layerwise, packed: Collection[str]) -> None:
        self._dtype = gemm_dtype(runner.device)
        self._activation_format: str | None = None
        for name, weight in runner.source.packable.items():
            for owner, _ in weight.owners:
                module = runner.model.get_submodule(owner)
                if is_experts(module):
                    vars(module)["forward"] = functools.partial(
                        self._experts, module, name in packed
                    )
                elif type(module) is nn.Linear:
                    vars(module)["forward"] = functools.partial(self._linear, module)
                if isinstance(module, nn.Linear) and name in packed:
                    module.register_forward_pre_hook(self._round_input)

    @contextlib.contextmanager
    def rounding_activations(self, activation_format: str | None) -> Iterator[None]:
        before, self._activation_format = self._activation_format, activation_format
        try:
            yield
        finally:
            self._activation_format = before

    def _round_input(self, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*(rounded(x, self._activation_format) for x in arguments[:1]), *arguments[1:])

    def _linear(self, module: nn.Linear, input: Tensor) -> Tensor:
        y = linear(input.to(self._dtype), module.weight.to(self._dtype)).to(input.dtype)
        return y if module.bias is None else y + module.bias

    def _experts(
        self, module: nn.Module, is_packed: bool, *arguments: Tensor, **options: Tensor
    ) -> Tensor:
        x, ids, weights = [*arguments, *options.values()][:3]
        format, dtype = self._activation_format if is_packed else None, self._dtype
        *firsts, last = (
            to_moe_order(getattr(module, name), module, name) for name in expert_weights(module)
        )
        gate, norm, biases = own_gate(module), output_norm(module), expert_biases(module)
        # The padding repeats token 0 with a routing weight of zero.
        choices = [
            (pad(tokens, (0, extra)), pad(factors, (0, 0, 0, extra)))
            for tokens, factors in choices_of(ids, weights, len(last))
            for extra in [-len(tokens) % _ROW_STEP]
        ]
        # With one gather for all experts, the backward pass has one scatter.
        gathered = rounded(x, format).to(dtype).index_select(0, torch.cat([t for t, _ in choices]))
        total = x.new_zeros(len(x), last.shape[1])
        for e, rows in enumerate(gathered.split([len(tokens) for tokens, _ in choices])):
            if not len(rows):
                continue
            if firsts:
                h = [linear(rows, stack[e].to(dtype)) for stack in firsts]
                rows = torch.cat(h, 1) if len(h) > 1 else h[0]
                rows = rounded(gate(rows if biases[0] is None else rows + biases[0][e]), format)
            rows = linear(rows.to(dtype), last[e].to(dtype))
            rows = rows if biases[1] is None else rows + biases[1][e]
            tokens, factors = choices[e]
            if norm is not None:
                rows = norm(rows.to(x.dtype), torch.full_like(tokens, e))
            total.index_add_(0, tokens, (rows * factors).to(x.dtype))
        return total
