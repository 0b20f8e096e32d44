"""How each kind of experts module stores its weights, and how its model calls it.

Most architectures use transformers' fused module, whose attributes give its layout, and call it as
`experts(x [T, H], ids [T, k], routing_weights [T, k])`. The others have a row in `_LAYOUTS`, with
an adapter that makes that call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..numerics.gates import Gate, apply_gate
from ..transformers_private import experts_activation, experts_output_norm
from .mixins import overriding, own_class

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")  # The names in a gated fused module.
UNGATED_WEIGHTS = ("up_proj", "down_proj")

# Multiplies rows [M, K] by the named stack, given each expert's end row. Returns [M, N].
GroupedMatmul = Callable[[str, Tensor, Tensor], Tensor]


class Llama4Block(nn.Module):
    """Runs only the chosen experts. Llama 4 runs them all, with zeros for input if not chosen."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        # The routing weight scales the expert's input, so each choice is a row of its own.
        rows, ids = (x[:, None] * weights[..., None]).flatten(0, 1), ids.reshape(-1, 1)
        routed = self.experts(rows, ids, torch.ones_like(ids, dtype=x.dtype))
        return self.shared_expert(x) + routed.unflatten(0, weights.shape).sum(1), logits


class DbrxBlock(nn.Module):
    """Passes the routing to the module that holds the weights."""

    def forward(self: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.mlp(x.flatten(0, -2), ids, weights).view(len(x), -1, x.shape[-1])


class SortedRows(nn.Module):
    """Takes rows that are sorted by expert, and each expert's count, as JetMoE passes them."""

    def __call__(self, x: Tensor, counts: list[int], **options: Any) -> Any:
        ids = torch.tensor(counts, device=x.device)
        ids = torch.repeat_interleave(ids, output_size=len(x))[:, None]
        return super().__call__(x, ids, torch.ones_like(ids, dtype=x.dtype), **options)


class Layout(NamedTuple):
    # The last stack is `down`. The others read x, and the gate takes their outputs side by side.
    # A lone stack is a grouped matmul without a gate.
    weights: tuple[str, ...]
    transposed: tuple[str, ...] = ()  # These stacks are [E, K, N].
    is_interleaved: bool = False  # If true, gate and up rows alternate in the first stack.
    merged_by: str | None = None  # If the first two axes are merged, the attribute that has E.
    activation: str | None = None  # The attribute that has f, if the gate is f(gate) * up.
    blocks: tuple[str, ...] = ()  # The classes of the parent module, if the layout depends on it.
    block_adapter: type | None = None  # A mixin for the parent.
    adapter: type | None = None  # A mixin for the experts module.


_LAYOUTS = {
    "Llama4TextExperts": Layout(
        EXPERT_WEIGHTS,
        transposed=EXPERT_WEIGHTS,
        activation="act_fn",
        blocks=("Llama4TextMoe",),
        block_adapter=Llama4Block,
    ),
    "DbrxExpertGLU": Layout(
        ("w1", "v1", "w2"),
        transposed=("w2",),
        merged_by="moe_num_experts",
        activation="activation_fn",
        blocks=("DbrxExperts",),
        block_adapter=DbrxBlock,
    ),
    "JetMoeParallelExperts": Layout(
        ("weight",), blocks=("JetMoeMoE", "JetMoeMoA"), adapter=SortedRows
    ),
}


class Source(NamedTuple):
    """What packed experts remember of the module that they replaced, so that its adapters fit."""

    layout: Layout
    shapes: dict[str, torch.Size]  # The module's own parameters, in their order.
    is_transposed: bool  # The module's attribute of that name, which peft reads.

    def is_reordered(self, attribute: str) -> bool:
        """Whether `to_moe_order` rearranges this parameter."""
        return attribute in self.layout.transposed or _is_interleaved(self.layout, attribute)


def source_of(experts: nn.Module) -> Source:
    shapes = {name: values.shape for name, values in experts.named_parameters(recurse=False)}
    return Source(layout_of(experts), shapes, getattr(experts, "is_transposed", False))


def _find_layout(module: Any) -> Layout | None:
    if not (hasattr(module, "is_concatenated") and hasattr(module, "is_transposed")):
        return _LAYOUTS.get(own_class(module).__name__)
    has_gate = getattr(module, "has_gate", True)
    weights = EXPERT_WEIGHTS if has_gate else UNGATED_WEIGHTS
    transposed = weights if module.is_transposed else ()
    return Layout(weights, transposed, has_gate and not module.is_concatenated)


def layout_of(experts: nn.Module) -> Layout:
    layout = _find_layout(experts)
    assert layout is not None
    return layout


def is_experts(module: nn.Module) -> bool:
    """Whether this module holds stacks of routed experts that are not packed."""
    layout = _find_layout(module)
    # A packed weight is a submodule.
    return bool(layout and not isinstance(getattr(module, layout.weights[0], None), nn.Module))


def expert_weights(experts: nn.Module) -> tuple[str, ...]:
    """Returns the attributes that hold the stacks, in the order that `Layout.weights` describes."""
    return layout_of(experts).weights


def stack_names(gate: Gate) -> tuple[str, str]:
    """Returns the attributes that hold the stacks of experts that `moe` runs."""
    return EXPERT_WEIGHTS if gate.is_gated else UNGATED_WEIGHTS


def to_moe_order(values: Tensor, experts: nn.Module, attribute: str) -> Tensor:
    """Rearranges an experts module's weight or bias for `moe`: [E, N, K], with gate rows first.

    The values of any other module are returned unchanged.
    """
    if (layout := _find_layout(experts)) is None:
        return values
    if layout.merged_by and attribute in layout.weights:
        values = values.unflatten(0, (getattr(experts, layout.merged_by), -1))
    values = values.mT if attribute in layout.transposed else values
    return gate_first(values) if _is_interleaved(layout, attribute) else values


def from_moe_order(values: Tensor, experts: nn.Module, attribute: str) -> Tensor:
    """Undoes `to_moe_order`."""
    if (layout := _find_layout(experts)) is None:
        return values
    values = _regrouped(values, (2, -1)) if _is_interleaved(layout, attribute) else values
    values = values.mT if attribute in layout.transposed else values
    return values.flatten(0, 1) if layout.merged_by and attribute in layout.weights else values


def moe_shape(module: nn.Module, attribute: str) -> tuple[int, ...]:
    """The shape that `to_moe_order` gives this parameter."""
    shape, layout = tuple(getattr(module, attribute).shape), _find_layout(module)
    if layout is None or attribute not in layout.weights:
        return shape
    if layout.merged_by:
        count = getattr(module, layout.merged_by)
        shape = (count, shape[0] // count, shape[1])
    return (shape[0], shape[2], shape[1]) if attribute in layout.transposed else shape


def _is_interleaved(layout: Layout, attribute: str) -> bool:
    return layout.is_interleaved and attribute.removesuffix("_bias") == layout.weights[0]


def gate_first(values: Tensor) -> Tensor:
    """Moves gate entries before up entries on axis 1, where they are interleaved."""
    return _regrouped(values, (-1, 2))


def _regrouped(values: Tensor, sizes: tuple[int, int]) -> Tensor:
    return values.unflatten(1, sizes).transpose(1, 2).flatten(1, 2)


def bias_names(experts: nn.Module) -> tuple[str, str]:
    weights = expert_weights(experts)
    return f"{weights[0]}_bias", f"{weights[-1]}_bias"


def moe_parameter(experts: nn.Module, attribute: str) -> nn.Parameter | None:
    """Returns a parameter in `moe`'s layout, or None if the module lacks it."""
    own: nn.Parameter | None = getattr(experts, attribute, None)
    if own is None:
        return None
    values = to_moe_order(own, experts, attribute)
    return own if values is own else nn.Parameter(values.detach(), own.requires_grad)


def expert_biases(experts: nn.Module) -> tuple[nn.Parameter | None, nn.Parameter | None]:
    """Returns the biases of the first and the last stack, in `moe`'s layout."""
    first, down = bias_names(experts)
    return moe_parameter(experts, first), moe_parameter(experts, down)


def own_gate(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """Returns the module's own function between its matmuls, for [M, 2F or F] in `moe`'s order."""
    layout = layout_of(experts)

    def gate(h: Tensor) -> Tensor:
        if layout.activation:
            g, up = h.chunk(2, dim=-1)
            return getattr(experts, layout.activation)(g) * up
        if layout.weights == UNGATED_WEIGHTS:
            return experts.act_fn(h)  # type: ignore[operator]
        h = _regrouped(h, (2, -1)) if layout.is_interleaved else h
        return experts_activation(experts, h)

    return gate


def output_norm(experts: nn.Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Returns the function of down's output [M, H] and its expert ids [M], if there is one."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return functools.partial(experts_output_norm, experts) if has_norm else None


def run_grouped(
    experts: nn.Module,
    matmul: GroupedMatmul,
    biases: Sequence[Tensor | None],
    routed: tuple[Any, Tensor, Tensor],
    count: int,
    dtype: torch.dtype,
    first_id: int = 0,
    gate: Gate | None = None,
) -> Tensor:
    """Runs `count` experts as grouped matmuls around `gate`, or the module's own gate and norm.

    `routed` is x, the expert ids, of which -1 is skipped, and the routing weights. The module's
    functions get their input in `dtype`, and its norm gets the ids plus `first_id`. The result has
    the dtype that `matmul` returns.
    """
    x, ids, weights = routed
    *firsts, down = stack_names(gate) if gate else expert_weights(experts)
    # Skipped choices sort last, past every group, where the matmuls neither read nor write.
    flat = ids.flatten().long()
    sorted_ids, order = flat.masked_fill(flat < 0, count).clamp(max=count).sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(count, device=ids.device), right=True)
    is_skipped, sorted_ids = (sorted_ids == count)[:, None], sorted_ids.clamp(max=count - 1)

    def biased(rows: Tensor, bias: Tensor | None) -> Tensor:
        return rows if bias is None else rows + bias[sorted_ids]

    rows = x[order // max(ids.shape[1], 1)]
    if firsts:
        h = biased(torch.cat([matmul(name, rows, ends) for name in firsts], -1), biases[0])
        rows = apply_gate(h, gate) if gate else own_gate(experts)(h.to(dtype))
    rows = biased(matmul(down, rows, ends), biases[1])
    if norm := output_norm(experts):
        rows = norm(rows.to(dtype), sorted_ids + first_id).to(rows.dtype)
    factors = weights.reshape(-1, 1)[order].masked_fill(is_skipped, 0).to(rows.dtype)
    rows = rows.masked_fill(is_skipped, 0) * factors
    # Summing in the order of the choices is deterministic, which index_add is not on a GPU.
    return rows[order.argsort()].unflatten(0, ids.shape).sum(1)


def float_grouped_matmul(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Computes `grouped_linear` with a float stack [E, N, K]."""
    *groups, skipped = rows.to(stack.dtype).tensor_split(ends.tolist())
    parts = [own @ matrix.T for own, matrix in zip(groups, stack, strict=True)]
    return torch.cat([*parts, parts[0].new_zeros(len(skipped), stack.shape[1])])


class FloatExperts(nn.Module):
    """Runs an experts module's float weights the way that its packed module runs them."""

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        def matmul(name: str, rows: Tensor, ends: Tensor) -> Tensor:
            return float_grouped_matmul(rows, to_moe_order(getattr(self, name), self, name), ends)

        count = moe_shape(self, expert_weights(self)[0])[0]
        return run_grouped(self, matmul, expert_biases(self), (x, ids, weights), count, x.dtype)


@contextlib.contextmanager
def routed_calls(root: nn.Module) -> Iterator[None]:
    """Makes every float experts module under `root` take (x, ids, routing weights), for a while."""
    with contextlib.ExitStack() as stack:

        def mix(module: nn.Module, *mixins: type) -> None:
            stack.callback(setattr, module, "__class__", type(module))
            module.__class__ = overriding(module, *mixins)

        for block in root.modules():
            for experts in filter(is_experts, block.children()):
                layout = layout_of(experts)
                if own_class(block).__name__ in layout.blocks:
                    mix(experts, *filter(None, [layout.adapter]), FloatExperts)
                    if layout.block_adapter:
                        mix(block, layout.block_adapter)
        yield
