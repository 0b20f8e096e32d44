"""Folders that NVIDIA's ModelOpt exports, against its own dequantizers."""

import copy
import json

import modelopt.torch.quantization as mtq
import pytest
import torch
import zoo
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import qtensor
from published import assert_near_logits, load_and_save, twin_with
from safetensors.torch import load_file

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def export(model, recipe, folder):
    model = copy.deepcopy(model)
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, recipe, zoo.logits)
    export_hf_checkpoint(model, export_dir=folder)


def dequantize(codes, scales, global_scale):
    is_fp4 = codes.dtype == torch.uint8
    shape = torch.Size([len(codes), codes.shape[1] * (1 + is_fp4)])
    if global_scale is not None:
        q = qtensor.NVFP4QTensor(shape, torch.float32, codes)
        return q.dequantize(scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    if scales.dtype == torch.uint8:
        kind = qtensor.MXFP4QTensor if is_fp4 else qtensor.MXFP8QTensor
        return kind(shape, torch.float32, codes).dequantize(scale=scales, block_sizes={-1: 32})
    q = qtensor.FP8QTensor(shape, torch.float32, codes)
    if scales.ndim == 4:
        return q.dequantize(scale=scales[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return q.dequantize(scale=scales.reshape(-1, 1))


def matrices(folder):
    tensors = load_file(folder / "model.safetensors")
    for key, scales in tensors.items():
        global_scale = tensors.get(f"{key}_2")
        if key.endswith(".weight_scale"):
            yield dequantize(tensors[key.removesuffix("_scale")], scales, global_scale)
        elif key.endswith("_weight_scale"):
            for e, codes in enumerate(tensors[key.removesuffix("_weight_scale")]):
                own = scales[e].t().contiguous() if scales.ndim else scales
                yield dequantize(codes.t().contiguous(), own, global_scale)


def check(model, recipe, folder, formats):
    export(model, recipe, folder)
    expected = zoo.logits(twin_with(model, matrices(folder)))
    assert_near_logits(load_and_save(folder, formats), expected)
    return expected


@pytest.mark.parametrize(
    ("model_type", "recipe", "formats"),
    [
        ("qwen3_moe", "FP8_DEFAULT", {"fp8_b128"}),
        ("qwen3_moe", "FP8_PER_CHANNEL_PER_TOKEN", {"fp8_g128"}),
        ("qwen3_moe", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", {"fp8_b128"}),
        ("qwen3_moe", "MXFP8_DEFAULT", {"mxfp8_e4m3"}),
        ("qwen3_moe", "MXFP4_DEFAULT", {"mxfp4"}),
        ("qwen3_moe", "W4A16_NVFP4", {"nvfp4"}),
        ("deepseek_v3", "NVFP4_DEFAULT", {"nvfp4"}),
        ("gemma4", "NVFP4_EXPERTS_ONLY", {"nvfp4"}),
        ("nemotron_h", "NVFP4_DEFAULT", {"nvfp4"}),
        ("kimi_k25", "NVFP4_MLP_ONLY", {"nvfp4"}),
        ("llama4_text", "NVFP4_DEFAULT", {"nvfp4"}),
        ("gpt_oss", "NVFP4_DEFAULT", {"nvfp4"}),
        ("gpt_oss", "FP8_DEFAULT", {"fp8_b128", "fp8_g128"}),
    ],
)
def test_each_algorithm(tmp_path, model_type, recipe, formats):
    # Qwen's experts get two FP8 blocks. gpt-oss's are square, so no shape shows a transposition.
    sizes = {"qwen3_moe": {"moe_intermediate_size": 256}, "gpt_oss": {"intermediate_size": 128}}
    model = zoo.build(model_type, **sizes.get(model_type, {}))
    check(model, getattr(mtq, f"{recipe}_CFG"), tmp_path / "exported", formats)


def test_mixed_precision_as_in_qwen3_6(tmp_path):
    """FP8 attention, NVFP4 experts and head, an FP8 cache, and settings in either file."""
    recipe, folder = copy.deepcopy(mtq.W4A16_NVFP4_CFG), tmp_path / "exported"
    nvfp4 = next(rule["cfg"] for rule in recipe["quant_cfg"] if "cfg" in rule)
    fp8 = {"num_bits": (4, 3), "axis": None}
    recipe["quant_cfg"] += [
        {"quantizer_name": "*lm_head.weight_quantizer", "cfg": nvfp4},
        {"quantizer_name": "*language_model*self_attn*weight_quantizer", "cfg": fp8},
        {"quantizer_name": "*language_model*self_attn*input_quantizer", "cfg": fp8},
        *mtq.FP8_KV_CFG["quant_cfg"],
    ]
    expected = check(zoo.build("qwen3_5_moe"), recipe, folder, {"nvfp4", "fp8_b128"})

    config = json.loads((folder / "config.json").read_text())
    assert config.pop("quantization_config")["quant_algo"] == "MIXED_PRECISION"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.warns(match="scales for activations or the KV cache"):
        model = mx.load(folder)
    assert model.lm_head.weight.tensor.format == "nvfp4"
    assert_near_logits(model, expected)


def test_stacks_with_blocks_across_their_outputs_are_refused(tmp_path):
    export(zoo.build("gpt_oss", intermediate_size=128), mtq.MXFP4_DEFAULT_CFG, tmp_path)
    with pytest.raises(ValueError, match="do not make mxfp4"):
        mx.load(tmp_path)
