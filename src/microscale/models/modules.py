"""Modules that compute from packed weights, in place of a model's own."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype
from ..backends import backend_for
from ..backends.interface import Experts
from ..numerics.gates import Gate
from ..ops.checks import check_range
from ..ops.codec import decode, prepare
from ..ops.experts import run_experts
from ..ops.matmul import grouped_linear, linear, masked_linear
from ..tensor import QuantizedTensor, format_of, storage, take_rows, unprepared
from .experts import (
    Source,
    expert_weights,
    float_grouped_matmul,
    run_grouped,
    stack_names,
)
from .low_rank import LowRank
from .peft_support import refuse_adapter_keys, watch_for_peft
from .tensor_reads import TensorReads
from .trl_support import wrap_trl

watch_for_peft()


class PackedWeight(TensorReads):
    """A prepared QuantizedTensor as part of a model. Tied layers share one.

    Moving the model moves the weight. Casting the model changes only `dtype`, the compute type.
    """

    def __init__(self, tensor: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._hold(tensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be in an earlier layout, and its bytes may not have been read yet.
        super().__setstate__(state)
        layout: Any = storage(self.tensor).layout if "tensor" in state else None
        if hasattr(layout, "is_outdated") and layout.is_outdated(self.tensor):
            vars(self)["_outdated"] = vars(self).pop("tensor")

    def __getattr__(self, name: str) -> Any:
        if name == "tensor" and "_outdated" in vars(self):
            self._hold(self._outdated)
            vars(self).pop("_outdated", None)
            return self.tensor
        return super().__getattr__(name)

    def _hold(self, tensor: QuantizedTensor) -> None:
        self.tensor = prepare(tensor)
        self._register(self.tensor)

    def _register(self, held: QuantizedTensor) -> None:
        # These are registered as buffers so that tools which count a model's memory see them.
        self.register_buffer("stored_codes", storage(held).codes, persistent=False)
        self.register_buffer("stored_scales", storage(held).scales, persistent=False)

    def overwrite(self, tensor: QuantizedTensor) -> None:
        """Writes new values of the same format and shape into the existing memory."""
        self._hold(backend_for(self.device, tensor).prepare(tensor.to(self.device), self.tensor))

    def replace(self, tensor: QuantizedTensor) -> None:
        """Holds another tensor, and leaves the memory of the last one as it is."""
        self._hold(tensor)

    def free(self) -> None:
        """Drops the values. Reading the weight raises until `replace` gives it new ones."""
        for name in ("tensor", "stack"):
            vars(self).pop(name, None)
        for name in ("stored_codes", "stored_scales"):
            self.register_buffer(name, None, persistent=False)

    def train(self, mode: bool = True) -> Self:
        wrap_trl()  # A trainer sets the mode before its first pass, and has been imported by then.
        return super().train(mode)

    def extra_repr(self) -> str:
        return self._label()

    def _label(self) -> str:
        """The format and shape as text. State dicts store it, so its form must not change."""
        return f"{self.tensor.format}, {list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        check_dtype("a packed model's dtype", probe.dtype, FLOAT_DTYPES)
        self.dtype = probe.dtype
        self._hold(self.tensor.to(probe.device))
        return self

    # A state dict holds row-major codes and scales, since a backend's layout may vary by release.

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        public = unprepared(self.tensor)
        for part in self._parts():
            destination[prefix + part] = getattr(public, part)
        # The label is saved because the codes alone do not give the format or the unpadded width.
        label = list(self._label().encode())
        destination[prefix + "label"] = torch.tensor(label, dtype=torch.uint8)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {part: prefix + part for part in ("label", *self._parts())}
        unexpected_keys += [
            k for k in state_dict if k.startswith(prefix) and k not in keys.values()
        ]
        if missing := [key for key in keys.values() if key not in state_dict]:
            missing_keys += missing
            return
        parts = {part: state_dict[key].to(self.device, copy=True) for part, key in keys.items()}
        try:
            label = bytes(parts.pop("label").tolist()).decode(errors="replace")
            if label != self._label():
                raise ValueError(f"it is {label}, but the model's is {self._label()}")
            self._hold(QuantizedTensor(self.tensor.format, shape=self.shape, **parts))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.')}: {error}")

    def _parts(self) -> list[str]:
        return ["codes", "scales"] + ["global_scale"] * format_of(self.tensor).has_global_scale


class GroupedWeight(PackedWeight):
    """A weight [G * N, K] that is held as the stack [G, N, K]. `tensor` is a copy in its own shape.

    The stack has scales for each row, since a block of rows could span two groups.
    """

    def __init__(self, tensor: QuantizedTensor, dtype: torch.dtype, groups: int) -> None:
        self.groups = groups
        super().__init__(tensor, dtype)

    def _hold(self, tensor: QuantizedTensor) -> None:
        rows, scale = torch.arange(len(tensor), device=tensor.device), tensor.global_scale
        self.stack = prepare(take_rows(tensor, rows.view(self.groups, -1)))
        self._format, self._global_scale = format_of(tensor), scale
        self._register(self.stack)

    def overwrite(self, tensor: QuantizedTensor) -> None:
        self._hold(tensor.to(self.device))

    @property
    def tensor(self) -> QuantizedTensor:  # type: ignore[override]
        public, format = unprepared(self.stack), self._format
        codes, scales = public.codes.flatten(0, 1), public.scales.flatten(0, 1)
        scales = scales[:: format.block_rows].contiguous()
        return QuantizedTensor(format.name, codes, scales, self.shape, self._global_scale)

    @property
    def shape(self) -> torch.Size:
        groups, rows, columns = self.stack.shape
        return torch.Size((groups * rows, columns))

    @property
    def device(self) -> torch.device:
        return self.stack.device


class PackedLinear(nn.Linear):
    """A linear layer with a packed weight. It subclasses nn.Linear so that peft can find it."""

    weight: PackedWeight  # type: ignore[assignment]

    def __init__(
        self, original: nn.Linear, weight: PackedWeight, activation_format: str | None
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight = weight
        self.register_parameter("bias", original.bias)
        self.activation_format = activation_format

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.tensor
        return linear(input, weight, self.bias, activation_format=self.activation_format)


class PackedGroupedLinear(PackedLinear):
    """A mixin for a layer that maps [..., G, K] to [..., G, N], with a matrix for each group."""

    weight: GroupedWeight

    def forward(self, x: Tensor) -> Tensor:
        groups, rows, columns = self.weight.stack.shape
        by_group = x.reshape(-1, groups, columns).transpose(0, 1)
        counts = torch.full((groups,), by_group.shape[1], device=x.device)
        y = masked_linear(
            by_group, self.weight.stack, counts, activation_format=self.activation_format
        )
        return y.transpose(0, 1).reshape(*x.shape[:-1], rows)


class PackedEmbedding(nn.Embedding):
    weight: PackedWeight  # type: ignore[assignment]

    def __init__(self, original: nn.Embedding, weight: PackedWeight) -> None:
        super().__init__(0, 0)
        del self.weight
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = original.padding_idx
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        return decode(self.weight.tensor, input.long(), self.weight.dtype)


class PackedExperts(nn.Module):
    """Packed experts in `moe`'s layout: gate_up [E, 2F, H] with gate first, and down [E, H, F].

    Ungated experts have up [E, F, H] in place of gate_up. The attributes keep transformers' names.
    """

    down_proj: PackedWeight
    down_proj_bias: nn.Parameter | None
    source: Source | None = None  # An older pickle has none.
    first_id = 0  # With expert parallelism, the id of this rank's first expert.

    def __init__(
        self,
        gate_up: PackedWeight,
        down: PackedWeight,
        gate_up_bias: nn.Parameter | None,
        down_bias: nn.Parameter | None,
        gate: Gate,
        activation_format: str | None,
    ) -> None:
        super().__init__()
        self.num_experts = down.shape[0]
        self.gate, self.activation_format = gate, activation_format
        for name, weight, bias in zip(
            stack_names(gate), (gate_up, down), (gate_up_bias, down_bias), strict=True
        ):
            setattr(self, name, weight)
            setattr(self, f"{name}_bias", bias)

    def operands(self) -> Experts:
        first, _ = stack_names(self.gate)
        biases = getattr(self, f"{first}_bias"), self.down_proj_bias
        return Experts(getattr(self, first).tensor, self.down_proj.tensor, *biases, self.gate)

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        low_rank: Sequence[LowRank] = (),
    ) -> Tensor:
        if low_rank:  # The terms go between the GEMMs and the gate, which `moe` fuses.
            y = self._run_grouped((hidden_states, top_k_index, top_k_weights), low_rank)
            return y.to(hidden_states.dtype)
        return self.run(hidden_states, top_k_index, top_k_weights)

    def run(
        self, x: Any, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        format = self.activation_format
        return run_experts(x, self.operands(), ids, weights, format, out_dtype=out_dtype)

    def _run_grouped(
        self, routed: tuple[Any, Tensor, Tensor], low_rank: Sequence[LowRank] = ()
    ) -> Tensor:
        """Returns float32 [T, H], from a grouped GEMM for each stack, plus its low-rank terms."""

        def matmul(name: str, rows: Tensor, ends: Tensor) -> Tensor:
            stack, format = getattr(self, name), self.activation_format
            if isinstance(stack, Tensor):
                return float_grouped_matmul(rows, stack, ends).float()
            y = grouped_linear(
                rows, stack.tensor, ends, activation_format=format, out_dtype=torch.float32
            )
            return sum((term.matmul(rows, ends) for term in low_rank if term.stack == name), y)

        gate = None if isinstance(self, GroupedExperts) else self.gate
        names = stack_names(gate) if gate else expert_weights(self)
        down = getattr(self, names[-1])
        count, biases = down.shape[0], [getattr(self, f"{names[i]}_bias", None) for i in (0, -1)]
        if not torch.compiler.is_compiling():  # The compiler cannot branch on a tensor's values.
            check_range("expert_ids", routed[1], -1, count - 1, "none to the last expert")
        return run_grouped(self, matmul, biases, routed, count, down.dtype, self.first_id, gate)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any
    ) -> None:
        # peft loads with strict=False, which would silently drop tensors that no wrapper takes.
        refuse_adapter_keys(key for key in state_dict if key.startswith(prefix))
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)


class GroupedExperts(PackedExperts):
    """A mixin for experts that `moe` cannot run: grouped matmuls around the module's own gate.

    The module keeps its methods, settings and other parameters. Its stacks are in `moe`'s order,
    and one may be a float parameter, as when a GGUF file mixes types.
    """

    def run(
        self, x: Any, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._run_grouped((x, ids, weights)).to(out_dtype or x.dtype)
