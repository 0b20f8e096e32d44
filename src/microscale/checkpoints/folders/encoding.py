"""Chooses a folder's layout, and turns each of a model's tensors into those that it stores."""

import re
from typing import Any

from torch import Tensor

from ...formats import FORMATS
from ...tensor import QuantizedTensor
from ..checkpoint import AnyTensor, Checkpoint, LazyTensor
from ..engines import sglang_needs_plain_keys
from ..exact import exact_floats, is_exact_in, survives_as_floats
from ..finite import check_values
from ..skeleton import wide_dtype
from .layouts import compressed_tensors, native, published
from .naming import KeyMap

Encoded = tuple[dict[str, Tensor], dict[str, str]]  # tensors by key, and notes for their shard


def choose_layout(source: Checkpoint) -> str | None:
    """The quant_method that other engines know, if one can express the model, or else our own."""
    naming = KeyMap(source.skeleton)
    packed = {name: stored for name, stored in source.tensors.items() if stored.is_packed}
    carried = [stored for stored in source.carried.tensors.values() if stored.is_packed]
    if not packed and not carried:
        return None

    def can_hold(stored: LazyTensor) -> bool:
        return compressed_tensors.can_hold(stored.format, stored.shape[-1])

    def suits_compressed_tensors(name: str) -> bool:
        weight = source.packable.get(name)
        if weight is None or (weight.kind == "experts" and not naming.can_split(name)):
            return False
        if weight.kind == "embeddings":  # the package cannot load these packed
            return FORMATS[packed[name].format].scale == "e8m0"
        return can_hold(packed[name])

    experts = {name for name, weight in source.packable.items() if weight.kind == "experts"}
    is_gpt_oss = source.skeleton.config.model_type == "gpt_oss" and not carried
    if is_gpt_oss and packed.keys() == experts:
        is_published = all(s.format == "mxfp4" and can_hold(s) for s in packed.values())
        return "mxfp4" if is_published else "microscale"
    kinds = {source.packable[name].kind for name in packed if name in source.packable}
    suits = all(map(suits_compressed_tensors, packed)) and bool(kinds - {"embeddings"})
    suits = suits and all(can_hold(stored) and len(stored.shape) == 2 for stored in carried)
    return "compressed-tensors" if suits else "microscale"


class Encoder:
    def __init__(self, source: Checkpoint, method: str | None, engine: str) -> None:
        self._source, self._method = source, method
        self._naming = KeyMap(source.skeleton, source.carried.prefixes)
        self._slots = source.skeleton.state_dict()
        self._recorded: dict[str, str] = {}
        self.global_scales: dict[str, float] = {}  # of NVFP4 matrices, by key
        self.has_plain_keys = engine == "sglang" and sglang_needs_plain_keys(source)

    def encode(self, name: str, values: AnyTensor) -> Encoded:
        check_values(name, values)
        key = self._naming.key(name)
        if isinstance(values, Tensor):
            dtype = wide_dtype(self._source.skeleton, name, self._slots[name])
            if dtype.itemsize < values.itemsize and is_exact_in(values, dtype):
                values = values.to(dtype)  # GGUF keeps norms in float32, whatever they were
            return dict(self._naming.matrices(name, values)), {}
        if self._method == "microscale":
            return self._native(key, values)
        if self._method == "mxfp4":
            return published.encode_gpt_oss(key, values), {}
        kind = self._source.packable[name].kind
        if kind == "embeddings":
            self._recorded |= {key: values.format} if survives_as_floats(values) else {}
            return {key: exact_floats(values)}, {}
        return self._compressed(self._naming.matrices(name, values), kind == "experts")

    def encode_carried(self, key: str, values: AnyTensor) -> Encoded:
        if isinstance(values, Tensor):
            return {key: values}, {}
        if self._method == "microscale":
            return self._native(key, values)
        return self._compressed([(key, values)], ".experts." in key)

    def _native(self, key: str, q: QuantizedTensor) -> Encoded:
        self._recorded[key] = q.format
        return native.encode(key, q), {}

    def _compressed(
        self, matrices: list[tuple[str, QuantizedTensor]], are_experts: bool
    ) -> Encoded:
        tensors: dict[str, Tensor] = {}
        notes: dict[str, str] = {}
        for key, q in matrices:
            own_tensors, own_notes = compressed_tensors.encode(key, q)
            if are_experts and self.has_plain_keys and q.format == "mxfp4":
                own_tensors[key] = own_tensors.pop(f"{key}_packed")
            if q.global_scale is not None:
                self.global_scales[key] = q.global_scale.item()
            tensors |= own_tensors
            notes |= own_notes
        return tensors, notes

    def settings(self) -> dict[str, Any] | None:
        """The quantization_config, once every tensor is encoded."""
        if self._method is None:
            return None
        record = {"microscale": self._source.record.to_json(self._recorded)}
        if self._method == "microscale":
            return {"quant_method": "microscale", **record}
        if self._method == "mxfp4":
            return published.GPT_OSS_SETTINGS | record

        formats: dict[str, str | None] = {}  # by module; None stands for floats
        for name, slot in self._slots.items():
            stored, weight = self._source.tensors.get(name), self._source.packable.get(name)
            is_packed = stored and stored.is_packed and weight and weight.kind != "embeddings"
            if slot.ndim >= 2:
                format = stored.format if stored and is_packed else None
                formats |= dict.fromkeys(self._modules(name), format)
        for key, stored in self._source.carried.tensors.items():
            if len(stored.shape) >= 2:
                format = stored.format if stored.is_packed else None
                formats |= dict.fromkeys(_carried_modules(key), format)
        packed = {module: format for module, format in formats.items() if format}
        linear = {module: format for module, format in packed.items() if "*" not in module}
        experts = {module: format for module, format in packed.items() if "*" in module}
        ignore = [module for module in formats if module not in packed]
        activations = self._source.record.activation_format
        return compressed_tensors.settings(linear, experts, ignore, activations) | record

    def _modules(self, name: str) -> list[str]:
        """What engines may call the modules that hold this tensor."""
        if keys := self._naming.expert_keys(name, always=True):
            return [".*.".join(key.removesuffix(".weight").rsplit(".0.", 1)) for key in keys[0]]
        return list(dict.fromkeys(n.rpartition(".")[0] for n in (self._naming.key(name), name)))


def _carried_modules(key: str) -> list[str]:
    """As `Encoder._modules`, from the key alone."""
    module, _, attribute = key.rpartition(".")
    if attribute in ("gate_up_proj", "down_proj"):
        return [f"{module}.*.{matrix}" for matrix in ("gate_proj", "up_proj", "down_proj")]
    return [re.sub(r"(?<=\.experts)\.\d+\.(?=\w+$)", ".*.", module)]
