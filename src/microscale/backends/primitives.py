"""The engine's primitives. A model is bound to a list of these operations, which backends run.

This is the only schema: the native core reads each operation's fields by name. Every operation
makes one `Value`, float32 [rows, width] with a row for each token, and changes none of its inputs.
No row's result may depend on the other sequences in the step, though on a GPU their number may
change the order of a sum. Float weights are contiguous, in any of the model's dtypes, and are
shared with the model rather than copied.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..numerics.gates import Gate
from ..tensor import QuantizedTensor

PAGE = 16  # A page of a KV cache holds this many consecutive positions of one sequence.


class Value(NamedTuple):
    number: int  # Values are numbered in the order in which they are made, the inputs first.
    width: int


class Embed(NamedTuple):
    """Looks up the step's token ids in `table` [V, width]."""

    table: Tensor | QuantizedTensor
    rows: Tensor | None = None  # int64 [V]: the row to look up for each id, if not the id itself.


class RmsNorm(NamedTuple):
    """Normalizes each run of `size` columns, and multiplies it by `offset` + `weight` [size]."""

    x: Value
    weight: Tensor | None  # None leaves out the multiplication.
    size: int
    epsilon: float
    offset: float = 0.0


class Linear(NamedTuple):
    """x · weightᵀ + bias. A float weight [G, N, K] multiplies each of G equal parts of a row."""

    x: Value
    weight: Tensor | QuantizedTensor
    bias: Tensor | None = None
    activation_format: str | None = None
    # Without an activation format, x is first rounded to this, as the model's own layers round it.
    input_dtype: torch.dtype = torch.float32


class Columns(NamedTuple):
    """Cuts a row into `groups` equal parts, and keeps `length` columns of each, from `start`."""

    x: Value
    start: int
    length: int
    groups: int = 1


class Join(NamedTuple):
    """Cuts both rows into `groups` equal parts, and puts each part of y after that of x."""

    x: Value
    y: Value
    groups: int = 1


class Add(NamedTuple):
    """x + alpha * y."""

    x: Value
    y: Value
    alpha: float = 1.0


class Scale(NamedTuple):
    """x * factor * weight, where `weight` has one value, or one for each column."""

    x: Value
    factor: float
    weight: Tensor | None = None


class Clamp(NamedTuple):
    """Clamps to ±limit, or computes limit * tanh(x / limit) if `is_soft`."""

    x: Value
    limit: float
    is_soft: bool = False


class Activate(NamedTuple):
    """Applies a gate of numerics/gates.py. `up` is None if the gate is not gated."""

    x: Value
    up: Value | None
    gate: Gate


class SigmoidGate(NamedTuple):
    """x * sigmoid(logits), where `logits` has one column, or as many as x."""

    x: Value
    logits: Value


class Rope(NamedTuple):
    """In each head, rotates the `cos_sin.width` columns that follow column `start`.

    `cos_sin` holds the cosines, then the sines. Pair i is columns 2i and 2i + 1 of that range if
    `is_interleaved`, and otherwise column i of each half. Results replace their own pair.
    """

    x: Value
    cos_sin: Value
    head_dim: int
    start: int = 0
    is_interleaved: bool = False


class Route(NamedTuple):
    """Chooses experts. The result has `top_k` expert ids, as floats, and then their weights.

    The scores are the softmax or the sigmoid of the logits. Experts are ranked by score + `bias`,
    best first, with ties going to the lower id. With `groups`, only the `top_groups` groups whose
    two best experts rank highest in sum are eligible. A weight is the expert's score, divided by
    the chosen scores' sum + 1e-20 if `renormalizes`, times `factor` and its `expert_scales` entry.
    """

    logits: Value
    top_k: int
    scoring: str = "softmax"  # or "sigmoid"
    renormalizes: bool = True
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    factor: float = 1.0
    expert_scales: Tensor | None = None


class Moe(NamedTuple):
    """`mx.moe` on the result of a `Route`."""

    x: Value
    routing: Value
    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate: Gate
    activation_format: str | None = None
    input_dtype: torch.dtype = torch.float32  # As in Linear.


class Attention(NamedTuple):
    """Writes the rows' keys and values to the KV cache, and then runs causal attention over it.

    A query sees the last `window` positions, its own included. The result has `value_dim` columns
    for each query head. In latent attention (`is_latent`), `v` is None, and a position's values are
    the first `value_dim` columns of its keys, which are stored once. A layer that shares an earlier
    layer's cache has that layer's `pool` and sizes, and neither `k` nor `v`.
    """

    q: Value
    k: Value | None
    v: Value | None
    pool: int  # An index into `Step.pools`.
    table: int  # An index into `Step.tables`.
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    cache_dtype: torch.dtype
    # "mxint8" or "mxfp8_e4m3": each head's key and value are quantized along their columns, by the
    # format's default rule, before any query sees them.
    cache_format: str | None = None
    window: int | None = None
    sinks: Tensor | None = None  # For each query head, one more logit, which has no value.
    is_latent: bool = False


class CausalConv(NamedTuple):
    """SiLU of a depthwise convolution over positions. The state is the last taps - 1 inputs."""

    x: Value
    weight: Tensor  # [width, taps], with the present position's tap last.
    bias: Tensor | None
    pool: int
    table: int


class GatedDelta(NamedTuple):
    """Gated DeltaNet's recurrence, over a float32 state S [key_dim, value_dim] for each value head.

    q and k are divided by sqrt(their squared norm + 1e-6), and q by sqrt(key_dim) too. Consecutive
    value heads share a key head. For each token: S *= exp(-exp(a_log) * softplus(a + dt_bias)),
    then S += k ⊗ sigmoid(b) * (v - k · S), and the result is q · S.
    """

    q: Value
    k: Value
    v: Value
    a: Value  # `a`, `b`, `a_log` and `dt_bias` have one column for each value head.
    b: Value
    a_log: Tensor
    dt_bias: Tensor
    key_dim: int
    pool: int
    table: int


class Call(NamedTuple):
    """Runs Python, such as a module's own forward. It takes and returns float32 [rows, width].

    It runs between two CUDA graphs, on the unpadded rows.
    """

    inputs: tuple[Value, ...]
    function: Callable[..., Tensor]


Stateful = Attention | CausalConv | GatedDelta
Operation = (
    Embed | RmsNorm | Linear | Columns | Join | Add | Scale | Clamp | Activate | SigmoidGate
    | Rope | Route | Moe | Stateful | Call
)  # fmt: skip
Instruction = tuple[Value, Operation]  # An operation, after the value that it makes.


def inputs_of(operation: Operation) -> list[Value]:
    fields = operation.inputs if isinstance(operation, Call) else operation
    return [field for field in fields if isinstance(field, Value)]


class Step(NamedTuple):
    """The tokens of one forward pass. A sequence's rows are consecutive, and so are its positions.

    A pool is one operation's states, as a tensor whose first axis is pages or slots. The rest of
    its layout is the backend's own, so the engine only allocates, grows and copies along that axis.
    New pages and slots hold arbitrary bytes: a sequence's recurrent state is taken as zero at
    position 0, and attention must not be affected by positions that no query of it sees.
    """

    token_ids: Tensor  # These three are int64 [rows].
    positions: Tensor
    sequences: Tensor  # Each row's sequence, as a row of the tables.
    # Each is int64 [sequences, columns]. Column i has the page of positions PAGE * i and up, or -1
    # if no row of this step sees them. For recurrent state, the one column has the slot.
    tables: Sequence[Tensor]
    pools: Sequence[Tensor]
    # Each sequence's (first row, rows, first position), for backends that cannot read a device's
    # tensors. It is None under a CUDA graph, where every sequence has one row.
    runs: Sequence[tuple[int, int, int]] | None


# Takes a step and the input values, and returns the output values as new tensors.
Segment = Callable[[Step, Sequence[Tensor]], list[Tensor]]


class Primitives(Protocol):
    """A backend's implementation of the operations. ops/primitives.py has them all, in PyTorch."""

    def supports(self, operation: Operation) -> bool: ...

    def pool_entry(self, operation: Stateful) -> tuple[tuple[int, ...], torch.dtype]:
        """Returns the shape and dtype of one page or slot of the operation's pool."""

    def compile(
        self, instructions: Sequence[Instruction], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> Segment:
        """Binds a run of supported operations, which then costs one call from Python."""
