"""Each quantized weight's distance from the original's, for `compare --layers`."""

import math

import torch
from torch import Tensor, nn

from ..checkpoints import Checkpoint, dequantize_parameter
from ..models.layers import in_packed_order
from ..models.modules import PackedWeight
from ..ops.codec import dequantize
from .layerwise import find_body


def weight_sqnr(source: Checkpoint, candidate: Checkpoint, loaded: nn.Module) -> dict[str, float]:
    """Returns the SQNR in dB of each quantized weight that differs, by the original's names."""
    originals, result = {short: name for name, short in _short_names(source).items()}, {}
    modules = dict(loaded.named_modules())
    for own, short in _short_names(candidate).items():
        packed, name = modules.get(own), originals.get(short)
        if name is None:
            continue
        if isinstance(packed, PackedWeight):
            rounded = dequantize(packed.tensor).cpu()
        elif candidate.tensors[own].is_packed or candidate.tensors[own].expanded_from:
            rounded = _read(candidate, own)
        else:
            continue
        values = _read(source, name)
        if values.shape == rounded.shape and (noise := _norm(rounded - values)) > 0:
            result[name] = 20 * math.log10(max(_norm(values) / noise, 1e-30))
    return result


def _read(checkpoint: Checkpoint, name: str) -> Tensor:
    values = checkpoint.tensors[name].read()
    if not isinstance(values, Tensor):
        values = dequantize_parameter(checkpoint, name, values, torch.float32)
    return in_packed_order(checkpoint.skeleton, name, values).cpu()


def _norm(values: Tensor) -> float:
    return float(values.float().norm(dim=-1).double().norm())


def _short_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Drops the decoder's prefix, which differs between a text model and a multimodal one."""
    body = find_body(checkpoint.skeleton, checkpoint.name) + "."
    outer = body[:-1].rpartition(".")[0] + "."
    return {
        name: name.removeprefix(body if name.startswith(body) else outer)
        for name in checkpoint.tensors
    }
