"""A checkpoint of random weights, scaled so that activations and routing stay like real ones."""

import dataclasses
import functools
import math
import zlib
from typing import Any

import numpy as np
import torch
from gguf import TokenType
from torch import Tensor

from ..checkpoints import Checkpoint, parameters_of, quantized
from ..checkpoints.checkpoint import LazyTensor
from ..checkpoints.gguf.architectures import for_model
from ..checkpoints.gguf.blocks import type_for
from ..checkpoints.gguf.tokenizer import GgufVocabulary
from ..checkpoints.gguf.writing import check_writable
from ..checkpoints.skeleton import build_skeleton
from ..formats import FORMATS
from ..models.layers import is_experts, owner_of, packed_shape
from ..models.recipe import Recipe
from ..ops.codec import quantize
from ..tensor import QuantizedTensor

_POOL_BLOCKS = 1 << 16  # Few enough to stay in the cache, and to be indexed by 16 bits.
_WRITES_RESIDUAL = ("o_proj", "out_proj", "down_proj")


def random_checkpoint(config: Any, name: str) -> Checkpoint:
    """Returns a bfloat16 model that GGUF can hold. Each tensor is drawn when it is read."""
    vocabulary = _vocabulary(name)
    if config.vocab_size < (least := len(vocabulary.metadata["tokens"])):
        raise ValueError(f"{name} has {config.vocab_size} tokens, but bytes alone need {least}")
    for_model(config.model_type, name)
    config = type(config).from_dict(
        config.to_dict() | {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    )
    skeleton = build_skeleton(config, None, name, torch.bfloat16)
    check_writable(skeleton, name)
    tensors = {
        key: LazyTensor(
            tuple(param.shape), "bfloat16", param.nbytes, functools.partial(_floats, skeleton, key)
        )
        for key, (param, _) in parameters_of(skeleton).items()
    }
    return Checkpoint(name, skeleton, tensors, vocabulary=vocabulary)


def randomly_packed(source: Checkpoint, recipe: Recipe) -> Checkpoint:
    """Gives the recipe's weights random blocks, without the cost of drawing and rounding floats."""
    planned, tensors = quantized(source, recipe, "cpu"), {}
    for name, stored in planned.tensors.items():
        if stored.is_packed:
            if not type_for(stored.format, stored.shape[-1], packed=False):
                raise ValueError(f"llama.cpp has no blocks for {name} in {stored.format}")
            read = functools.partial(_blocks, source.skeleton, name, stored.format)
            stored = dataclasses.replace(stored, read=read)
        tensors[name] = stored
    return dataclasses.replace(planned, tensors=tensors)


def _blocks(skeleton: Any, name: str, format: str) -> QuantizedTensor:
    """Draws each block, with its scale, from a pool of quantized normal values."""
    record, shape = FORMATS[format], packed_shape(skeleton, name)
    pool = _pool(format, _deviation(skeleton, name))
    count, seed = math.prod(shape) // record.block, zlib.crc32(name.encode())
    picks = np.random.default_rng(seed).integers(_POOL_BLOCKS, size=count, dtype=np.uint16)
    codes, scales = (torch.from_numpy(p.numpy().take(picks, 0)) for p in (pool.codes, pool.scales))
    codes, scales = codes.view(record.codes_shape(shape)), scales.view(record.scales_shape(shape))
    return QuantizedTensor(format, codes, scales, shape, pool.global_scale)


@functools.lru_cache(8)
def _pool(format: str, deviation: float) -> QuantizedTensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(_POOL_BLOCKS, FORMATS[format].block, generator=generator)
    return quantize(values * deviation, format)


def _floats(skeleton: Any, name: str) -> Tensor:
    module, attribute = owner_of(skeleton, name)
    shape = getattr(module, attribute).shape
    if len(shape) == 1 or "bias" in attribute:
        return torch.full(shape, _constant(skeleton, name), dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.empty(shape, dtype=torch.bfloat16)
    return values.normal_(0, _deviation(skeleton, name), generator=generator)


def _constant(skeleton: Any, name: str) -> float:
    """Returns the value of a bias or a gain."""
    if name.endswith("dt_bias"):
        return -3.0  # A recurrent state then lasts some tens of tokens.
    # GGUF stores a function of those gains that are kept as logarithms, or as offsets from one.
    layout = for_model(skeleton.config.model_type, name).layout(skeleton, name)
    if name.endswith("bias") or not layout.is_exact:
        return 0.0
    if name.endswith("k_norm.weight"):  # Gemma 4 leaves it to this gain to scale the scores.
        attention = skeleton.get_submodule(name.removesuffix(".k_norm.weight"))
        return float(attention.head_dim**-0.5 / attention.scaling)
    return 1.0


def _deviation(skeleton: Any, name: str) -> float:
    """Returns the standard deviation of a matrix's weights.

    Each matrix keeps the size of its input, but all layers together add no more to the residual
    than the embedding. Otherwise attention would make the tokens alike, and so their experts.
    """
    config, (module, attribute) = skeleton.config, owner_of(skeleton, name)
    shape = packed_shape(skeleton, name) if is_experts(module) else getattr(module, attribute).shape
    deviation = float(shape[-1] ** -0.5)
    if isinstance(module, torch.nn.Embedding):  # A tied one must also give moderate logits.
        return 4 * deviation if config.tie_word_embeddings else 1.0
    if name.removesuffix(".weight").endswith(_WRITES_RESIDUAL):
        return deviation / math.sqrt(2 * config.num_hidden_layers)
    return deviation


def _vocabulary(name: str) -> GgufVocabulary:
    """Returns byte-level BPE with the one merge that llama.cpp insists on. The writer pads it."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "ab"]
    kinds = [TokenType.CONTROL] + [TokenType.NORMAL] * (len(tokens) - 1)
    words = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds}
    words |= {"merges": ["a b"], "bos_token_id": 0, "eos_token_id": 0}  # type: ignore[dict-item]
    return GgufVocabulary(words, None, name)
