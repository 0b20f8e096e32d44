"""The gates of numerics/gates.py, on float32 tiles."""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Clamps from above and keeps NaN, which `tl.minimum` would drop."""
    if LIMIT != _INFINITY:
        x = tl.where(x > LIMIT, LIMIT, x)
    return x


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """Keeps its relative accuracy in the lower tail, where 1 + erf cancels.

    With t = 1 / (1 + z / 2), erfc(z) is t * exp(p(2t - 1) - z²). The polynomial p is a
    least-squares fit, within 2.5e-7 until erfc underflows.
    """
    t = 1 / (1 + tl.abs(x) * 0.35355339)
    u = 2 * t - 1
    p = ((0.000339595251 * u - 0.000180721474) * u - 0.00209621654) * u + 0.00175903904
    p = ((p * u + 0.00874326652) * u - 0.00987218299) * u - 0.0468847036
    p = ((p * u + 0.0473434439) * u + 0.672642819) * u - 0.671794091
    tail = 0.5 * t * tl.exp(p) * tl.exp(-0.5 * x * x)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def apply_gate(g: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """GATE is a `GateFormula`, passed through `runtime.launch`. An ungated one ignores `up`."""
    g = _at_most(g, GATE.gate_limit)
    if GATE.activation == "relu2":
        result = tl.where(g < 0, 0.0, g * g)
    elif GATE.activation == "gelu":
        result = g * _normal_cdf(g)
    elif GATE.activation == "gelu_tanh":
        result = g / (1 + tl.exp(-g * (1.5957691216 + 0.0713548163 * g * g)))
    else:
        tl.static_assert(GATE.activation == "silu", "needs a known activation")
        result = g / (1 + tl.exp(-g * GATE.alpha))
    result = _at_most(result, GATE.activation_limit)
    if GATE.is_gated:
        result *= GATE.up_offset - _at_most(-_at_most(up, GATE.up_limit), GATE.up_limit)
    return result
