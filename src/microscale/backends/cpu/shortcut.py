"""The usual call of `linear`, at a third of the general path's overhead.

It takes only arguments that it can see to be valid, and leaves all errors to the general path. Each
function call here costs a percent or two, which is why it is one function.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from ..._core import linear_at
from ...tensor import Storage
from ...torch_private import is_zero_tensor

_TENSORS = (Tensor, torch.nn.Parameter)
_DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}  # As in csrc/core/formats.h.
_ACTIVATIONS = {None: "", "mxint8": "mxint8", "mxfp8": "mxfp8_e4m3", "mxfp8_e4m3": "mxfp8_e4m3"}


def linear(
    layout: Any, x: Any, w: Storage, bias: Any, activation_format: Any, out_dtype: Any
) -> Tensor | None:
    format, shape, codes, scales, _, _, _, _ = w
    if format.scale != "e8m0" or not layout.recoded or type(codes) is not Tensor:
        return None
    try:
        for part in (x,) if bias is None else (x, bias):
            if type(part) not in _TENSORS or (part.requires_grad and is_grad_enabled()):
                return None
            if not (part.is_cpu and part.is_contiguous()) or part.is_neg() or is_zero_tensor(part):
                return None
        x_dtype, activations = _DTYPES[x.dtype], _ACTIVATIONS[activation_format]
        dtype = x_dtype if out_dtype is None else _DTYPES[out_dtype]
        # Empty tensors have no address, and sparse ones raise.
        address, bias_address, bias_dtype = x.data_ptr(), 0, 0
        (outputs, columns), sizes = shape, [*x.shape]
        if sizes.pop() != columns or not (address and outputs and columns and codes.is_cpu):
            return None
        if bias is not None:
            bias_address, bias_dtype = bias.data_ptr(), _DTYPES[bias.dtype]
            if not bias_address or bias.shape != (outputs,):
                return None
    except (LookupError, RuntimeError, TypeError, ValueError):
        return None
    if not (rows := prod(sizes)):
        return None
    sizes.append(outputs)
    out = x.new_empty(*sizes) if dtype == x_dtype else x.new_empty(*sizes, dtype=out_dtype)
    linear_at(
        format.name,
        layout.ordinary + layout.moderate,
        outputs,
        columns,
        codes.data_ptr(),
        scales.data_ptr(),
        rows,
        address,
        x_dtype,
        bias_address,
        bias_dtype,
        out.data_ptr(),
        dtype,
        activations,
        get_num_threads(),
    )
    return out
