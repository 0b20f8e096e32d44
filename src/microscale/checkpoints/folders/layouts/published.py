"""The layouts of models that others publish. We read them all, and write gpt-oss's."""

import torch
from torch import Tensor

from ....tensor import QuantizedTensor
from ...checkpoint import AnyTensor
from ...values import take
from .parts import E4M3_DTYPES, E8M0_DTYPES, FLOAT_SCALE_DTYPES, Parts

GPT_OSS_SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def read_gpt_oss(parts: Parts) -> None:
    """Blocks [E, N, K / 32, 16]. The gate's rows and up's take turns."""
    for key in parts.stems("_blocks"):
        blocks = parts.take(f"{key}_blocks", ["uint8"], axes=4)
        shape = (*blocks.shape[:2], 32 * blocks.shape[2])
        parts.put(key, "mxfp4", shape, blocks, parts.take(f"{key}_scales", E8M0_DTYPES))
        if key.endswith("gate_up_proj"):
            parts.change(key, "mxfp4", _gate_first)


def _gate_first(q: QuantizedTensor) -> AnyTensor:
    return take(q, 1, torch.arange(q.shape[1]).view(-1, 2).T.flatten())


def encode_gpt_oss(key: str, q: QuantizedTensor) -> dict[str, Tensor]:
    rows = torch.arange(q.shape[1])
    rows = rows.view(2, -1).T.flatten() if key.endswith("gate_up_proj") else rows
    blocks = q.codes[:, rows].unflatten(-1, (-1, 16))
    return {f"{key}_blocks": blocks, f"{key}_scales": q.scales[:, rows]}


def read_modelopt(parts: Parts) -> None:
    settings = parts.settings.get("quantization", parts.settings)
    algorithm = settings.get("quant_algo") if isinstance(settings, dict) else None
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise ValueError(f"{parts.source} has ModelOpt's {algorithm!r}; microscale reads its NVFP4")
    for key in parts.stems("_scale"):
        if key.endswith(".weight"):
            codes = parts.take(key, ["uint8"], axes=2)
            shape = (codes.shape[0], 2 * codes.shape[1])
            scales = parts.take(f"{key}_scale", E4M3_DTYPES)
            parts.put(key, "nvfp4", shape, codes, scales, parts.take_scalar(f"{key}_scale_2"))


def read_block_fp8(parts: Parts) -> None:
    """DeepSeek's. Despite its name, `weight_scale_inv` multiplies."""
    block = parts.settings.get("weight_block_size")
    if block != [128, 128]:
        raise ValueError(f"{parts.source} has FP8 blocks of {block}; microscale reads [128, 128]")
    for key in parts.stems("_scale_inv"):
        codes = parts.take(key, E4M3_DTYPES, axes=2)
        scales = parts.take(f"{key}_scale_inv", (*FLOAT_SCALE_DTYPES, *E8M0_DTYPES))
        if scales.format in E8M0_DTYPES:
            scales = scales.mapped(lambda stored: stored.view(torch.float8_e8m0fnu))
        parts.put(key, "fp8_b128", codes.shape, codes, scales)
