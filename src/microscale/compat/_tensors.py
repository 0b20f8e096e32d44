"""What the GEMMs of every project need in order to read their callers' tensors."""

from torch import Tensor
from torch.nn.functional import pad

from ..formats import FORMATS
from ..ops.custom_ops import is_traced
from ..tensor import QuantizedTensor, from_storage, is_lazy


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the values, without a GPU sync or a break in a traced graph."""
    return not is_traced(tensor) and tensor.is_cpu


def wrap(format: str, codes: Tensor, scales: Tensor, shape: tuple[int, ...]) -> QuantizedTensor:
    """Wraps codes and scales whose shapes and dtypes the caller has checked.

    The usual call skips the constructor, whose checks would add 3% to a GEMM of one row.
    """
    record = FORMATS[format]
    is_usual = is_readable(codes) and scales.is_cpu and shape[-1] % record.block == 0
    if is_usual and not (scales.requires_grad or is_lazy(codes) or is_lazy(scales)):
        return from_storage(record, shape, codes, scales, None)
    return QuantizedTensor(format, codes, scales, shape)


def blocked_scales(scales: Tensor) -> Tensor:
    """Pads [..., rows, blocks] with zeros, in the order that Blackwell's GEMMs read block scales.

    Row 128 a + 32 j + i and block 4 b + c are at [..., a, b, i, j, c] of the view that it returns.
    """
    padded = pad(scales, (0, -scales.shape[-1] % 4, 0, -scales.shape[-2] % 128))
    *stack, rows, blocks = padded.shape
    return padded.reshape(*stack, rows // 128, 4, 32, blocks // 4, 4).transpose(-4, -2)
