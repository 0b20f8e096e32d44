"""The simulated device's backend: the CPU core's kernels, launched as a GPU's would be.

A launch takes only the device's tensors, and reads offsets and expert ids without a read-back.
"""

from simulated_device import device_view, fail, host_view, is_simulated
from torch import Tensor

from microscale.backends import cpu, reference
from microscale.tensor import QuantizedTensor, from_storage, storage

PRIMITIVES = None
FITS_CUDA_GRAPHS = True
supports, prepare = cpu.supports, reference.prepare


def describe(device):
    return "simulated"


def _mapped(value, change):
    if isinstance(value, QuantizedTensor):
        own = storage(value)
        parts = (_mapped(part, change) for part in (own.codes, own.scales, own.global_scale))
        return from_storage(own.format, own.shape, *parts, own.layout)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_mapped(field, change) for field in value)
    if isinstance(value, tuple):
        return tuple(_mapped(field, change) for field in value)
    return change(value) if isinstance(value, Tensor) else value


def kernel_argument(value):
    def checked(tensor):
        if not is_simulated(tensor):
            fail(f"a kernel mixes devices: it is given a pointer on {tensor.device}")
        return host_view(tensor)

    return _mapped(value, checked)


def _launching(kernel):
    return lambda *arguments: _mapped(kernel(*map(kernel_argument, arguments)), device_view)


quantize, dequantize, matmul, moe = map(
    _launching, (cpu.quantize, cpu.dequantize, cpu.matmul, cpu.moe)
)
