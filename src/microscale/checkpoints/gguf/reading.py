"""Reads a GGUF file into a Checkpoint."""

import dataclasses
import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from ...display import dtype_name, listed, size_text
from ...formats import FORMATS
from ...models.special_tokens import end_of_generation
from ...models.token_tables import from_gguf
from ...tensor import QuantizedTensor
from ..carried import Carried
from ..checkpoint import ALL, AnyTensor, Checkpoint, LazyTensor, Record
from ..skeleton import build_skeleton, check_layer_count, match_state_dict, parameters_of
from ..values import are_powers_of_two, as_mxint8, repack
from . import blocks, joining, originals, provenance, rope_factors, settings
from .architectures import for_file
from .architectures.base import Architecture
from .blocks import TensorType
from .header import Header, TensorInfo, read_header
from .layouts import Layout
from .metadata import under
from .tokenizer import STOP_KEYS, GgufVocabulary, with_special_ids
from .writing import RECORD_KEY

_FLOATS = ("float32", "float16", "bfloat16")
_TABLE, _HEAD = "token_embd.weight", "output.weight"
_IN_LAYER = re.compile(r"blk\.[0-9]{1,9}\.")
_COMPARED_BYTES = 1 << 24
_Extras = dict[str, dict[str, Any]]


def open_gguf(
    path: Path, dtype: torch.dtype | None, mxfp6_proposal: bool, source: str | None = None
) -> Checkpoint:
    """Opens a local file. `source` is the name that the caller knows it by, if not its path."""
    header, source = read_header(path, mxfp6_proposal), source or str(path)
    record, extras = read_record(header, source)
    kinds = {key: info.kind for key, info in header.tensors.items()}
    architecture = _architecture(header.metadata, kinds.values(), extras, source)
    # llama.cpp uses a stored LM head even if our metadata says tied, so tie only an exact copy.
    is_copy = bool(extras["config"].get("tie_word_embeddings")) and _head_is_a_copy(header)
    if extras["config"].get("tie_word_embeddings") and not is_copy:
        extras["types"].pop(_HEAD, None)  # A changed head may no longer fit the recorded format.
    left = settings.without_unused(stored_tensors(header, record, extras, source))
    if is_copy:
        del left[_HEAD]
    skeleton = _build(architecture, header, left, extras, dtype, source)
    config = skeleton.config
    if unused := [
        key for key in left if _IN_LAYER.match(key) and architecture.is_unused(key, config)
    ]:
        what = "for multi-token prediction" if architecture.has_mtp else "that no layer uses"
        warnings.warn(
            f"{len(unused)} tensors of {source} {what}, such as {unused[0]}, are left out",
            stacklevel=1,
        )
        left = {key: stored for key, stored in left.items() if key not in unused}

    matcher = _Matcher(architecture, skeleton, left, kinds, record, extras, source)
    tensors = matcher.state_dict()
    if matcher.expanded:
        if dtype is None and skeleton.dtype != torch.float32:  # A 16-bit model would round them.
            skeleton = build_skeleton(config, skeleton.generation_config, source, torch.float32)
        _warn_of_expansion(
            [header.tensors[key] for key in matcher.expanded], skeleton.dtype, source
        )
    if matcher.widened:
        warnings.warn(
            f"{listed(matcher.widened)} of {source} take 8 bits a weight, like the tensors that "
            "they are joined with",
            stacklevel=1,
        )
    tensors = match_state_dict(skeleton, tensors, source)
    files = tuple({info.file for info in header.tensors.values()})
    left_out = None if RECORD_KEY in header.metadata else "its publisher's metadata would be lost"
    if matcher.expanded or unused:
        left_out = left_out or "some of its tensors would be expanded or lost"
    vocabulary = _vocabulary(header, source)
    base = provenance.of_file(path, header.metadata, RECORD_KEY in header.metadata)
    carried = Carried(provenance=base)
    return Checkpoint(source, skeleton, tensors, record, vocabulary, carried, files, left_out)


def preview(metadata: dict[str, Any], kinds: dict[str, TensorType], source: str) -> Any:
    """Returns a skeleton from the header of a file's first part, or raises as opening it would."""
    _, extras = read_record(Header(metadata, {}), source)
    architecture = _architecture(metadata, kinds.values(), extras, source)
    own = under(f"{architecture.name}.", metadata)
    check_layer_count(own.get("block_count"), len(kinds), source)
    tokens = metadata.get("tokenizer.ggml.tokens")
    own.setdefault("vocab_size", len(tokens) if isinstance(tokens, list) else 1)
    config = settings.to_config(architecture, own, _unfused(kinds), {}, source)
    return build_skeleton(config, None, source, None)


def _architecture(
    metadata: dict[str, Any], kinds: Collection[TensorType], extras: _Extras, source: str
) -> Architecture:
    architecture = for_file(metadata, extras["config"].get("model_type"), source)
    if unread := {kind.name for kind in kinds if not kind.format and not blocks.can_expand(kind)}:
        raise ValueError(
            f"{source} has tensors in {listed(unread)}, which the gguf package cannot decode; "
            "upgrade that, or use a file of another type"
        )
    if rotated := [key for key in metadata if key.startswith("prism.hadamard.")]:
        raise ValueError(f"{source} sets {rotated[0]}, which microscale cannot map")
    return architecture


def _unfused(names: Collection[str]) -> set[str]:
    return {key.replace("attn_qkv", f"attn_{letter}") for key in names for letter in "qkv"}


def _warn_of_expansion(tensors: list[TensorInfo], dtype: torch.dtype, source: str) -> None:
    counts = Counter(info.kind.name for info in tensors)
    types = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    stored = sum(info.nbytes for info in tensors)
    floats = sum(torch.Size(info.shape).numel() for info in tensors) * dtype.itemsize
    change = "expanded" if dtype.itemsize >= 4 else "expanded and rounded"
    warnings.warn(
        f"{len(tensors)} tensors of {source} ({types}) cannot stay packed, and are {change} to "
        f"{dtype_name(dtype)}: {size_text(floats)} instead of {size_text(stored)}, unless a recipe "
        "requantizes them",
        stacklevel=1,
    )


@dataclasses.dataclass
class _Matcher:
    """Takes the file's tensors out of `left` as it finds their places in the model."""

    architecture: Architecture
    skeleton: Any
    left: dict[str, LazyTensor]
    kinds: dict[str, TensorType]
    record: Record
    extras: _Extras
    source: str
    # The file's quantized tensors that become floats, and those that become a wider format.
    expanded: list[str] = dataclasses.field(default_factory=list)
    widened: list[str] = dataclasses.field(default_factory=list)

    def state_dict(self) -> dict[str, LazyTensor]:
        left, source = self.left, self.source
        self.expanded += [key for key, stored in left.items() if stored.expanded_from]
        for key in [key for key in left if ".attn_qkv." in key]:
            parts = joining.split_qkv(key, left[key], self.skeleton)
            if parts and left.keys().isdisjoint(parts):
                del left[key]
                left |= parts

        tensors, missing = {}, []
        for first, (param, names) in parameters_of(self.skeleton).items():
            for name in names:
                whole = self.architecture.tensor_name(name)
                layout = self.architecture.layout(self.skeleton, name, split=whole not in left)
                if layout.shapes.keys() <= left.keys():
                    tensors[name] = self._take(name, layout)
                elif (fill := self.architecture.if_absent(whole)) is not None:
                    read = functools.partial(torch.full, param.shape, fill, dtype=torch.float32)
                    tensors[name] = LazyTensor(tuple(param.shape), "float32", 0, read)
                elif name == first:
                    missing += [key for key in layout.shapes if key not in left]
        if missing:
            raise ValueError(f"{source} lacks {listed(missing)}; download the model again")
        if extra := [key for key, stored in left.items() if not settings.is_identity(key, stored)]:
            raise ValueError(f"{source} holds {listed(extra)}, which its metadata has no place for")
        return tensors

    def _take(self, name: str, layout: Layout) -> LazyTensor:
        given = {key: self.left.pop(key) for key in layout.shapes}
        pieces = joining.in_one_format(layout, given)
        for key, piece in pieces.items():
            if given[key].is_packed and not piece.is_packed:
                pieces[key] = dataclasses.replace(piece, expanded_from=self.kinds[key].name)
                self.expanded.append(key)
            elif given[key].format == "mxfp4" != piece.format:
                self.widened.append(key)
        stored = joining.joined(self.skeleton, name, layout, pieces, self.source)
        if not layout.is_exact:
            ((key, piece),) = pieces.items()
            return joining.with_original(stored, piece, layout, self.extras["originals"].get(key))
        # Where a layout breaks the blocks, our record has the format under the model's own name.
        types = {self.kinds[key].name for key in pieces if key in self.kinds}
        if name in self.record.formats and [self.extras["types"].get(name)] == list(types):
            return _repacked(stored, f"{name} in {self.source}", self.record.formats[name])
        return stored


def _repacked(stored: LazyTensor, label: str, format: str) -> LazyTensor:
    return stored.mapped(functools.partial(repack, label, format=FORMATS[format]), format)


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


def _vocabulary(header: Header, source: str) -> GgufVocabulary | None:
    words = with_special_ids(under("tokenizer.ggml.", header.metadata))
    template = header.metadata.get("tokenizer.chat_template")
    if named := under("tokenizer.chat_template.", header.metadata):
        template = named | ({"default": template} if template else {})
    return GgufVocabulary(words, template, source) if "tokens" in words else None


def read_record(header: Header, source: str) -> tuple[Record, _Extras]:
    """Parses microscale's JSON metadata into a Record, and the extra fields only GGUF needs."""
    try:
        value = json.loads(header.metadata.get(RECORD_KEY, "null"))
    except (ValueError, TypeError, RecursionError):
        value = {}  # Record.from_json rejects this as damaged.
    record = Record.from_json(value, source)
    parts = ("config", "generation_config", "types", "originals")
    extras = {key: (value or {}).get(key, {}) for key in parts}
    if not all(isinstance(part, dict) for part in extras.values()):
        raise ValueError(f"{source} has a damaged microscale record; save the model again")
    return record, extras


def stored_tensors(
    header: Header, record: Record, extras: _Extras, source: str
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
        elif info.kind is blocks.Q4_0 and recorded == blocks.Q4_0_AS_INT4.format:
            stored = _plain(dataclasses.replace(info, kind=blocks.Q4_0_AS_INT4))
        elif recorded:
            stored = _repacked(stored, f"{key} in {source}", recorded)
        scale_key = key.removesuffix("weight") + "scale"
        if stored.format == "nvfp4" and scale_key in header.tensors:
            del left[scale_key]
            tensors.pop(scale_key, None)
            scale = _plain(header.tensors[scale_key])
            if factors := _factors_of(scale, extras["originals"].get(scale_key)):
                tensors[scale_key], scale = factors
            stored = _with_global_scale(stored, scale, scale_key, source)
        tensors[key] = stored
    return tensors


def _plain(info: TensorInfo) -> LazyTensor:
    def read(part: slice = ALL) -> AnyTensor:
        data, shape = info.file.read_part(info.offset, info.nbytes, info.shape, part)
        return blocks.decode(data, info.kind, shape)

    if blocks.can_expand(info.kind):
        return LazyTensor(info.shape, "float32", info.nbytes, read, expanded_from=info.kind.name)
    return LazyTensor(info.shape, info.kind.format or info.kind.name, info.nbytes, read)


def _factors_of(scale: LazyTensor, text: Any) -> list[LazyTensor]:
    """Returns the model's own scale and NVFP4's, if we stored their product, or else nothing."""
    factors = originals.decode(text, (2, *scale.shape))
    if factors is None or scale.format != "float32" or not factors.prod(0).equal(scale.read()):
        return []
    return [dataclasses.replace(scale, read=factor.clone) for factor in factors]


def _is_mxint8(info: TensorInfo) -> bool:
    """Whether all Q8_0 scales are powers of two. A small first read rules most tensors out."""
    start, size = 0, 64 * info.kind.block_bytes
    while start < info.nbytes:
        data = info.read(start, min(size, info.nbytes - start)).view(-1, info.kind.block_bytes)
        if not are_powers_of_two(data[:, :2].clone().view(torch.float16).float()):
            return False
        start, size = start + size, (1 << 18) * info.kind.block_bytes
    return True


def _with_global_scale(stored: LazyTensor, scale: LazyTensor, key: str, source: str) -> LazyTensor:
    matrices = stored.shape[:-2]
    if scale.format != "float32" or scale.shape not in (matrices, (1,)):
        raise ValueError(f"{key} is {scale.format} {list(scale.shape)} in {source}")

    def read(part: slice = ALL) -> QuantizedTensor:
        q, factors = stored.read(part), scale.read()
        global_scale = factors.expand(matrices or 1)[part].reshape(-1, *[1] * (len(q.shape) - 1))
        return QuantizedTensor(q.format, q.codes, q.scales, q.shape, global_scale)

    return dataclasses.replace(stored, read=read, nbytes=stored.nbytes + scale.nbytes)


def _build(
    architecture: Architecture,
    header: Header,
    left: dict[str, LazyTensor],
    extras: _Extras,
    dtype: torch.dtype | None,
    source: str,
) -> Any:
    """Builds the meta-device model. Moves RoPE's frequency factors from `left` to its config."""
    from transformers import GenerationConfig

    metadata = under(f"{architecture.name}.", header.metadata)
    check_layer_count(metadata.get("block_count"), len(left), source)
    if _TABLE not in left:
        raise ValueError(f"{source} lacks {_TABLE}; download the model again")
    metadata["vocab_size"] = left[_TABLE].shape[0]  # As in llama.cpp, the embeddings decide.
    words = with_special_ids(under("tokenizer.ggml.", header.metadata))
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
    config = settings.to_config(architecture, metadata, _unfused(left), more, source)
    factors = left.get(rope_factors.KEY)
    values = left.pop(rope_factors.KEY).read() if factors and factors.format in _FLOATS else None
    config.rope_parameters = architecture.with_rope_factors(config, values, source)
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
