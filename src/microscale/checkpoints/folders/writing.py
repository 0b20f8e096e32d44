"""Writes a Checkpoint as a folder, in the layout that the most engines can read."""

import copy
import json
import re
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from ...display import size_text
from ...formats import FORMATS
from ...models.towers import whole_config, whole_skeleton
from ...tensor import QuantizedTensor
from ..checkpoint import ALL, AnyTensor, Checkpoint, LazyTensor, Progress
from ..engines import Verdict, add_guards, folder_verdicts, sglang_needs_plain_keys, unshared_scale
from ..output import background_fsync, matching, new_folder, reporting_write_errors
from ..provenance import CARD_FILE
from ..raw_files import check_one_version
from ..skeleton import parameter_dtype
from ..target import Target
from ..values import can_repack, check_values, exact_floats, is_exact_in, survives_as_floats
from . import compressed_tensors, fp8, layouts
from .conversions import Reverter
from .model_card import unedited_files, write_card
from .naming import KeyMap
from .shards import ShardWriter
from .stacks import StackWriter, runs_to_write
from .texts import ADAPTER_FILE, PROCESSOR_FILES, TOKENIZER_FILES

Encoded = tuple[dict[str, Tensor], dict[str, str]]  # (tensors by key, shard metadata)


def _choose_layout(source: Checkpoint) -> str | None:
    """Returns a quant_method that other engines know if one can hold the model, or else ours."""
    naming = KeyMap(source.skeleton)
    packed = {name: stored for name, stored in source.tensors.items() if stored.is_packed}
    carried = [stored for stored in source.carried.tensors.values() if stored.is_packed]
    if not packed and not carried:
        return None
    if fp8.can_hold(source):
        return "fp8"

    # Engines keep int4's scales in 16 bits, which would round those that a recipe computes.
    rules = source.record.origin.get("scale_rules")
    if isinstance(rules, dict) and rules.get("int4_g32") == "amax":
        return "microscale"

    def can_hold(stored: LazyTensor) -> bool:
        return compressed_tensors.can_hold(stored.format, stored.shape[-1])

    def suits_compressed_tensors(name: str) -> bool:
        weight = source.packable.get(name)
        if weight is None or (weight.kind == "experts" and not naming.can_split(name)):
            return False
        if weight.kind == "embeddings":  # compressed-tensors cannot load packed embeddings.
            return can_repack(FORMATS[packed[name].format])
        is_named_as_usual = weight.kind == "experts" or naming.key(name).endswith(".weight")
        # Gate and up are stored apart, so no block may hold rows of both.
        rows = packed[name].shape[-2] // 2 if name.endswith("experts.gate_up_proj") else 0
        splits_a_block = rows % FORMATS[packed[name].format].block_rows
        return is_named_as_usual and can_hold(packed[name]) and not splits_a_block

    experts = {name for name, weight in source.packable.items() if weight.kind == "experts"}
    is_gpt_oss = source.skeleton.config.model_type == "gpt_oss" and not carried
    if is_gpt_oss and packed.keys() == experts:
        is_published = all(s.format == "mxfp4" and can_hold(s) for s in packed.values())
        return "mxfp4" if is_published else "microscale"
    kinds = {source.packable[name].kind for name in packed if name in source.packable}
    suits = all(map(suits_compressed_tensors, packed)) and bool(kinds - {"embeddings"})
    suits = suits and all(can_hold(stored) and len(stored.shape) == 2 for stored in carried)
    return "compressed-tensors" if suits else "microscale"


class _Encoder:
    """Turns each of the model's tensors into the tensors that the folder's layout stores."""

    def __init__(self, source: Checkpoint, method: str | None, engine: str) -> None:
        self._source, self._method = source, method
        self._naming = Reverter(source.skeleton, source.tensors)
        self._params = source.skeleton.state_dict()
        self._recorded: dict[str, str] = {}
        self._fp8 = fp8.Encoder(source)
        self.global_scales: dict[str, float] = {}  # Each NVFP4 matrix's global scale, by key.
        self.has_plain_keys = engine == "sglang" and sglang_needs_plain_keys(source)

    def runs(self, name: str) -> list[slice]:
        if self._naming.reverts(name):  # transformers' converters take whole tensors.
            return []
        dtype = parameter_dtype(self._source.skeleton, name, self._params[name])
        return runs_to_write(self._source.tensors[name], dtype)

    def splits(self, name: str) -> bool:
        """Whether this stack is stored as a matrix for each expert."""
        if self._source.tensors[name].is_packed:
            return self._method not in ("microscale", "mxfp4")
        return self._naming.expert_keys(name, always=False) is not None

    def encode(self, name: str, values: AnyTensor, run: slice = ALL) -> Encoded:
        """Encodes a tensor, or one `run` of a stack's experts."""
        check_values(name, values)
        key = self._naming.key(name)
        if isinstance(values, Tensor):
            dtype = parameter_dtype(self._source.skeleton, name, self._params[name])
            if dtype.itemsize < values.itemsize and is_exact_in(values, dtype):
                values = values.to(dtype)  # GGUF widens norms to float32, so narrow them again.
            if self._naming.reverts(name):
                return self._naming.revert(name, values), {}
            return dict(self._naming.matrices(name, values, run)), {}
        if self._method == "microscale":
            return self._native(key, values)
        if self._method == "mxfp4":
            return layouts.encode_gpt_oss(key, values), {}
        kind = self._source.packable[name].kind
        if kind == "embeddings":
            self._recorded |= {key: values.format} if survives_as_floats(values) else {}
            return {key: exact_floats(values)}, {}
        return self._compressed(self._naming.matrices(name, values, run), kind == "experts")

    def encode_carried(self, key: str, values: AnyTensor) -> Encoded:
        if isinstance(values, Tensor):
            return {key: values}, {}
        if self._method == "microscale":
            return self._native(key, values)
        return self._compressed([(key, values)], ".experts." in key)

    def _native(self, key: str, q: QuantizedTensor) -> Encoded:
        self._recorded[key] = q.format
        return layouts.encode_native(key, q), {}

    def _compressed(
        self, matrices: list[tuple[str, QuantizedTensor]], are_experts: bool
    ) -> Encoded:
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, str] = {}
        for key, q in matrices:
            if q.global_scale is not None and q.global_scale.numel() > 1:
                raise _UnsharedScaleError(key)
            if self._method == "fp8":
                tensors |= self._fp8.encode(key, q)
                continue
            own_tensors, own_metadata = compressed_tensors.encode(
                key, q, self._source.skeleton.dtype
            )
            if are_experts and self.has_plain_keys and q.format == "mxfp4":
                own_tensors[key] = own_tensors.pop(f"{key}_packed")
            if q.global_scale is not None:
                self.global_scales[key] = q.global_scale.item()
            tensors |= own_tensors
            metadata |= own_metadata
        return tensors, metadata

    def settings(self) -> dict[str, Any] | None:
        """Returns the quantization_config. Call it after every tensor is encoded."""
        if self._method is None:
            return None
        record = {"microscale": self._source.record.to_json(self._recorded)}
        if self._method == "microscale":
            return {"quant_method": "microscale", **record}
        if self._method == "mxfp4":
            return layouts.GPT_OSS_SETTINGS | record

        formats: dict[str, str | None] = {}  # Keys are module names, and None means floats.
        for name, param in self._params.items():
            stored, weight = self._source.tensors.get(name), self._source.packable.get(name)
            is_packed = stored and stored.is_packed and weight and weight.kind != "embeddings"
            if param.ndim >= 2:
                format = stored.format if stored and is_packed else None
                formats |= dict.fromkeys(self._modules(name), format)
        for key, stored in self._source.carried.tensors.items():
            if len(stored.shape) >= 2:
                format = stored.format if stored.is_packed else None
                formats |= dict.fromkeys(_carried_modules(key), format)
        for key in self._naming.reverted_matrices:
            formats |= dict.fromkeys(_carried_modules(key))
        packed = {module: format for module, format in formats.items() if format}
        linear = {module: format for module, format in packed.items() if "*" not in module}
        experts = {module: format for module, format in packed.items() if "*" in module}
        ignore = [module for module in formats if module not in packed]
        if self._method == "fp8":
            return self._fp8.settings(ignore) | record
        activations = self._source.record.activation_format
        return compressed_tensors.settings(linear, experts, ignore, activations) | record

    def _modules(self, name: str) -> list[str]:
        """Returns the names that engines may use for the module that holds this tensor."""
        if keys := self._naming.expert_keys(name, always=True):
            return [".*.".join(key.removesuffix(".weight").rsplit(".0.", 1)) for key in keys[0]]
        return list(dict.fromkeys(n.rpartition(".")[0] for n in (self._naming.key(name), name)))


def _carried_modules(key: str) -> list[str]:
    """Returns engines' module names for a stored key that is no state dict name."""
    module, _, attribute = key.rpartition(".")
    stacks = {"gate_up_proj": ["gate_proj", "up_proj"], "up_proj": [], "down_proj": []}
    if attribute in stacks:
        return [f"{module}.*.{matrix}" for matrix in stacks[attribute] or [attribute]]
    return [re.sub(r"(?<=\.experts)\.\d+\.(?=\w+$)", ".*.", module)]


class _UnsharedScaleError(Exception):
    """Two matrices that engines fuse came with different NVFP4 global scales."""


def write_folder(source: Checkpoint, target: Target, progress: Progress) -> str:
    try:
        return _write(source, target, _choose_layout(source), progress)
    except _UnsharedScaleError as found:
        warnings.warn(
            f"{found} has another NVFP4 global scale than a matrix that vLLM and SGLang fuse with "
            "it, so they would misread it, and this folder gets microscale's own layout; quantize "
            "the original again for one that they read",
            stacklevel=5,
        )
        return _write(source, target, "microscale", progress)


def _write(source: Checkpoint, target: Target, method: str | None, progress: Progress) -> str:
    path, replaced = target.path, target.replaced_patterns()
    encoder = _Encoder(source, method, target.engine)
    verdicts = folder_verdicts(method, source, encoder.has_plain_keys)
    if source.vocabulary is not None and not target.keeps_tokenizer:
        replaced += TOKENIZER_FILES  # A leftover file would mix two tokenizers.
    loses_tokenizer = TOKENIZER_FILES[0] in replaced and matching(path, TOKENIZER_FILES)
    had_model, replaced = (path / "config.json").exists(), replaced + unedited_files(path)

    with new_folder(path, target.force, replaced) as draft, background_fsync() as flush:
        shards = ShardWriter(draft, flush)

        def add(encoded: Encoded) -> None:
            new_keys = [key.removesuffix("_global_scale") for key in encoded[0]]
            if key := unshared_scale(new_keys, encoder.global_scales):
                raise _UnsharedScaleError(key)
            with reporting_write_errors(path, SafetensorError):
                shards.add(*encoded)

        with reporting_write_errors(path):
            _write_texts(source, target, draft)
            has_card = write_card(source, verdicts, draft, path)
        for name, stored in source.in_turn(progress):
            runs, stack = encoder.runs(name), StackWriter(shards, stored)
            if not runs:
                add(encoder.encode(name, stored.read().to("cpu")))
            for run in runs:
                if encoder.splits(name):
                    add(encoder.encode(name, stored.read(run).to("cpu"), run))
                else:
                    tensors, _ = encoder.encode(name, stored.read(run).to("cpu"), run)
                    with reporting_write_errors(path, SafetensorError):
                        stack.add(tensors, run)
        for key, stored in source.carried.tensors.items():
            add(encoder.encode_carried(key, stored.read()))
        with reporting_write_errors(path, SafetensorError):
            shards.finish()
            _write_configs(source, encoder.settings(), verdicts, draft)
        check_one_version(source.files)

    has_tokenizer = matching(path, TOKENIZER_FILES)
    if loses_tokenizer and not has_tokenizer:
        warnings.warn(
            f"{source.name} has no tokenizer, and that of the previous model in {path} went with "
            "it; copy the right one in",
            stacklevel=6,
        )
    if had_model and not has_card and not target.keeps_tokenizer:
        warnings.warn(
            f"{path / CARD_FILE} is kept, and may not describe the new model; move it away to get "
            "a model card",
            stacklevel=6,
        )
    if (path / ADAPTER_FILE).is_file():
        warnings.warn(
            f"{path} still holds a peft adapter, which transformers will apply to the new model; "
            "move it away unless it belongs to this one",
            stacklevel=6,
        )
    _warn_of_engines(verdicts, target)
    report = f"{size_text(shards.nbytes)}, layout: {method or 'unquantized'}"
    return report if has_tokenizer else f"{report}; no tokenizer"


def _write_texts(source: Checkpoint, target: Target, draft: Path) -> None:
    def is_kept(patterns: tuple[str, ...]) -> bool:
        return target.keeps_tokenizer and bool(matching(target.path, patterns))

    if source.vocabulary is not None and not is_kept(TOKENIZER_FILES):
        source.vocabulary.save(draft)
    elif source.carried.texts is not None and not is_kept(TOKENIZER_FILES):
        source.carried.texts.save(TOKENIZER_FILES, draft)  # ByT5 has no vocabulary file.
    if source.carried.texts is not None and not is_kept(PROCESSOR_FILES):
        source.carried.texts.save(PROCESSOR_FILES, draft)
    if target.recipe is not None:
        (draft / target.recipe_path.name).write_text(target.recipe, encoding="utf-8")


def _write_configs(
    source: Checkpoint,
    quantization: dict[str, Any] | None,
    verdicts: dict[str, Verdict],
    folder: Path,
) -> None:
    config = copy.deepcopy(whole_config(source.skeleton))
    config.architectures = [type(whole_skeleton(source.skeleton) or source.skeleton).__name__]
    settings = json.loads(config.to_json_string())
    # auto_map names the model's custom code, which is not copied.
    # `quantization` is where MLX keeps its settings.
    for key in ("auto_map", "quantization", "quantization_config", "transformers_weights"):
        settings.pop(key, None)
    if quantization is not None:
        settings["quantization_config"] = quantization
        if "expert_dtype" in quantization:  # vLLM reads DeepSeek-V4's from the top level.
            settings["expert_dtype"] = quantization["expert_dtype"]
        add_guards(settings, verdicts)
    text = json.dumps(settings, indent=2, sort_keys=True)
    (folder / "config.json").write_text(f"{text}\n", encoding="utf-8")
    # save_pretrained would reject settings that many published models have.
    source.skeleton.generation_config.to_json_file(folder / "generation_config.json")


def _warn_of_engines(verdicts: dict[str, Verdict], target: Target) -> None:
    if (stock := verdicts["transformers"]).reads is False:
        warnings.warn(
            f"stock transformers {stock.note}, so {target.path} makes it raise an error; load it "
            "with microscale.load, or after `import microscale.hf`",
            stacklevel=7,
        )
    if target.engine == "sglang" and (sglang := verdicts["SGLang"]).reads is False:
        warnings.warn(f"SGLang {sglang.note}, so {target.path} makes it raise", stacklevel=7)
