"""A Checkpoint as a GGUF file."""

import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ...display import dtype_name, size_text
from ...models.special_tokens import configured_ids
from ...tensor import QuantizedTensor
from ..checkpoint import AnyTensor, Checkpoint
from ..engines import llama_cpp
from ..exact import exact_floats, survives_as_floats
from ..finite import check_values
from ..output import flushing_early, new_file, reporting_write_errors
from ..progress import Progress
from ..raw_files import check_one_version
from ..skeleton import parameters_of
from ..target import Target
from . import arrangement, blocks, rope_factors, settings, tokenizer
from .architectures import Architecture, for_model
from .stream import Stream

RECORD_KEY, RECIPE_KEY = "microscale.record", "microscale.recipe"
# In the header, one of the model's tensors takes up to four entries, and four in the record.
_ROOM_EACH = 512
_FILE_TYPES = {
    kind.name.split("_", 1)[1].removesuffix("_MOE"): kind
    for kind in gguf.LlamaFileType
    if "_" in kind.name
}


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
        flushing_early() as flush,
    ):
        stream = Stream(writer, file, room)
        encoder = _Encoder(stream, architecture, source, target.packed)
        if (factors := rope_factors.to_tensor(source.skeleton)) is not None:
            encoder.add_floats(rope_factors.KEY, factors)

        def write_tensor(name: str, values: AnyTensor) -> None:
            encoder.add(name, values.to("cpu"))
            flush(draft)

        source.each(progress, write_tensor)
        if encoder.has_widened:  # or loading would round those values again
            extras["config"]["dtype"] = "float32"
        record = source.record.to_json(encoder.formats) | extras | {"types": encoder.types}
        writer.add_string(RECORD_KEY, json.dumps(record))
        writer.add_string(RECIPE_KEY, _recipe_name(source))
        if not any(kind in blocks.FORK_TYPES for kind in encoder.counts):
            writer.add_file_type(_FILE_TYPES[encoder.counts.most_common(1)[0][0].name])
        stream.finish(draft.parent.with_name("header"))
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
    """Returns the settings that only our record keeps."""
    config, generation = source.skeleton.config, source.skeleton.generation_config
    extras = {
        "config": settings.unexpressed(architecture, source.skeleton, source.name),
        "generation_config": generation.to_diff_dict(),
    }
    if source.vocabulary is None:
        raise ValueError(f"{source.name} has no tokenizer, and a GGUF file needs one")
    stops = np.ravel([] if generation.eos_token_id is None else generation.eos_token_id).tolist()
    stops = stops or sorted(configured_ids(source.skeleton, "eos_token_id"))
    stops = [index for index in stops if 0 <= index < config.vocab_size]
    words, template = tokenizer.to_metadata(
        source.vocabulary, config.vocab_size, stops, source.name
    )

    metadata = {"general.quantization_version": 2, "general.name": Path(source.name).name}
    for prefix, values in (
        (architecture.name, settings.to_metadata(architecture, config)),
        ("tokenizer.ggml", words),
    ):
        metadata |= {f"{prefix}.{key}": value for key, value in values.items()}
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
    """Such as MXFP6_E2M3_MOE."""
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
    """Gives each tensor the smallest type that holds its very values."""

    def __init__(
        self, stream: Stream, architecture: Architecture, source: Checkpoint, packed: bool
    ) -> None:
        self._stream, self._architecture, self._source = stream, architecture, source
        self._packed, self._slots = packed, parameters_of(source.skeleton)
        self.formats: dict[str, str] = {}  # of the tensors that another type stands in for
        self.types: dict[str, str] = {}  # those types
        self.counts: Counter[blocks.TensorType] = Counter()  # of weights
        self._growth: Counter[tuple[str, str]] = Counter()  # bytes, by format and type

    def add(self, name: str, values: AnyTensor) -> None:
        check_values(name, values)
        pieces = arrangement.to_file(self._architecture, self._source.skeleton, name, values)
        aliases = self._slots[name][1] if self._architecture.needs_output else [name]
        for alias in aliases:
            keys = arrangement.pieces_of(self._architecture.tensor_name(alias))
            if isinstance(values, QuantizedTensor):
                self._add_packed(name, dict(zip(keys, pieces, strict=True)))  # type: ignore[arg-type]
                continue
            for key, piece in zip(keys, pieces, strict=True):
                assert isinstance(piece, Tensor)
                # llama.cpp takes only float32 for norms, biases and routers.
                is_matrix = name in self._source.packable and piece.dtype != torch.float64
                self.add_floats(key, piece if is_matrix else piece.float())

    def _add_packed(self, name: str, pieces: dict[str, QuantizedTensor]) -> None:
        """A gate and its up get one type, so that they can be joined again."""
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
        self._stream.add(key, shape, kind, data)
        self.counts[kind] += torch.Size(shape).numel()
        return kind

    @property
    def has_widened(self) -> bool:
        return any(kind == "F32" for _, kind in self._growth)

    def costs(self) -> list[str]:
        """What it took to keep every value in the types that llama.cpp has."""
        costs = [
            f"{format} as {kind} costs {size_text(growth)} more"
            for (format, kind), growth in self._growth.items()
            if growth > 0
        ]
        could_pack = any(blocks.BY_FORMAT.get(f) in blocks.FORK_TYPES for f, _ in self._growth)
        if could_pack and not self._packed:
            costs.append("--packed avoids that for MXFP6 and MXFP8, but not in stock llama.cpp")
        return costs
