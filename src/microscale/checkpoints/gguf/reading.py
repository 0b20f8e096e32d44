"""Reads a GGUF file into a Checkpoint."""

import dataclasses
import functools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ...display import listed
from ...formats import FORMATS
from ...models.layers import packed_shape
from ...models.special_tokens import end_of_generation
from ...models.token_tables import from_gguf
from ...tensor import QuantizedTensor
from ..checkpoint import ALL, AnyTensor, Checkpoint, LazyTensor, Record
from ..skeleton import build_skeleton, check_layer_count, match_state_dict, parameters_of
from ..values import are_powers_of_two, as_mxint8, repack
from . import architectures, blocks, rope_factors, settings
from .architectures import Architecture, for_file
from .header import Header, TensorInfo, read_header
from .tokenizer import STOP_KEYS, GgufVocabulary, with_special_ids
from .writing import RECORD_KEY

_FLOATS = ("float32", "float16", "bfloat16")
_TABLE, _HEAD = "token_embd.weight", "output.weight"
_COMPARED_BYTES = 1 << 24


def open_gguf(path: Path, dtype: torch.dtype | None, mxfp6_proposal: bool) -> Checkpoint:
    header, source = read_header(path, mxfp6_proposal), str(path)
    architecture = for_file(header.metadata, source)
    if unread := {info.kind.name for info in header.tensors.values() if not info.kind.format}:
        raise ValueError(
            f"{source} has tensors in {listed(unread)}; microscale reads MXFP4, NVFP4, Q8_0 and "
            "floats, so start from the original model"
        )
    if rotated := [key for key in header.metadata if key.startswith("prism.hadamard.")]:
        raise ValueError(f"{source} sets {rotated[0]}, which microscale cannot map")
    record, extras = read_record(header, source)
    # llama.cpp uses a stored LM head even if our metadata says tied, so tie only an exact copy.
    is_copy = bool(extras["config"].get("tie_word_embeddings")) and _head_is_a_copy(header)
    if extras["config"].get("tie_word_embeddings") and not is_copy:
        extras["types"].pop(_HEAD, None)  # A changed head may no longer fit the recorded format.
    left = settings.without_unused(stored_tensors(header, record, extras, source))
    if is_copy:
        del left[_HEAD]
    skeleton = _build(architecture, header, left, extras, dtype, source)
    for key in [key for key in left if ".attn_qkv." in key]:
        parts = architectures.split_qkv(key, left[key], skeleton.config)
        if parts and left.keys().isdisjoint(parts):
            del left[key]
            left |= parts

    tensors, missing = {}, []
    for first, (param, names) in parameters_of(skeleton).items():
        for name in names:
            joined = architecture.tensor_name(name)
            keys = [joined] if joined in left else architectures.pieces_of(joined)
            if all(key in left for key in keys):
                pieces = {key: left.pop(key) for key in keys}
                tensors[name] = _joined(architecture, skeleton, name, pieces, source)
            elif architecture.may_lack(joined):
                zeros = functools.partial(torch.zeros, param.shape, dtype=torch.float32)
                tensors[name] = LazyTensor(tuple(param.shape), "float32", 0, zeros)
            elif name == first:
                missing += [key for key in keys if key not in left]
    if missing:
        raise ValueError(f"{source} lacks {listed(missing)}; download the model again")
    if extra := [key for key, stored in left.items() if not settings.is_identity(key, stored)]:
        raise ValueError(f"{source} holds {listed(extra)}, which its metadata has no place for")
    tensors = match_state_dict(skeleton, tensors, source)
    files = tuple({info.file for info in header.tensors.values()})
    left_out = None if RECORD_KEY in header.metadata else "its publisher's metadata would be lost"
    vocabulary = _vocabulary(header, source)
    return Checkpoint(source, skeleton, tensors, record, vocabulary, files=files, left_out=left_out)


def _head_is_a_copy(header: Header) -> bool:
    head, table = header.tensors.get(_HEAD), header.tensors.get(_TABLE)
    if head is None or table is None or "output.scale" in header.tensors:
        return False
    if (head.kind, head.shape) != (table.kind, table.shape):
        return False
    starts = range(0, head.nbytes, _COMPARED_BYTES)
    runs = [(start, min(_COMPARED_BYTES, head.nbytes - start)) for start in starts]
    return all(torch.equal(head.read(*run), table.read(*run)) for run in runs)


def vocabulary_of_gguf(path: Path) -> GgufVocabulary | None:
    try:
        return _vocabulary(read_header(path), str(path))
    except ValueError:
        return _vocabulary(read_header(path, mxfp6_proposal=True), str(path))


def _under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def _vocabulary(header: Header, source: str) -> GgufVocabulary | None:
    words = with_special_ids(_under("tokenizer.ggml.", header.metadata))
    template = header.metadata.get("tokenizer.chat_template")
    if named := _under("tokenizer.chat_template.", header.metadata):
        template = named | ({"default": template} if template else {})
    return GgufVocabulary(words, template, source) if "tokens" in words else None


def read_record(header: Header, source: str) -> tuple[Record, dict[str, dict[str, Any]]]:
    """Parses microscale's JSON metadata into a Record, and the extra fields only GGUF needs."""
    try:
        value = json.loads(header.metadata.get(RECORD_KEY, "null"))
    except (ValueError, TypeError, RecursionError):
        value = {}  # Record.from_json rejects this as damaged.
    record = Record.from_json(value, source)
    extras = {key: (value or {}).get(key, {}) for key in ("config", "generation_config", "types")}
    if not all(isinstance(part, dict) for part in extras.values()):
        raise ValueError(f"{source} has a damaged microscale record; save the model again")
    return record, extras


def stored_tensors(
    header: Header, record: Record, extras: dict[str, dict[str, Any]], source: str
) -> dict[str, LazyTensor]:
    """Returns the tensors by GGUF name, with each NVFP4 global scale folded into its weight."""
    left = dict(header.tensors)
    tensors: dict[str, LazyTensor] = {}
    for key, info in header.tensors.items():
        if key not in left:
            continue
        stored = _plain(info)
        # llama-quantize keeps our metadata but changes types, so check the type is as we saved it.
        recorded = record.formats.get(key) if extras["types"].get(key) == info.kind.name else None
        if info.kind is blocks.Q8_0 and recorded in (None, "mxint8") and _is_mxint8(info):
            stored = stored.mapped(as_mxint8, "mxint8")
        elif recorded:
            pack = functools.partial(repack, f"{key} in {source}", format=FORMATS[recorded])
            stored = stored.mapped(pack, recorded)
        scale_key = key.removesuffix("weight") + "scale"
        if stored.format == "nvfp4" and scale_key in header.tensors:
            del left[scale_key]
            tensors.pop(scale_key, None)
            stored = _with_global_scale(stored, header.tensors[scale_key], scale_key, source)
        tensors[key] = stored
    return tensors


def _plain(info: TensorInfo) -> LazyTensor:
    def read(part: slice = ALL) -> AnyTensor:
        data, shape = info.file.read_part(info.offset, info.nbytes, info.shape, part)
        return blocks.decode(data, info.kind, shape)

    return LazyTensor(info.shape, info.kind.format or info.kind.name, info.nbytes, read)


def _is_mxint8(info: TensorInfo) -> bool:
    """Whether all Q8_0 scales are powers of two. A small first read rules most tensors out."""
    start, size = 0, 64 * info.kind.block_bytes
    while start < info.nbytes:
        data = info.read(start, min(size, info.nbytes - start)).view(-1, info.kind.block_bytes)
        if not are_powers_of_two(data[:, :2].clone().view(torch.float16).float()):
            return False
        start, size = start + size, (1 << 18) * info.kind.block_bytes
    return True


def _with_global_scale(stored: LazyTensor, scale: TensorInfo, key: str, source: str) -> LazyTensor:
    matrices = stored.shape[:-2]
    if scale.kind.format != "float32" or scale.shape not in (matrices, (1,)):
        raise ValueError(f"{key} is {scale.kind.name} {list(scale.shape)} in {source}")

    def read(part: slice = ALL) -> QuantizedTensor:
        q, factors = stored.read(part), scale.read().view(torch.float32)
        global_scale = factors.expand(matrices or 1)[part].reshape(-1, *[1] * (len(q.shape) - 1))
        return QuantizedTensor(q.format, q.codes, q.scales, q.shape, global_scale)

    return dataclasses.replace(stored, read=read, nbytes=stored.nbytes + scale.nbytes)


def _build(
    architecture: Architecture,
    header: Header,
    left: dict[str, LazyTensor],
    extras: dict[str, dict[str, Any]],
    dtype: torch.dtype | None,
    source: str,
) -> Any:
    """Builds the meta-device model. Moves RoPE's frequency factors from `left` to its config."""
    from transformers import GenerationConfig

    metadata = _under(f"{architecture.name}.", header.metadata)
    check_layer_count(metadata.get("block_count"), len(left), source)
    if _TABLE not in left:
        raise ValueError(f"{source} lacks {_TABLE}; download the model again")
    metadata["vocab_size"] = left[_TABLE].shape[0]  # As in llama.cpp, the embeddings decide.
    words = with_special_ids(_under("tokenizer.ggml.", header.metadata))
    stops = [words[key] for key in STOP_KEYS if key in words]
    if "tokens" in words:  # gpt-oss may declare <|end|> as a stop token, but it ends no reply.
        stops = [index for index in stops if index in end_of_generation(from_gguf(words))]
    more = {
        "dtype": _usual_dtype(left),
        "bos_token_id": words.get("bos_token_id"),
        "eos_token_id": stops[0] if len(set(stops)) == 1 else stops or None,
        "pad_token_id": words.get("padding_token_id"),
    }
    more |= extras["config"] | {"tie_word_embeddings": _HEAD not in left}
    names = [key.replace("attn_qkv", "attn_q") for key in left]
    config = settings.to_config(architecture, metadata, names, more, source)
    factors = left.get(rope_factors.KEY)
    if (
        factors
        and factors.format in _FLOATS
        and not settings.is_identity(rope_factors.KEY, factors)
    ):
        values = left.pop(rope_factors.KEY).read()
        config.rope_parameters = rope_factors.to_parameters(architecture, config, values, source)
    try:
        generation = GenerationConfig.from_dict(extras["generation_config"])
    except Exception as error:  # transformers' validation raises many types.
        raise ValueError(f"{source} has a damaged microscale record: {error}") from error
    return build_skeleton(config, generation if extras["config"] else None, source, dtype)


def _usual_dtype(tensors: dict[str, LazyTensor]) -> str:
    """Returns the float dtype with the most weights, to use as the model's dtype."""
    counts: Counter[str] = Counter({"float32": 0})
    for stored in tensors.values():
        counts[stored.format] += stored.count * (stored.format in _FLOATS)
    return counts.most_common(1)[0][0]


def _joined(
    architecture: Architecture, skeleton: Any, name: str, pieces: dict[str, LazyTensor], source: str
) -> LazyTensor:
    """Joins the GGUF tensors that make up one of the model's tensors."""
    expected, first = list(packed_shape(skeleton, name)), next(iter(pieces.values()))
    shape = tuple(expected if first.is_packed else skeleton.get_parameter(name).shape)
    if len(pieces) > 1:
        expected[1] //= len(pieces)
    for key, piece in pieces.items():
        if list(piece.shape) != expected:
            raise ValueError(
                f"{key} has shape {list(piece.shape)} in {source}, but its metadata implies "
                f"{expected}"
            )
        if piece.format != first.format:
            raise ValueError(f"{listed(pieces)} differ in type in {source}; microscale needs one")

    def read(*part: slice) -> AnyTensor:
        values = [piece.read(*part) for piece in pieces.values()]
        return architectures.to_model(architecture, skeleton, name, values)

    return LazyTensor(shape, first.format, sum(piece.nbytes for piece in pieces.values()), read)
