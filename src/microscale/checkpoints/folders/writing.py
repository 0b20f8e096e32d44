"""A Checkpoint as a folder: plain, in the compressed-tensors layout, or else in our own."""

import copy
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from ...display import size_text
from ...formats import FORMATS
from ..checkpoint import Checkpoint, Values
from ..engines import serving_engines, stock_transformers
from ..exact import exact_floats, is_exact_in, survives_as_floats
from ..finite import check_values
from ..output import flushing_early, new_folder, reporting_write_errors
from ..progress import Progress
from ..skeleton import wide_dtype
from .files import CONFIG_FILES, TOKENIZER_FILES
from .layouts import compressed_tensors, native
from .naming import Naming
from .shards import SHARD_FILES, ShardWriter


def write_folder(source: Checkpoint, path: Path, force: bool, progress: Progress) -> str:
    replaced = [*CONFIG_FILES, *SHARD_FILES, *(TOKENIZER_FILES if source.vocabulary else ())]
    encoder = _Encoder(source)
    with new_folder(path, force, replaced) as draft, flushing_early() as flush:
        shards = ShardWriter(draft, flush)

        def write_tensor(name: str, values: Values) -> None:
            tensors, notes = encoder.encode(name, values.to("cpu"))
            with reporting_write_errors(path, SafetensorError):
                shards.add(tensors, notes)

        if source.vocabulary is not None:
            with reporting_write_errors(path):
                source.vocabulary.save(draft)
        source.each(progress, write_tensor)
        with reporting_write_errors(path, SafetensorError):
            shards.finish()
            _write_configs(source.skeleton, encoder.settings(), draft)

    verdict = stock_transformers(encoder.method, source)
    if not verdict.reads:
        warnings.warn(
            f"stock transformers {verdict.note}; load {path} with microscale.load, or after "
            "`import microscale.hf`",
            stacklevel=4,
        )
    if (served := serving_engines(encoder.method, source)["vLLM"]).is_risky:
        warnings.warn(f"vLLM {served.note}", stacklevel=4)
    return f"{size_text(shards.nbytes)}, layout: {encoder.method or 'unquantized'}"


def _write_configs(skeleton: Any, quantization: dict[str, Any] | None, folder: Path) -> None:
    config = copy.deepcopy(skeleton.config)
    config.architectures = [type(skeleton).__name__]
    vars(config).pop("auto_map", None)  # it names the model's own code, which is not copied
    if quantization is not None:
        config.quantization_config = quantization
    config.to_json_file(folder / "config.json")
    # Not by save_pretrained, which refuses settings that many published models have.
    skeleton.generation_config.to_json_file(folder / "generation_config.json")


class _Encoder:
    """Turns each of a model's tensors into those that the folder stores."""

    def __init__(self, source: Checkpoint) -> None:
        self._source, self._naming = source, Naming(source.skeleton)
        self._slots = source.skeleton.state_dict()
        self._recorded: dict[str, str] = {}
        packed = [name for name, stored in source.tensors.items() if stored.is_packed]
        kinds = {source.packable[name].kind for name in packed if name in source.packable}
        if not packed:
            self.method = None
        elif all(map(self._suits_compressed_tensors, packed)) and kinds != {"embeddings"}:
            self.method = "compressed-tensors"
        else:
            self.method = "microscale"

    def _suits_compressed_tensors(self, name: str) -> bool:
        stored, weight = self._source.tensors[name], self._source.packable.get(name)
        if weight is None or (weight.kind == "experts" and not self._naming.can_split(name)):
            return False
        if weight.kind == "embeddings":  # the package cannot load these packed
            return FORMATS[stored.format].scale == "e8m0"
        return compressed_tensors.can_hold(stored.format, stored.shape[-1])

    def encode(self, name: str, values: Values) -> tuple[dict[str, Tensor], dict[str, str]]:
        check_values(name, values)
        key = self._naming.key(name)
        if isinstance(values, Tensor):
            dtype = wide_dtype(self._source.skeleton, name, self._slots[name])
            if dtype.itemsize < values.itemsize and is_exact_in(values, dtype):
                values = values.to(dtype)  # GGUF keeps norms in float32, whatever they were
            return dict(self._naming.matrices(name, values)), {}
        if self.method == "microscale":
            self._recorded[key] = values.format
            return native.encode(key, values), {}
        if self._source.packable[name].kind == "embeddings":
            self._recorded |= {key: values.format} if survives_as_floats(values) else {}
            return {key: exact_floats(values)}, {}
        tensors: dict[str, Tensor] = {}
        notes: dict[str, str] = {}
        for key, matrix in self._naming.matrices(name, values):
            own_tensors, own_notes = compressed_tensors.encode(key, matrix)
            tensors |= own_tensors
            notes |= own_notes
        return tensors, notes

    def settings(self) -> dict[str, Any] | None:
        if self.method is None:
            return None
        record = {"microscale": self._source.record.to_json(self._recorded)}
        if self.method == "microscale":
            return {"quant_method": "microscale", **record}
        linear: dict[str, str] = {}
        experts: dict[str, str] = {}
        ignore: list[str] = []
        for name, slot in self._slots.items():
            stored, weight = self._source.tensors.get(name), self._source.packable.get(name)
            modules = self._modules(name) if slot.ndim >= 2 else []
            if stored and stored.is_packed and weight and weight.kind != "embeddings":
                group = experts if weight.kind == "experts" else linear
                group |= dict.fromkeys(modules, stored.format)
            else:
                ignore += modules
        return compressed_tensors.settings(linear, experts, ignore) | record

    def _modules(self, name: str) -> list[str]:
        """What engines may call the modules that hold this tensor."""
        if keys := self._naming.expert_keys(name, always=True):
            return [".*.".join(key.removesuffix(".weight").rsplit(".0.", 1)) for key in keys[0]]
        return list(dict.fromkeys(n.rpartition(".")[0] for n in (self._naming.key(name), name)))
