"""The gated activations of an expert's MLP."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

GATES = ("silu", "gelu", "clamped_swiglu")


@dataclass(frozen=True)
class Gate:
    """The activation between an expert's two GEMMs. Only clamped SwiGLU uses the constants."""

    name: str
    alpha: float = 1.702
    limit: float = 7.0


def apply_gate(gate_up: Tensor, gate: Gate) -> Tensor:
    """Applies the gated activation to [..., 2F], with the gate's half first. Returns [..., F]."""
    g, up = gate_up.tensor_split(2, dim=-1)
    if gate.name == "clamped_swiglu":
        g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
        return g * torch.sigmoid(gate.alpha * g) * (up + 1)
    if gate.name == "gelu":  # This uses erfc, since 1 + erf cancels where g is negative.
        return g * 0.5 * torch.erfc(g * -math.sqrt(0.5)) * up
    return functional.silu(g) * up
