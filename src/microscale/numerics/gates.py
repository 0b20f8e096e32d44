"""The activations between an expert's two GEMMs. Each is a set of constants for one formula."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class GateFormula(NamedTuple):
    """min(activation(min(g, gate_limit)), activation_limit) * (clamp(up, ±up_limit) + up_offset)

    Experts that are not gated have no `up`, and so no second factor. csrc/core/api.h declares the
    same fields in the same order.
    """

    activation: str  # "silu", "gelu", "gelu_tanh" or "relu2"
    is_gated: bool = True
    alpha: float = 1.0  # "silu" is g * sigmoid(alpha * g).
    gate_limit: float = math.inf
    activation_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0


# Each gate's formula, and the fields of it that take a `Gate`'s alpha or limit.
_GATES: dict[str, tuple[GateFormula, tuple[str, ...]]] = {
    "silu": (GateFormula("silu"), ()),
    "gelu": (GateFormula("gelu"), ()),
    "clamped_swiglu": (GateFormula("silu", up_offset=1.0), ("alpha", "gate_limit", "up_limit")),
    "gelu_tanh": (GateFormula("gelu_tanh"), ()),
    "clamp_then_silu": (GateFormula("silu"), ("gate_limit", "up_limit")),
    "silu_then_clamp": (GateFormula("silu"), ("activation_limit", "up_limit")),
    "relu2": (GateFormula("relu2", is_gated=False), ()),
}
GATES = tuple(_GATES)

# tanh-GELU is g * sigmoid(g * (_LINEAR + _CUBIC * g²)). Its usual 1 + tanh cancels where g < 0.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@dataclass(frozen=True)
class Gate:
    """One of GATES, with its constants. The defaults are gpt-oss's, and most gates use neither."""

    name: str
    alpha: float = 1.702
    limit: float = 7.0

    @property
    def formula(self) -> GateFormula:
        formula, fields = _GATES[self.name]
        if not fields:
            return formula
        constants: dict[str, Any] = {
            field: float(self.alpha if field == "alpha" else self.limit) for field in fields
        }
        return formula._replace(**constants)

    @property
    def is_gated(self) -> bool:
        """Whether the first matrix has 2F rows, the gate's and then up's, rather than F."""
        return _GATES[self.name][0].is_gated

    @property
    def has_alpha(self) -> bool:
        return "alpha" in _GATES[self.name][1]

    @property
    def has_limit(self) -> bool:
        return "up_limit" in _GATES[self.name][1]


def get_gate(name: str, alpha: float | None = None, limit: float | None = None) -> Gate:
    """Checks the arguments gate, gate_alpha and gate_limit of `moe`."""
    if name not in GATES:
        raise ValueError(f"unknown gate {name!r}; the gates are {', '.join(GATES)}")
    gate = Gate(name)
    if limit is None and gate.has_limit and name != "clamped_swiglu":
        raise ValueError(f"the gate {name} needs gate_limit, which is the model's swiglu_limit")
    if alpha is None and limit is None:
        return gate
    for argument, value, is_used in (
        ("gate_alpha", alpha, gate.has_alpha),
        ("gate_limit", limit, gate.has_limit),
    ):
        if value is not None and not is_used:
            raise ValueError(f"the gate {name} takes no {argument}")
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise ValueError(f"{argument} is {value!r}, but must be a positive number")
    return Gate(name, float(alpha or gate.alpha), float(limit or gate.limit))


def apply_gate(gate_up: Tensor, gate: Gate) -> Tensor:
    """Returns [..., F], from [..., 2F] with the gate's half first, or from [..., F] if ungated."""
    formula = gate.formula
    g, up = _split(gate_up, formula)
    result = _at_most(_activate(_at_most(g, formula.gate_limit), formula), formula.activation_limit)
    return result if up is None else result * _up_factor(up, formula)


def gate_gradient(gradient: Tensor, gate_up: Tensor, gate: Gate) -> Tensor:
    """Returns the gradient for the input of `apply_gate`, as autograd cannot in a custom op."""
    formula = gate.formula
    g, up = _split(gate_up, formula)
    clamped = _at_most(g, formula.gate_limit)
    p, slope = _multiplier(clamped, formula)
    is_capped = clamped * p > formula.activation_limit
    derivative = (p + clamped * slope) * ~(is_capped | (g > formula.gate_limit))
    if up is None:
        return gradient * derivative
    d_g = gradient * _up_factor(up, formula) * derivative
    d_up = torch.where(is_capped, gradient * formula.activation_limit, gradient * clamped * p)
    return torch.cat([d_g, d_up * (up.abs() <= formula.up_limit)], -1)


def _split(gate_up: Tensor, formula: GateFormula) -> tuple[Tensor, Tensor | None]:
    if not formula.is_gated:
        return gate_up, None
    g, up = gate_up.tensor_split(2, dim=-1)
    return g, up


# Steps that would change nothing are skipped, because each is a kernel launch on a GPU.
def _at_most(x: Tensor, limit: float) -> Tensor:
    return x if limit == math.inf else x.clamp(max=limit)


def _up_factor(up: Tensor, formula: GateFormula) -> Tensor:
    if formula.up_limit != math.inf:
        up = up.clamp(-formula.up_limit, formula.up_limit)
    return up + formula.up_offset if formula.up_offset else up


def _activate(g: Tensor, formula: GateFormula) -> Tensor:
    if formula.activation == "relu2":
        return g.relu().square()
    if formula.activation == "gelu":  # This uses erfc, since 1 + erf cancels where g is negative.
        return g * 0.5 * torch.erfc(g * -math.sqrt(0.5))
    if formula.activation == "gelu_tanh":
        return g * torch.sigmoid(g * (_LINEAR + _CUBIC * g * g))
    return functional.silu(g) if formula.alpha == 1 else g * torch.sigmoid(formula.alpha * g)


def _multiplier(g: Tensor, formula: GateFormula) -> tuple[Tensor, Tensor]:
    """Every activation is g * p(g). Returns p and its derivative."""
    if formula.activation == "relu2":
        return g.relu(), g > 0
    if formula.activation == "gelu":
        return torch.special.ndtr(g), torch.exp(-g * g / 2) / math.sqrt(2 * math.pi)
    linear, cubic = (_LINEAR, _CUBIC) if formula.activation == "gelu_tanh" else (formula.alpha, 0)
    p = torch.sigmoid(g * (linear + cubic * g * g))
    return p, (linear + 3 * cubic * g * g) * p * (1 - p)
