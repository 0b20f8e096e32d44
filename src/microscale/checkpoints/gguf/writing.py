"""Writes a Checkpoint as a GGUF file."""

import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from ...display import dtype_name, size_text
from ...models.special_tokens import configured_ids
from ...tensor import QuantizedTensor
from ..checkpoint import AnyTensor, Checkpoint, Progress
from ..engines import llama_cpp
from ..output import background_fsync, new_file, reporting_write_errors
from ..raw_files import check_one_version
from ..skeleton import parameters_of
from ..target import Target
from ..values import check_values, exact_floats, survives_as_floats
from . import architectures, blocks, rope_factors, settings, tokenizer
from .architectures import Architecture, for_model
from .blocks import TensorType

RECORD_KEY, RECIPE_KEY = "microscale.record", "microscale.recipe"
# An upper bound on header bytes per model tensor: four tensor entries, plus four in our metadata.
_ROOM_EACH = 512
_FILE_TYPES = {
    kind.name.split("_", 1)[1].removesuffix("_MOE"): kind
    for kind in gguf.LlamaFileType
    if "_" in kind.name
}
_PADDING_KEY = "microscale.padding"
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


def write_gguf(source: Checkpoint, target: Target, progress: Progress) -> str:
    path = target.path
    architecture = for_model(source.skeleton.config.model_type, source.name)
    writer = gguf.GGUFWriter(None, architecture.name)
    extras = _add_settings(writer, architecture, source)
    room = len(json.dumps(source.record.to_json({}) | extras)) + _ROOM_EACH * len(source.tensors)
    with (
        new_file(path, target.force) as draft,
        reporting_write_errors(path),
        draft.open("wb") as file,
        background_fsync() as flush,
    ):
        tensors = TensorWriter(writer, file, room)
        encoder = _Encoder(tensors, architecture, source, target.packed)
        if (factors := rope_factors.to_tensor(source.skeleton)) is not None:
            encoder.add_floats(rope_factors.KEY, factors)

        def write_tensor(name: str, values: AnyTensor) -> None:
            encoder.add(name, values.to("cpu"))
            flush(draft)

        source.each(progress, write_tensor)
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

    verdict = llama_cpp(architecture.name, writer.tensors[0], encoder.counts)
    if verdict.is_risky:
        warnings.warn(f"llama.cpp {verdict.note}", stacklevel=5)
    return "; ".join([size_text(path.stat().st_size), *encoder.costs()])


def _add_settings(
    writer: gguf.GGUFWriter, architecture: Architecture, source: Checkpoint
) -> dict[str, Any]:
    """Adds the model and tokenizer metadata. Returns the settings that GGUF has no keys for."""
    config, generation = source.skeleton.config, source.skeleton.generation_config
    extras = {
        "config": settings.extra_settings(architecture, source.skeleton, source.name),
        "generation_config": generation.to_diff_dict(),
    }
    if source.vocabulary is None:
        raise ValueError(f"{source.name} has no tokenizer, and a GGUF file needs one")
    stops = np.ravel([] if generation.eos_token_id is None else generation.eos_token_id).tolist()
    stops = stops or sorted(configured_ids(source.skeleton, "eos_token_id"))
    size = config.vocab_size
    stops = [index for index in stops if 0 <= index < size]
    words, template = tokenizer.to_metadata(source.vocabulary, size, stops, source.name)

    metadata = {"general.quantization_version": 2, "general.name": Path(source.name).name}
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

    def add(self, name: str, values: AnyTensor) -> None:
        check_values(name, values)
        pieces = architectures.to_file(self._architecture, self._source.skeleton, name, values)
        aliases = self._params[name][1] if self._architecture.needs_output else [name]
        for alias in aliases:
            keys = architectures.pieces_of(self._architecture.tensor_name(alias))
            if isinstance(values, QuantizedTensor):
                self._add_packed(name, dict(zip(keys, pieces, strict=True)))  # type: ignore[arg-type]
                continue
            for key, piece in zip(keys, pieces, strict=True):
                assert isinstance(piece, Tensor)
                # llama.cpp takes only float32 for norms, biases and routers.
                is_matrix = name in self._source.packable and piece.dtype != torch.float64
                self.add_floats(key, piece if is_matrix else piece.float())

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
                    self.add_floats(key.replace(".weight", ".scale"), q.global_scale.flatten())
            if kind.format != q.format:
                self._growth[q.format, kind.name] += kind.nbytes(q.shape) - q.nbytes
                if all(map(survives_as_floats, pieces.values())):
                    self.formats[key], self.types[key] = q.format, kind.name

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
