"""Finds out what a module computes by running it, since its name and attributes could mislead.

A probe runs on the CPU, on a small copy with weights of its own, so the model may be on the meta
device. It fires no hook and leaves the global random state alone.
"""

import contextlib
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..numerics.gates import GATES, Gate, apply_gate
from ..transformers_private import with_eager_experts
from .experts import (
    UNGATED_WEIGHTS,
    FloatExperts,
    bias_names,
    expert_weights,
    from_moe_order,
    layout_of,
    moe_shape,
    output_norm,
    own_gate,
    routed_calls,
)
from .mixins import copy_as, overriding, own_class, underlying

_TOKENS, _WIDTH = 12, 8
# The settings of a small MoE block, for each architecture that has a layout of its own.
_SAMPLE_CONFIG = types.SimpleNamespace(
    hidden_size=_WIDTH,
    intermediate_size=6,
    num_local_experts=4,
    num_experts_per_tok=2,
    hidden_act="silu",
    ffn_hidden_size=6,
    moe_num_experts=4,
    ffn_act_fn={},
)


@contextlib.contextmanager
def _probing() -> Iterator[torch.Generator]:
    """A module that cannot take a probe's input may raise anything, which ends the block."""
    with (
        contextlib.suppress(Exception),
        torch.device("cpu"),
        torch.no_grad(),
    ):
        yield torch.Generator().manual_seed(0)


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def _tokens(generator: torch.Generator, width: int) -> Tensor:
    """Returns rows from tiny to huge, so that a clamp or an epsilon shows in one of them."""
    return _random(generator, _TOKENS, width) * torch.logspace(-2, 3, _TOKENS)[:, None]


def _twin(module: nn.Module, generator: torch.Generator, **tensors: Any) -> Any:
    """Copies a module and its submodules, with these tensors, and random ones for the others."""
    twin = copy_as(module, own_class(module))
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, values in own:
        if (new := tensors.get(name)) is None:
            is_float = values.is_floating_point()
            new = _random(generator, *values.shape).abs() + 0.5
            new = new if is_float else torch.zeros(values.shape, dtype=values.dtype)
        delattr(twin, name)
        twin.register_buffer(name, new)
    for name, child in module.named_children():
        twin.add_module(name, _twin(child, generator))
    twin.training = False
    return twin


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """Whether each row is the same, but for the rounding of a module that computes in float32."""
    if ours.shape != theirs.shape:
        return False
    return bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())


def runs_as_grouped(experts: nn.Module, block: nn.Module) -> bool:
    """Whether `run_grouped` computes what these experts do. `block` is their parent."""
    layout = layout_of(experts)
    shapes = {name: p.shape for name, p in experts.named_parameters(recurse=False)}
    if any(len(shapes.get(name, ())) != (2 if layout.merged_by else 3) for name in layout.weights):
        return False
    if layout.blocks:
        return own_class(block).__name__ in layout.blocks and _sample_agrees(experts, block)
    # The real widths are slow, so they are tried only if the module's norm or gate needs them.
    _, hidden, inner = moe_shape(experts, layout.weights[-1])
    widths = (_WIDTH, _WIDTH), (hidden, _WIDTH), (hidden, inner)
    verdicts = (_twin_agrees(experts, *pair) for pair in widths)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _twin_agrees(experts: nn.Module, hidden: int, inner: int) -> bool | None:
    """Compares a fused module's forward with ours. Returns None if it fails at these widths."""
    names = expert_weights(experts)
    count, rows = moe_shape(experts, names[0])[0], inner * (1 if names == UNGATED_WEIGHTS else 2)
    with _probing() as generator:
        tensors = {}
        for name, (n, k) in zip(names, [(rows, hidden), (hidden, inner)], strict=True):
            # Each expert is a window on one vector, so that they differ but take little memory.
            values = _random(generator, n * k + count) / math.sqrt(k)
            stack = values.as_strided((count, n, k), (1, k, 1))
            tensors[name] = from_moe_order(stack, experts, name)
            tensors[f"{name}_bias"] = _random(generator, count, n)
        twin = _twin(experts, generator, **tensors)
        if hasattr(twin, "config"):
            twin.config = with_eager_experts(twin.config)
        choices = torch.tensor([[0, count - 1], [count // 2, 1 % count], [count - 1, 1 % count]])
        ids, weights = choices.repeat(_TOKENS // 3, 1), _random(generator, _TOKENS, 2).abs()
        x = _tokens(generator, hidden)
        theirs = twin.forward(x.clone(), ids.clone(), weights.clone())
        return _agree(FloatExperts.forward(twin, x, ids, weights), theirs)
    return None


def _sample_agrees(experts: nn.Module, block: nn.Module) -> bool:
    """Builds a small block of the same class, and compares it with and without its adapter."""
    layout = layout_of(experts)
    with _probing() as generator:
        x = _tokens(generator, _WIDTH)
        if layout.block_adapter is None:
            sample = _twin(experts, generator, weight=_random(generator, 4, 6, _WIDTH))
            sample.num_experts, inputs = 4, [x, [5, 0, 3, 4]]
            theirs = sample.forward(*inputs)
            sample.__class__ = overriding(sample, *filter(None, [layout.adapter]), FloatExperts)
            return _agree(sample(*inputs), theirs)
        with torch.device("meta"):
            sample = own_class(block)(_SAMPLE_CONFIG)
        sample, inputs = _twin(sample, generator), [x[None]]
        if layout.merged_by:  # DBRX's block is given the routing, and Llama 4's has the router.
            inputs += _random(generator, _TOKENS, 4).softmax(-1).topk(2)[::-1]
        for values in sample.buffers():
            values.copy_(_random(generator, *values.shape))
        theirs = sample.forward(*inputs)
        with routed_calls(sample):
            ours = sample.forward(*inputs)
        return _agree(*(y[0] if isinstance(y, tuple) else y for y in (ours, theirs)))
    return False


def find_gate(experts: nn.Module) -> Gate | None:
    """Returns the gate with which `moe` runs these experts, or None if it cannot run them."""
    names, biases = expert_weights(experts), bias_names(experts)
    held = {name for name, _ in [*experts.named_parameters(), *experts.named_buffers()]}
    if len(names) != 2 or held not in ({*names}, {*names, *biases}) or output_norm(experts):
        return None
    is_gated, width = names != UNGATED_WEIGHTS, moe_shape(experts, names[1])[2]
    with _probing() as generator:
        twin = _twin(experts, generator, **dict.fromkeys(held, torch.empty(0)))

        def rows_of(pairs: Tensor) -> Tensor:
            """Lays out (gate, up) pairs in rows of the real width, repeating some to fill them."""
            count = -(-len(pairs) // width) * width
            rows = pairs[torch.arange(count) % len(pairs)].view(-1, width, 2).mT
            return rows.flatten(1) if is_gated else rows[:, 0]

        def at(g: float, up: float) -> float:
            rows = rows_of(torch.tensor([[g, up]], dtype=torch.float64))
            return float(own_gate(twin)(rows)[0, 0])

        alpha, limit = _constants(at) if is_gated else (1.0, math.inf)
        steps = torch.logspace(-2, 4, 40, dtype=torch.float64)
        if limit < math.inf:
            steps = torch.cat([steps, limit * torch.tensor([0.9, 1.0, 1.1, 2.0])])
        rows = rows_of(torch.cartesian_prod(*[torch.cat([-steps, steps])] * 2))
        theirs = own_gate(twin)(rows.clone())
        # A module may compute in float32, where GELU is off by 4e-7, and `up` multiplies that.
        up = rows[:, width:].abs().clamp(max=limit) if is_gated else 0
        allowed = 1e-5 * theirs.abs() + 2e-6 * (1 + up)
        for plain in map(Gate, GATES):
            if plain.is_gated != is_gated or (limit < math.inf and not plain.has_limit):
                continue
            own_alpha = alpha if plain.has_alpha else plain.alpha
            gate = Gate(plain.name, own_alpha, limit if plain.has_limit else plain.limit)
            if ((apply_gate(rows, gate) - theirs).abs() <= allowed).all():
                return gate
    return None


def _constants(gate: Callable[[float, float], float]) -> tuple[float, float]:
    """Measures alpha and limit, as if gate(g, up) were g * sigmoid(alpha * g) * (clamp(up) + c)."""
    step, huge = 2.0**-6, 2.0**100

    def slope(g: float, up: float) -> float:
        return (gate(g, up) - gate(g, -up)) / (2 * up)

    sigmoid = -slope(-1, step)
    alpha = math.log(1 / sigmoid - 1) if 0 < sigmoid < 1 else 1.0
    limit = huge * slope(1, huge) / (slope(1, step) or math.nan)
    return _tidied(alpha), _tidied(limit) if 0 < limit < huge / 2 else math.inf


def _tidied(value: float) -> float:
    """Recovers a constant of few digits from its measurement."""
    short = float(f"{value:.4g}")
    return short if math.isclose(short, value, rel_tol=4e-6) else value


def linear_groups(module: nn.Module) -> int:
    """The number of matrices in a linear layer's weight, each with an input of its own."""
    return getattr(module, "n_groups", 1)


def is_grouped_linear(module: nn.Module) -> bool:
    """Whether this layer multiplies x[..., g, :] by the g-th run of its weight's rows."""
    if not (isinstance(module, nn.Linear) and hasattr(module, "n_groups")):
        return False
    groups = linear_groups(module)
    with _probing() as generator:
        stack, x = _random(generator, groups, 3, _WIDTH), _tokens(generator, groups * _WIDTH)
        x = x.view(2, -1, groups, _WIDTH)
        theirs = _twin(module, generator, weight=stack.flatten(0, 1)).forward(x)
        return module.bias is None and _agree(torch.einsum("...gk,gnk->...gn", x, stack), theirs)
    return False


class _Lookups(nn.Embedding):
    """Records the ids that a subclass looks up."""

    looked_up: list[Tensor]

    def forward(self, input: Tensor) -> Tensor:
        self.looked_up.append(input)
        return torch.ones(*input.shape, self.embedding_dim, dtype=torch.float64)


def only_looks_up(module: nn.Embedding) -> bool:
    """Whether a subclass reads its table only by passing its ids to nn.Embedding's forward.

    It may do anything with the rows, such as scale or normalize them, since its forward is kept.
    """
    with _probing() as generator:
        twin, ids = _twin(module, generator, weight=torch.empty(0)), torch.tensor([[1, 0, 1]])
        twin.__class__, twin.looked_up = underlying(module, _Lookups), []
        del twin.weight
        twin.weight = types.SimpleNamespace(dtype=torch.float64, device=ids.device)
        twin.forward(ids)
        return len(twin.looked_up) == 1 and torch.equal(twin.looked_up[0], ids)
    return False
