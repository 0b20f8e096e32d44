"""Reads the quant_method "fp8", which DeepSeek, Qwen, MiniMax and others publish."""

import dataclasses
from typing import Literal

import torch

from ...formats import FORMATS
from .layouts import E4M3_DTYPES, E8M0_DTYPES, FLOAT_SCALE_DTYPES, Parts

Granularity = Literal["tensor", "channel", "block"]  # A block is 128 by 128.


def read(parts: Parts) -> None:
    """Reads DeepSeek's layout. Despite its name, `weight_scale_inv` is a multiplier."""
    block = parts.settings.get("weight_block_size")
    if block != [128, 128]:
        raise ValueError(f"{parts.source} has FP8 blocks of {block}; microscale reads [128, 128]")
    for key in parts.stems("_scale_inv"):
        put_matrix(parts, key, f"{key}_scale_inv", "block")


def put_matrix(parts: Parts, key: str, scale_key: str, granularity: Granularity) -> None:
    """Joins an E4M3 matrix and its multipliers. A coarse scale is repeated for each block."""
    codes = parts.take(key, E4M3_DTYPES, axes=2)
    scales = parts.take(scale_key, (*FLOAT_SCALE_DTYPES, *E8M0_DTYPES))
    if scales.format in E8M0_DTYPES:
        scales = scales.mapped(lambda stored: stored.view(torch.float8_e8m0fnu))
    format = FORMATS["fp8_g128" if granularity == "channel" else "fp8_b128"]
    if granularity != "block":
        count = codes.shape[0] if granularity == "channel" else 1
        if scales.count != count:
            raise ValueError(
                f"{scale_key} has {scales.count} values in {parts.source}, but FP8 by "
                f"{granularity} has {count}"
            )
        shape = format.scales_shape(codes.shape)
        scales = scales.mapped(lambda stored: stored.reshape(-1, 1).float().expand(shape).clone())
        scales = dataclasses.replace(scales, shape=shape)
    parts.put(key, format.name, codes.shape, codes, scales)
