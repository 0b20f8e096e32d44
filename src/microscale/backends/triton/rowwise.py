"""Launches the primitives that take each row alone: norms, routing, joins and GEMMs."""

import torch
import triton
from torch import Tensor
from torch.nn import functional

from ...formats import get_activation_format
from .. import primitives as p
from ..interface import Experts, Groups
from . import runtime
from .kernels.elementwise import join_kernel
from .kernels.float_linear import float_linear_kernel
from .kernels.norm import norm_kernel
from .kernels.route import route_kernel
from .matmul import matmul, moe
from .values import Held, row_grid

MAX_NORM_SIZE, MAX_EXPERTS = 1 << 14, 1 << 11  # One program holds this many in its registers.
_NORM_ELEMENTS = 1024
_THIN = 512  # The most rows of a weight that is multiplied without tensor cores.


def norm(
    op: p.RmsNorm, x: Held, y: Held | None, alpha: float, dtypes: set[torch.dtype]
) -> tuple[Held, Held]:
    """Returns x + alpha * y, or else x, and its norm in the widest and narrowest of `dtypes`."""
    width, block = x.view.width, triton.next_power_of_2(op.size)
    runs = min(max(_NORM_ELEMENTS // block, 1), triton.next_power_of_2(width // op.size))
    narrow = sorted(dtypes - {torch.float32}, key=str)
    out = Held(x.empty(width, stored_dtype(dtypes)))
    rounded = x.empty(width, narrow[0]) if len(dtypes) > 1 else None
    residual = x.empty(width, torch.float32) if y else None
    runtime.launch(
        norm_kernel,
        (x.buffer.shape[0], triton.cdiv(width // op.size, runs)),
        *(x.buffer, y and y.buffer, op.weight, residual, out.buffer, rounded, float(alpha)),
        X=x.view,
        Y=y and y.view,
        SIZE=op.size,
        EPSILON=float(op.epsilon),
        OFFSET=float(op.offset),
        RUNS=runs,
        BLOCK=block,
        num_warps=min(max(runs * block // 256, 1), 16),
    )
    if rounded is not None:
        out.forms[rounded.dtype] = rounded
    return x if residual is None else Held(residual), out


def stored_dtype(dtypes: set[torch.dtype]) -> torch.dtype:
    """Takes the dtypes to which a value's readers round it."""
    return next(iter(dtypes)) if len(dtypes) == 1 else torch.float32


def route(op: p.Route, logits: Held) -> Held:
    out = Held(logits.empty(2 * op.top_k, torch.float32))
    out.expert_ids = logits.empty(op.top_k, torch.int64)
    groups, size = map(triton.next_power_of_2, (op.groups, op.logits.width // op.groups))
    runtime.launch(
        route_kernel,
        (logits.buffer.shape[0],),
        *(logits.buffer, op.bias, op.expert_scales, out.buffer, out.expert_ids, float(op.factor)),
        LOGITS=logits.view,
        TOP_K=op.top_k,
        IS_SOFTMAX=op.scoring == "softmax",
        RENORMALIZES=op.renormalizes,
        GROUPS=op.groups,
        TOP_GROUPS=op.top_groups,
        BLOCK_GROUPS=groups,
        BLOCK_SIZE=size,
        num_warps=1 if groups * size <= 512 else 4,  # One warp's reductions need no barrier.
    )
    return out


def join(x: Held, y: Held, groups: int, dtype: torch.dtype) -> Held:
    out = x.empty(x.view.width + y.view.width, dtype)
    grid, block = row_grid(out)
    runtime.launch(
        join_kernel, grid, x.buffer, y.buffer, out, X=x.view, Y=y.view, GROUPS=groups, BLOCK=block
    )
    return Held(out)


def linear(op: p.Linear, x: Held, width: int, dtype: torch.dtype) -> Held:
    weight, bias = op.weight, op.bias
    if not isinstance(weight, Tensor):
        out, format = x.empty(width, dtype), get_activation_format(op.activation_format)
        rows = x.dense(op.input_dtype) if format is None else x.quantized(format)
        matmul(rows, weight, Groups(), bias, None, out)
        return Held(out)
    is_uniform = weight.dtype == op.input_dtype and (bias is None or bias.dtype == weight.dtype)
    if is_uniform and weight.ndim == 2:  # This is the model's own layer, and rounds as it does.
        return Held(functional.linear(x.dense(weight.dtype), weight, bias))

    x = x if op.input_dtype == torch.float32 else Held(x.dense(op.input_dtype))
    out, (n, k) = x.empty(width, dtype), weight.shape[-2:]
    tile = (4, 4, 512) if width == n <= _THIN else (16, 64, 128 // weight.itemsize)
    runtime.launch(
        float_linear_kernel,
        (triton.cdiv(out.shape[0], tile[0]), triton.cdiv(n, tile[1]), width // n),
        *(x.buffer, weight, bias, out, out.shape[0]),
        X=x.view,
        GROUPS=width // n,
        N=n,
        BLOCK_M=tile[0],
        BLOCK_N=tile[1],
        BLOCK_K=min(tile[2], max(triton.next_power_of_2(k), 16)),
    )
    return Held(out)


def experts(op: p.Moe, x: Held, routing: Held) -> Held:
    format = get_activation_format(op.activation_format)
    ids, weights = routing.dense(torch.float32).chunk(2, 1)
    ids = ids.long() if routing.expert_ids is None else routing.expert_ids
    rows = x.dense(torch.float32 if format else op.input_dtype)
    out = x.empty(op.x.width, torch.float32)
    layer = Experts(op.gate_up, op.down, op.gate_up_bias, op.down_bias, op.gate)
    moe(rows, layer, ids, weights, format, out, keeps_input_dtype=True)
    return Held(out)
