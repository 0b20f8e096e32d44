"""Writes a Checkpoint as a GGUF file."""

import copy
import dataclasses
import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from ...display import dtype_name, listed, size_text
from ...formats import FORMATS
from ...models.special_tokens import configured_ids
from ...models.towers import in_tower, tower_names
from ...tensor import QuantizedTensor
from ..checkpoint import AnyTensor, Checkpoint, Progress, Vocabulary
from ..engines import llama_cpp
from ..output import background_fsync, new_file, reporting_write_errors
from ..raw_files import check_one_version
from ..skeleton import build_skeleton, parameters_of
from ..target import Target
from ..values import can_repack, check_values, exact_floats, is_exact_in, survives_as_floats
from . import blocks, originals, provenance, rope_factors, settings, tokenizer
from .architectures import for_model
from .architectures.base import Architecture, kind_of
from .blocks import TensorType
from .layouts import Layout

RECORD_KEY, RECIPE_KEY = "microscale.record", "microscale.recipe"
# An upper bound on header bytes per model tensor: four tensor entries, plus four in our metadata.
_ROOM_EACH = 512
_FILE_TYPES = {
    kind.name.split("_", 1)[1].removesuffix("_MOE"): kind
    for kind in gguf.LlamaFileType
    if "_" in kind.name
}
_MATRICES = ("token_embd.weight", "_exps.weight")
_PADDING_KEY = "microscale.padding"
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


def write_gguf(source: Checkpoint, target: Target, progress: Progress) -> str:
    path, whole, source = target.path, source, text_only(source)
    if left := len(whole.tensors) - len(source.tensors):
        warnings.warn(
            f"GGUF holds only the text model of {source.name}, so its towers are left out: "
            f"{listed(tower_names(whole.skeleton))} ({left:,} tensors); a folder would keep them",
            stacklevel=5,
        )
    architecture = for_model(source.skeleton.config.model_type, source.name)
    writer = gguf.GGUFWriter(None, architecture.name)
    extras = _add_settings(writer, architecture, source)
    room = len(json.dumps(source.record.to_json({}) | extras)) + _ROOM_EACH * len(source.tensors)
    room += _room_for_originals(architecture, source)
    with (
        new_file(path, target.force) as draft,
        reporting_write_errors(path),
        draft.open("wb") as file,
        background_fsync() as flush,
    ):
        tensors = TensorWriter(writer, file, room)
        encoder = _Encoder(tensors, architecture, source, target.packed)
        if (factors := architecture.rope_factors(source.skeleton)) is not None:
            encoder.add_floats(rope_factors.KEY, factors)

        def write_tensor(name: str, values: AnyTensor) -> None:
            encoder.add(name, values.to("cpu"))
            flush(draft)

        source.each(progress, write_tensor)
        encoder.add_shared_scales()
        if encoder.originals:
            extras["originals"] = encoder.originals
        if encoder.has_widened:  # Some weights needed float32; a 16-bit load would round them.
            extras["config"]["dtype"] = "float32"
        record = source.record.to_json(encoder.formats) | extras | {"types": encoder.types}
        writer.add_string(RECORD_KEY, json.dumps(record))
        writer.add_string(RECIPE_KEY, _recipe_name(source))
        if not any(kind in blocks.FORK_TYPES for kind in encoder.counts):
            writer.add_file_type(_FILE_TYPES[encoder.counts.most_common(1)[0][0].name])
        tensors.finish(draft.parent.with_name("header"))
        if target.recipe is not None:
            draft.with_name(target.recipe_path.name).write_text(target.recipe, encoding="utf-8")
        check_one_version(source.files)

    if encoder.unpacked:
        warnings.warn(
            f"{path} holds {encoder.unpacked.total()} tensors of {listed(encoder.unpacked)} as "
            "floats, which load unpacked; a folder would keep them packed",
            stacklevel=5,
        )
    verdict = llama_cpp(architecture.name, writer.tensors[0], encoder.counts)
    if verdict.is_risky:
        warnings.warn(f"llama.cpp {verdict.note}", stacklevel=5)
    return "; ".join([size_text(path.stat().st_size), *encoder.costs()])


def check_writable(skeleton: Any, source: str) -> None:
    """Raises if GGUF cannot express this model. It needs no weights."""
    architecture = for_model(skeleton.config.get_text_config().model_type, source)
    settings.extra_settings(architecture, _text_model(skeleton, source)[0], source)


def check_tokenizer(vocabulary: Vocabulary | None, skeleton: Any, source: str) -> None:
    """Raises if GGUF cannot express this model's tokenizer. It needs no weights."""
    with warnings.catch_warnings(action="ignore"):  # Writing repeats these warnings.
        _tokenizer_metadata(vocabulary, _text_model(skeleton, source)[0], source)


def _text_model(skeleton: Any, source: str) -> tuple[Any, dict[str, str]]:
    """Returns the causal model alone, and its name for each of the skeleton's tensors in it."""
    decoder, head = skeleton.get_decoder(), skeleton.get_output_embeddings()
    roots = {f"{name}.": module for name, module in skeleton.named_modules()}
    prefixes = {root: "model." for root, module in roots.items() if module is decoder}
    prefixes |= {root: "lm_head." for root, module in roots.items() if module is head}
    config, towers = skeleton.config.get_text_config(), tower_names(skeleton)
    if config is skeleton.config and not towers:
        return skeleton, {name: name for name in skeleton.state_dict()}
    config = copy.deepcopy(config)
    config.tie_word_embeddings = head.weight is skeleton.get_input_embeddings().weight
    names = {
        name: own + name.removeprefix(root)
        for name in skeleton.state_dict()
        for root, own in prefixes.items()
        if name.startswith(root) and not in_tower(name, towers)
    }
    return build_skeleton(config, skeleton.generation_config, source, head.weight.dtype), names


def text_only(source: Checkpoint) -> Checkpoint:
    """Returns the checkpoint without any towers, under the causal model's names."""
    for_model(source.skeleton.config.get_text_config().model_type, source.name)
    skeleton, names = _text_model(source.skeleton, source.name)
    tensors = {names[name]: stored for name, stored in source.tensors.items() if name in names}
    return dataclasses.replace(source, skeleton=skeleton, tensors=tensors)


def extra_bytes(source: Checkpoint, packed: bool) -> int:
    """Bounds what a text model's architecture adds to the sizes of its tensors' usual types."""
    architecture = for_model(source.skeleton.config.model_type, source.name)
    total = _room_for_originals(architecture, source)
    for name, stored in source.tensors.items():
        kind = stored.is_packed and blocks.type_for(stored.format, stored.shape[-1], packed)
        if kind and not _stays_in_blocks(architecture, source, name):
            width = 2 if can_repack(FORMATS[stored.format]) else 4
            total += width * stored.count - kind.nbytes(stored.shape)
    return total


def _stays_in_blocks(architecture: Architecture, source: Checkpoint, name: str) -> bool:
    """Whether the architecture lets llama.cpp use this packed tensor's blocks and global scale."""
    format, key = FORMATS[source.tensors[name].format], architecture.tensor_name(name)
    if format.has_global_scale and kind_of(key).removesuffix(".weight") in architecture.unscaled:
        return False
    return architecture.layout(source.skeleton, name).keeps_blocks(format.name)


def _room_for_originals(architecture: Architecture, source: Checkpoint) -> int:
    room = 0
    for name, stored in source.tensors.items():
        if architecture.tensor_name(name).endswith("exps.scale"):
            room += originals.room(2 * stored.count)
        elif not architecture.layout(source.skeleton, name).is_exact:
            room += originals.room(stored.count)
    return room


def _add_settings(
    writer: gguf.GGUFWriter, architecture: Architecture, source: Checkpoint
) -> dict[str, Any]:
    """Adds the model and tokenizer metadata. Returns the settings that GGUF has no keys for."""
    config, generation = source.skeleton.config, source.skeleton.generation_config
    extras = {
        "config": settings.extra_settings(architecture, source.skeleton, source.name),
        "generation_config": generation.to_diff_dict(),
    }
    words, template = _tokenizer_metadata(source.vocabulary, source.skeleton, source.name)

    metadata = {"general.quantization_version": 2, "general.name": Path(source.name).name}
    metadata |= provenance.to_metadata(source.carried.provenance)
    own = settings.to_metadata(architecture, config)
    metadata |= {f"{architecture.name}.{key}": value for key, value in own.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if isinstance(template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)
    return extras


def _tokenizer_metadata(
    vocabulary: Vocabulary | None, skeleton: Any, source: str
) -> tuple[dict[str, Any], Any]:
    if vocabulary is None:
        raise ValueError(f"{source} has no tokenizer, and a GGUF file needs one")
    eos, size = skeleton.generation_config.eos_token_id, skeleton.config.vocab_size
    stops = np.ravel([] if eos is None else eos).tolist()
    stops = stops or sorted(configured_ids(skeleton, "eos_token_id"))
    stops = [index for index in stops if 0 <= index < size]
    return tokenizer.to_metadata(vocabulary, size, stops, source)


def _recipe_name(source: Checkpoint) -> str:
    """Returns a name for the model's mix of formats, in llama.cpp's style: MXFP6_E2M3_MOE, say."""
    formats: dict[str, set[str]] = {"experts": set(), "linear": set(), "embeddings": set()}
    for name, weight in source.packable.items():
        formats[weight.kind].add(source.tensors[name].format)
    main = formats["experts"] or formats["linear"]
    if len(main) == 1 and formats["linear"] == main:
        return min(main).upper()
    if len(main) == 1 and formats["linear"] | formats["embeddings"] <= {"mxint8", "int8_g32"}:
        return f"{min(main).upper()}_MOE"
    return "MIXED"


class _Encoder:
    """Writes each tensor in the smallest GGUF type that holds its values exactly."""

    def __init__(
        self, tensors: "TensorWriter", architecture: Architecture, source: Checkpoint, packed: bool
    ) -> None:
        self._tensors, self._architecture, self._source = tensors, architecture, source
        self._packed, self._params = packed, parameters_of(source.skeleton)
        # For each tensor that had to change format: its original format, and the GGUF type used.
        self.formats: dict[str, str] = {}
        self.types: dict[str, str] = {}
        self.counts: Counter[blocks.TensorType] = Counter()  # The number of weights in each type.
        self._growth: Counter[tuple[str, str]] = Counter()  # Extra bytes, by (format, GGUF type).
        self.unpacked: Counter[str] = Counter()  # The tensors that will load as floats, by format.
        self.originals: dict[str, str] = {}
        # Gemma 4 keeps a weight of its own under the name of its experts' NVFP4 global scale.
        # llama.cpp multiplies by that one tensor, so it waits here to become their product.
        own = [architecture.tensor_name(name) for name in self._params]
        self._shared: dict[str, list[Tensor]] = {k: [] for k in own if k.endswith("exps.scale")}

    def add(self, name: str, values: AnyTensor) -> None:
        check_values(name, values)
        for alias in self._params[name][1] if self._architecture.needs_output else [name]:
            layout = self._architecture.layout(self._source.skeleton, alias)
            if isinstance(values, Tensor):
                self._add_plain(name, layout, values)
            elif _stays_in_blocks(self._architecture, self._source, name):
                self._add_packed(
                    name, dict(zip(layout.shapes, layout.to_file(values), strict=True))
                )
            else:
                self._add_unpacked(name, layout, values)

    def _add_plain(self, name: str, layout: Layout, values: Tensor) -> None:
        if values.dtype == torch.float64 and not is_exact_in(values, torch.float32):
            raise ValueError(f"{name} is float64, which GGUF would round; save a folder instead")
        for key, piece in zip(layout.shapes, layout.to_file(values), strict=True):
            if not layout.is_exact:
                check_values(key, piece)
                if not torch.equal(layout.to_model([piece]), values.float()):
                    self.originals[key] = originals.encode(values)
            # llama.cpp takes only float32 for norms, biases, convolutions and routers.
            is_matrix = name in self._source.packable or key.endswith(_MATRICES)
            is_kept = is_matrix and piece.ndim > 1 and piece.dtype != torch.float64
            if key in self._shared:
                self._shared[key].insert(0, piece.float())
            else:
                self.add_floats(key, piece if is_kept else piece.float())

    def _add_unpacked(self, name: str, layout: Layout, q: QuantizedTensor) -> None:
        """Writes as floats a weight that cannot stay in blocks. Loading packs an MX one again."""
        floats = exact_floats(q)
        for key, piece in zip(layout.shapes, layout.to_file(floats), strict=True):
            kind = self.add_floats(key, piece)
        self._growth[q.format, kind.name] += kind.nbytes(q.shape) - q.nbytes
        if survives_as_floats(q):
            self.formats[name], self.types[name] = q.format, kind.name
        else:
            self.unpacked[q.format] += len(layout.shapes)

    def add_shared_scales(self) -> None:
        for key, factors in self._shared.items():
            self.add_floats(key, torch.stack(factors).prod(0))
            if len(factors) > 1:
                self.originals[key] = originals.encode(torch.stack(factors))

    def _add_packed(self, name: str, pieces: dict[str, QuantizedTensor]) -> None:
        """Writes a weight's GGUF tensors (gate and up, say) in one type, so they can be joined."""
        usable = all(self._scale_is_applied(name, q) for q in pieces.values())
        encoded = [blocks.encode(q, self._packed) if usable else None for q in pieces.values()]
        found = [result for result in encoded if result is not None]
        floats = [] if len(found) == len(pieces) else [exact_floats(q) for q in pieces.values()]
        for index, (key, q) in enumerate(pieces.items()):
            if floats:
                wide = torch.promote_types(floats[0].dtype, floats[-1].dtype)
                kind = self.add_floats(key, floats[index].to(wide))
            else:
                kind = self._add_bytes(key, tuple(q.shape), *found[index])
                if q.global_scale is not None:
                    self._add_scale(key.replace(".weight", ".scale"), q.global_scale.flatten())
            if kind.format != q.format:
                self._growth[q.format, kind.name] += kind.nbytes(q.shape) - q.nbytes
                if kind is blocks.Q4_0 or all(map(survives_as_floats, pieces.values())):
                    self.formats[key], self.types[key] = q.format, kind.name
                elif floats:
                    self.unpacked[q.format] += 1

    def _add_scale(self, key: str, scale: Tensor) -> None:
        if key in self._shared:
            self._shared[key].append(scale)
        else:
            self.add_floats(key, scale)

    def _scale_is_applied(self, name: str, q: QuantizedTensor) -> bool:
        """Whether llama.cpp would multiply by this tensor's global scale, if it has one."""
        if q.global_scale is None:
            return True
        kind = self._source.packable[name].kind if name in self._source.packable else None
        return kind in ("experts", "linear") and q.global_scale.shape[-2] == 1

    def add_floats(self, key: str, values: Tensor) -> blocks.TensorType:
        kind = blocks.BY_FORMAT[dtype_name(values.dtype)]
        return self._add_bytes(key, tuple(values.shape), kind, values)

    def _add_bytes(
        self, key: str, shape: tuple[int, ...], kind: blocks.TensorType, data: Tensor
    ) -> blocks.TensorType:
        self._tensors.add(key, shape, kind, data)
        self.counts[kind] += torch.Size(shape).numel()
        return kind

    @property
    def has_widened(self) -> bool:
        return any(kind == "F32" for _, kind in self._growth)

    def costs(self) -> list[str]:
        """Describes the extra bytes needed to store each format exactly in llama.cpp's types."""
        costs = [
            f"{format} as {kind} costs {size_text(growth)} more"
            for (format, kind), growth in self._growth.items()
            if growth > 0
        ]
        could_pack = any(blocks.BY_FORMAT.get(f) in blocks.FORK_TYPES for f, _ in self._growth)
        if could_pack and not self._packed:
            costs.append("--packed avoids that for MXFP6 and MXFP8, but not in stock llama.cpp")
        return costs


class TensorWriter:
    """Writes a GGUF file's tensors before its header, since their types depend on their values.

    Space is reserved for the header, and a metadata value of spaces pads out the unused part.
    """

    def __init__(self, writer: gguf.GGUFWriter, file: BinaryIO, room: int) -> None:
        """`room` is an upper bound on the bytes that will still be added to the header."""
        self._writer, self._file = writer, file
        writer.add_key_value(_PADDING_KEY, "", gguf.GGUFValueType.STRING)
        self._start = writer.ggml_pad(_header_size(writer) + room, _ALIGNMENT)
        file.seek(self._start)

    def add(self, name: str, shape: tuple[int, ...], kind: TensorType, data: Tensor) -> None:
        # Pass int8, because for uint8 the gguf package looks up a block size by the type id.
        self._writer.add_tensor_info(name, shape, np.dtype(np.int8), data.nbytes, kind.id)  # type: ignore[arg-type]
        # PyTorch calls a one-element tensor contiguous at any stride, but `view` needs stride 1.
        flat = data.contiguous().as_strided((data.numel(),), (1,))
        self._file.write(flat.view(torch.uint8).numpy().data)
        self._writer.write_padding(self._file, data.nbytes)

    def finish(self, scratch: Path) -> None:
        writer = self._writer
        writer.kv_data[0][_PADDING_KEY].value = " " * (self._start - _header_size(writer))
        try:
            writer.write_header_to_file(scratch)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        header = scratch.read_bytes()
        assert len(header) == self._start, "the header would not end where the tensors begin"
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()


def _header_size(writer: gguf.GGUFWriter) -> int:
    keys = sum(_size(key) + 4 + _size(item.value) for key, item in writer.kv_data[0].items())
    tensors = sum(_size(key) + 16 + 8 * len(info.shape) for key, info in writer.tensors[0].items())
    return 24 + keys + tensors


def _size(value: Any) -> int:
    """Returns a metadata value's size in the file. All numbers that we write have 32 bits."""
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, list):
        return 12 + sum(map(_size, value))
    return 1 if isinstance(value, bool) else 4
