"""The interface of a backend. The ops check shapes, dtypes and devices before they call one."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..formats import Format
from ..numerics.gates import Gate
from ..tensor import QuantizedTensor
from .primitives import Primitives

Operand = Tensor | QuantizedTensor


class Groups(NamedTuple):
    """Says which rows of `x` [rows, K] each matrix multiplies. By default all form one group."""

    ends: Tensor | None = None  # int64 [G] in a grouped GEMM: each group's end row
    counts: Tensor | None = None  # int64 [G] in a masked GEMM: each group's valid rows

    def row_ranges(self, rows: int) -> list[tuple[int, int]]:
        if self.ends is not None:
            ends = self.ends.clamp(0, rows).tolist()
            return list(zip([0, *ends], ends, strict=False))
        if self.counts is not None:
            capacity = rows // max(len(self.counts), 1)
            counts = self.counts.clamp(0, capacity).tolist()
            return [(g * capacity, g * capacity + count) for g, count in enumerate(counts)]
        return [(0, rows)]


class Experts(NamedTuple):
    """An MoE layer's weights: gate_up [E, 2F, H] with the gate rows first, and down [E, H, F].

    If the experts are not gated, gate_up is [E, F, H].
    """

    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate: Gate

    def biases(self, expert: int) -> tuple[Tensor | None, Tensor | None]:
        return (
            None if self.gate_up_bias is None else self.gate_up_bias[expert],
            None if self.down_bias is None else self.down_bias[expert],
        )


# The decoder's structs follow. csrc/core/api.h declares the same fields in the same order.
# A `Layer` is the model's own module, until the decoder swaps it for a Linear, Experts or Gate.
Layer = Any


class Residual(NamedTuple):
    hidden: Tensor  # float32 [tokens, H]
    tokens: int
    multiplier: float  # A block's output is scaled by this before it is added.
    activation_format: str  # GEMM inputs are quantized to this format, unless it is "".


class RmsNorm(NamedTuple):
    weight: Tensor | None  # In the model's dtype. None if the model has no such QK norm.
    epsilon: float


class Linear(NamedTuple):
    weight: Operand
    bias: Tensor | None


class AttentionBlock(NamedTuple):
    norm: RmsNorm
    q_proj: Layer
    k_proj: Layer
    v_proj: Layer
    o_proj: Layer
    q_norm: RmsNorm
    k_norm: RmsNorm
    scale: float
    clip_qkv: float  # Queries, keys and values are clamped to this magnitude, unless it is 0.
    window: int


class LayerCache(NamedTuple):
    keys: Tensor  # Keys and values are [slots, KV heads, capacity, head_dim padded to 16].
    values: Tensor
    slots: int
    capacity: int
    head_dim: int


class MlpBlock(NamedTuple):
    norm: RmsNorm
    gate_proj: Layer
    up_proj: Layer
    down_proj: Layer
    activation: Layer


class MoeBlock(NamedTuple):
    norm: RmsNorm
    router: Tensor  # [E, H]
    top_k: int
    renormalizes: bool  # If true, each token's routing weights sum to 1.
    experts: Layer


class DecoderKernels(Protocol):
    """Fused decoder steps. Each tensor, or struct of tensors, must first go through `bind`.

    A block normalizes the residual and adds its output to it in place. Float outputs are float32.
    """

    def accepts(self, weight: QuantizedTensor) -> bool:
        """Whether the weight is prepared for these kernels."""

    def bind(self, value: Any) -> Any:
        """Converts an argument once for any number of calls. The result shares its memory."""

    def embed(self, table: QuantizedTensor, ids: Tensor, out: Tensor) -> None: ...

    def attention_block(
        self, x: Residual, block: AttentionBlock, cache: LayerCache, *tokens: Tensor
    ) -> None:
        """Runs causal attention. `tokens` are each row's KV cache slot, position and cos_sin."""

    def mlp_block(self, x: Residual, block: MlpBlock) -> None: ...

    def moe_block(self, x: Residual, block: MoeBlock, expert_ids: Tensor) -> None:
        """Runs the router and experts, and writes the choices to `expert_ids` [tokens, top_k]."""

    def route(self, x: Residual, block: MoeBlock, *out: Tensor) -> None:
        """Runs only the router, and writes the normalized rows, expert ids and routing weights."""

    def lm_head(self, x: Residual, norm: RmsNorm, head: Linear, logits: Tensor) -> None:
        """Writes the logits. A float `head` is allowed, without a bias or activation format."""


class Backend(Protocol):
    """The operations that every backend module provides.

    `matmul` and `moe` write into a contiguous `out` that shares no memory with their inputs.

    Only a float `x` may be a lazy view (see `is_lazy`); the ops materialize the other operands.
    A backend with its own kernels also has `runs_on(device)`, and lists its `LAYOUTS`.
    """

    DECODER: DecoderKernels | None  # With None, the decoder's steps run in PyTorch.
    PRIMITIVES: Primitives | None  # With None, the engine's operations run in PyTorch.
    FITS_CUDA_GRAPHS: bool  # True if `matmul` and `moe` never read values back to the host.

    def describe(self, device: torch.device) -> str: ...

    def supports(self, format: Format) -> bool:
        """Whether there are kernels for `format`. Other formats run on the reference backend."""

    def quantize(self, x: Tensor, format: Format, rule: str) -> QuantizedTensor: ...

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> Tensor: ...

    def prepare(self, q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
        """Returns `q` if it is already prepared, and otherwise a copy in this backend's layout.

        `over` is a prepared tensor of the same format and shape, whose memory the copy reuses.
        """

    def matmul(
        self,
        x: Operand,
        w: QuantizedTensor,
        groups: Groups,
        bias: Tensor | None,
        activation_format: Format | None,
        out: Tensor,
    ) -> None:
        """Runs a plain, grouped or masked GEMM. Rows of `out` in no group are left untouched."""

    def moe(
        self,
        x: Operand,
        experts: Experts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        activation_format: Format | None,
        out: Tensor,
    ) -> None: ...

    # The routing steps of an expert-parallel dispatch follow.

    def find_route(self, ids: Tensor, first_experts: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the indices of the tokens to send, ordered by rank, and the count for each rank.

        Rank r has the experts from first_experts[r] up to first_experts[r + 1]. An id out of range
        is an error.
        """

    def gather_rows(
        self, source: Tensor, span: slice, source_rows: Tensor, out: Tensor, first: int
    ) -> None:
        """Copies the bytes source[source_rows[i], span] to out[i, first:]. `out` is contiguous."""

    def sort_choices(self, rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
        """Sorts the int32 ids in rows[:, span] that are in `experts`, by id and then by row.

        Returns the row of each sorted id; the sorted position of every id, or -1 if it is not in
        `experts`; and each expert's count and end offset.
        """
