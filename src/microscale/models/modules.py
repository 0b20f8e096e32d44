"""Modules that compute from packed weights, in place of a model's own."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..arguments import FLOAT_DTYPES, check_dtype
from ..backends import backend_for
from ..backends.interface import Experts
from ..numerics.gates import Gate
from ..ops.codec import decode, prepare
from ..ops.experts import run_experts
from ..ops.matmul import linear
from ..tensor import QuantizedTensor, format_of, storage, unprepared
from .peft_support import refuse_adapter_keys, watch_for_peft
from .tensor_reads import TensorReads

watch_for_peft()


class PackedWeight(TensorReads):
    """A prepared QuantizedTensor as part of a model. Tied layers share one.

    Moving the model moves the weight. Casting the model changes only `dtype`, the compute type.
    """

    def __init__(self, tensor: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._hold(tensor)

    def _hold(self, tensor: QuantizedTensor) -> None:
        self.tensor = prepare(tensor)
        # These are registered as buffers so that tools which count a model's memory see them.
        self.register_buffer("stored_codes", storage(self.tensor).codes, persistent=False)
        self.register_buffer("stored_scales", storage(self.tensor).scales, persistent=False)

    def overwrite(self, tensor: QuantizedTensor) -> None:
        """Writes new values of the same format and shape into the existing memory."""
        self._hold(backend_for(self.device, tensor).prepare(tensor.to(self.device), self.tensor))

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
    """Packed experts in `moe`'s layout: gate_up [E, 2F, H] with gate first, and down [E, H, F]."""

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
        self.gate_up_proj, self.down_proj = gate_up, down
        self.gate_up_proj_bias, self.down_proj_bias = gate_up_bias, down_bias
        self.gate, self.activation_format = gate, activation_format

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.run(hidden_states, top_k_index, top_k_weights)

    def run(
        self, x: Any, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        gate_up, down = self.gate_up_proj.tensor, self.down_proj.tensor
        experts = Experts(gate_up, down, self.gate_up_proj_bias, self.down_proj_bias, self.gate)
        return run_experts(x, experts, ids, weights, self.activation_format, out_dtype=out_dtype)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **more: Any
    ) -> None:
        # peft loads with strict=False, which would silently drop adapter tensors for the experts.
        refuse_adapter_keys(key for key in state_dict if key.startswith(prefix))
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)
