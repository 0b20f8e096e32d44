"""Float32 weights that came from bfloat16 make a quantizer exaggerate the first updates.

One such weight in 16 lies exactly halfway between two E4M3 values. The smallest step then moves
its rounded value by a whole place, and all of those moves follow the gradient.
"""

import warnings

import torch
from torch import Tensor, nn

_HALF_PLACE = 1 << 15  # of a bfloat16, counted in a float32's bits
_SAMPLE = 4096


@torch.no_grad()
def dither(model: nn.Module) -> None:
    """Spreads float32 matrices that hold bfloat16 values over all that rounds to those values.

    Call it once, before training. Cast to bfloat16, the model is exactly what it was. The noise
    is the same in every process, and matrices of any other kind are left alone.
    """
    for index, parameter in enumerate(model.parameters()):
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if values.dtype != torch.float32 or values.ndim < 2 or values.is_meta:
            continue
        bits = values.detach().view(torch.int32)
        if not (bits & 0xFFFF).any():
            generator = torch.Generator(values.device).manual_seed(index)
            noise = torch.empty_like(bits).random_(
                1 - _HALF_PLACE, _HALF_PLACE, generator=generator
            )
            bits += noise * ((values != 0) & values.isfinite())


def warn_of_ties(name: str, values: Tensor) -> None:
    if values.dtype != torch.float32 or values.numel() < _SAMPLE:
        return
    matrix = values[(0,) * (values.ndim - 2)]
    sample = matrix[: _SAMPLE // matrix.shape[1] + 1].flatten()
    # The low half of the bits, as a signed number, is the distance to the nearest bfloat16.
    distances = sample[sample != 0].view(torch.int32).short().float().abs()
    if distances.mean() < _HALF_PLACE / 4:  # half of what spread values give
        warnings.warn(
            f"{name} is float32, but its values are those of a bfloat16 checkpoint, so rounding "
            "will exaggerate small updates; call rollout.dither(policy) before training, or send "
            "bfloat16",
            stacklevel=1,
        )
