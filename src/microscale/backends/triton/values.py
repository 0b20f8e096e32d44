"""How a program's values lie on the GPU: as views of buffers, in any float dtype."""

import torch
import triton
from torch import Tensor

from ...formats import Format
from ...numerics.gates import Gate
from ...tensor import QuantizedTensor
from . import runtime
from .codec import quantize
from .kernels.elementwise import elementwise_kernel
from .kernels.views import View

_BLOCK = 1024


class Held:
    """A value, with the other forms of it that have been made, so that none is made twice."""

    def __init__(self, buffer: Tensor, view: View | None = None) -> None:
        """`buffer` is contiguous. Without a view, it is the whole value [rows, width]."""
        width = buffer.shape[-1]
        self.buffer, self.view = buffer, view or View(width, width, 0, width, 0)
        self.forms: dict[torch.dtype, Tensor] = {} if view else {buffer.dtype: buffer}
        self.expert_ids: Tensor | None = None  # Those of a Route, as integers.
        self._quantized: dict[Format, QuantizedTensor] = {}

    def empty(self, width: int, dtype: torch.dtype) -> Tensor:
        """Allocates a buffer with as many rows as this value."""
        return self.buffer.new_empty(self.buffer.shape[0], width, dtype=dtype)

    def columns(self, start: int, length: int, groups: int = 1) -> "Held":
        """As `Columns`. Only columns of a view that already has several runs need a copy."""
        own = self if self.view.length == self.view.width else Held(self.dense(torch.float32))
        width, row_stride, first, *_ = own.view
        view = View(length * groups, row_stride, first + start, length, width // groups)
        return Held(own.buffer, view)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """Returns the value as a contiguous [rows, width], rounded to `dtype`."""
        if dtype not in self.forms:
            self.forms[dtype] = elementwise("copy", self, None, 0.0, dtype).buffer
        return self.forms[dtype]

    def quantized(self, format: Format) -> QuantizedTensor:
        """Returns [rows, 1, width], since NVFP4 has a global scale for each token."""
        if format not in self._quantized:
            rows = self.dense(self.buffer.dtype).unsqueeze(1)
            self._quantized[format] = quantize(rows, format, format.default_rule)
        return self._quantized[format]


def row_grid(out: Tensor) -> tuple[tuple[int, int], int]:
    """Returns the grid of an elementwise kernel, and the columns that each program takes."""
    rows, width = out.shape
    block = min(triton.next_power_of_2(width), _BLOCK)
    return (rows, triton.cdiv(width, block)), block


def elementwise(
    name: str, x: Held, y: Held | None, number: float, dtype: torch.dtype, gate: Gate | None = None
) -> Held:
    out = x.empty(x.view.width, dtype)
    grid, block = row_grid(out)
    runtime.launch(
        elementwise_kernel,
        grid,
        *(x.buffer, y and y.buffer, out, float(number)),
        X=x.view,
        Y=y and y.view,
        OPERATION=name,
        GATE=gate and gate.formula,
        BLOCK=block,
    )
    return Held(out)
