"""`moe`: both GEMMs of a mixture-of-experts layer, with the gated activation between them."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import FLOAT_DTYPES, INDEX_DTYPES, check_rank, check_shape, check_tensor
from ..backends import backend_for
from ..backends.interface import Experts, Operand
from ..formats import get_activation_format
from ..numerics.gates import Gate, get_gate
from ..tensor import QuantizedTensor, materialized
from . import checks
from .custom_ops import (
    FLAT_LENGTH,
    flat_schema,
    flatten,
    is_traced,
    needs_gradient,
    save_arguments,
    saved_arguments,
    unflatten,
)
from .gradients import moe_gradients, zero_moe_gradients
from .output import refuse_out_with_gradient, write_into


def moe(
    x: Tensor | QuantizedTensor,
    gate_up: QuantizedTensor,
    down: QuantizedTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate: str = "silu",
    gate_alpha: float | None = None,
    gate_limit: float | None = None,
    activation_format: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns [T, H]: for each token, the weighted sum of its experts' `down(gate(g) * up)`.

    Args:
        x: [T, H], floats or quantized.
        gate_up: [E, 2F, H], the gate's rows first; or [E, F, H] for "relu2", which has no `up`.
        down: [E, H, F].
        expert_ids: [T, k], the router's choices; -1 is skipped.
        expert_weights: [T, k], the routing weights.
        gate_up_bias: [E, 2F], or [E, F] for "relu2".
        down_bias: [E, H].
        gate: "silu", "gelu" (the exact one), "gelu_tanh", "relu2", or one that clamps `up` to
            ±gate_limit: "clamp_then_silu" (DeepSeek-V4) and "silu_then_clamp" (Step 3), which cap
            SiLU's input or its output, and gpt-oss's "clamped_swiglu".
        gate_alpha: The factor inside the sigmoid of "clamped_swiglu"; 1.702 by default.
        gate_limit: The bound of a gate that clamps. Only "clamped_swiglu" has a default, 7.
        activation_format: Rounds `x`, and the input of `down`, to this format.
        out: Receives the result, [T, H].
        out_dtype: By default the dtype of `x`, or bfloat16 if `x` is quantized.
    """
    activation = get_gate(gate, gate_alpha, gate_limit)
    experts = Experts(gate_up, down, gate_up_bias, down_bias, activation)
    return run_experts(x, experts, expert_ids, expert_weights, activation_format, out, out_dtype)


def run_experts(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: str | None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `moe` from an `Experts` tuple."""
    _check(x, experts, expert_ids, expert_weights)
    get_activation_format(activation_format)
    dtype = checks.output_dtype(x, x.shape, out, out_dtype)
    routing = (expert_ids.long(), expert_weights)
    floats = (x, expert_weights, experts.gate_up_bias, experts.down_bias)

    if needs_gradient(*floats, out):
        refuse_out_with_gradient(out)
    elif not is_traced(*floats, experts.gate_up, experts.down, expert_ids, out):
        if out is None:
            out = expert_ids.new_empty(*x.shape, dtype=dtype)
            return _run(x, experts, *routing, activation_format, out)
        inputs = (*floats, experts.gate_up, experts.down, expert_ids)
        write_into(out, inputs, lambda to: _run(x, experts, *routing, activation_format, to))
        return out

    gate_up, down, gate_up_bias, down_bias, gate = experts
    result: Tensor = _moe(
        *(*flatten(x), *flatten(gate_up), *flatten(down), gate_up_bias, down_bias),
        *(gate.name, gate.alpha, gate.limit, *routing, activation_format, dtype),
    )
    return result if out is None else out.copy_(result)


def _check(x: Operand, experts: Experts, expert_ids: Tensor, expert_weights: Tensor) -> None:
    tokens, hidden = checks.check_activations(x, "TH")
    halves, axes = (2, ("E", "2F", "H")) if experts.gate.is_gated else (1, ("E", "F", "H"))
    count, both, _ = checks.check_weights("gate_up", experts.gate_up, axes, x, hidden)
    down_shape = checks.check_weights("down", experts.down, "EHF", x, None)
    if both % halves:
        raise ValueError(f"gate_up has shape {[count, both, hidden]}, but must be [E, 2F, H]")
    check_shape("down", down_shape, (count, hidden, both // halves), "to follow gate_up")

    check_tensor("expert_ids", expert_ids, INDEX_DTYPES)
    check_rank("expert_ids", expert_ids.shape, "Tk")
    shape = (tokens, expert_ids.shape[1])
    checks.check_beside(x, "expert_ids", expert_ids, INDEX_DTYPES, shape, "for the rows of x")
    checks.check_beside(x, "expert_weights", expert_weights, FLOAT_DTYPES, shape, "like expert_ids")
    for name, rows in (("gate_up_bias", both), ("down_bias", hidden)):
        if (bias := getattr(experts, name)) is not None:
            checks.check_beside(x, name, bias, FLOAT_DTYPES, (count, rows), "for its weights")


def _run(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: str | None,
    out: Tensor,
) -> Tensor:
    if experts.gate_up_bias is not None or experts.down_bias is not None:
        experts = Experts._make(map(materialized, experts))
    expert_ids, expert_weights = materialized(expert_ids), materialized(expert_weights)
    checks.check_range(
        "expert_ids", expert_ids, -1, len(experts.down) - 1, "none to the last expert"
    )
    format = get_activation_format(activation_format)
    backend = backend_for(out.device, x, experts.gate_up, experts.down, format)
    backend.moe(x, experts, expert_ids, expert_weights, format, out)
    return out


_SCHEMA = (
    f"{flat_schema('x')}, {flat_schema('gate_up')}, {flat_schema('down')}, Tensor? gate_up_bias, "
    "Tensor? down_bias, str gate, float alpha, float limit, Tensor expert_ids, "
    "Tensor expert_weights, str? activation_format"
)
# The positions in _SCHEMA of x, the two biases and expert_weights.
_DIFFERENTIABLE = (0, 3 * FLAT_LENGTH, 3 * FLAT_LENGTH + 1, 3 * FLAT_LENGTH + 6)


def _assemble(arguments: tuple[Any, ...]) -> list[Any]:
    x, gate_up, down, gate_up_bias, down_bias, gate, alpha, limit, *rest = unflatten(arguments, 3)
    return [x, Experts(gate_up, down, gate_up_bias, down_bias, Gate(gate, alpha, limit)), *rest]


@torch.library.custom_op(
    "microscale::moe", mutates_args=(), schema=f"({_SCHEMA}, ScalarType dtype) -> Tensor"
)
def _moe(*arguments: Any) -> Tensor:
    x, *others, dtype = _assemble(arguments)
    return _run(x, *others, torch.empty(x.shape, dtype=dtype, device=x.device))  # type: ignore[call-arg]


@_moe.register_fake
def _moe_shape(*arguments: Any) -> Tensor:
    x, *_, dtype = _assemble(arguments)
    return torch.empty(x.shape, dtype=dtype, device=x.device)


@torch.library.custom_op(
    "microscale::moe_backward",
    mutates_args=(),
    schema=f"({_SCHEMA}, Tensor gradient) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _moe_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return moe_gradients(*_assemble(arguments))


@_moe_backward.register_fake
def _moe_backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    x, experts, expert_ids, *_ = _assemble(arguments)
    return zero_moe_gradients(x, experts, expert_ids)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    computed = _moe_backward(*saved_arguments(ctx)[:-1], gradient)
    by_place = dict(zip(_DIFFERENTIABLE, computed, strict=True))
    return tuple(by_place[i] if needed else None for i, needed in enumerate(ctx.needs_input_grad))


_moe.register_autograd(_backward, setup_context=save_arguments)
