"""Layouts that others publish, and the check that each must pass.

The writers here work from descriptions, with random bytes. Each leaves the folders "published" and
"plain", which stand for the same values. tests/peers lets the publishers' own packages write.
"""

import copy
import json
import warnings

import numpy as np
import oracle
import torch
import zoo
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_weights, blocky, tiny, values_of

import microscale as mx


def load_and_save(folder, formats):
    """Loads a folder, which must stay packed in `formats`, and be the same after we save it."""
    model = mx.load(folder, dtype=torch.float32)
    values, packed = values_of(model)
    assert set(packed.values()) == formats
    assert all(name in packed for name in values if ".experts." in name and "bias" not in name)
    with warnings.catch_warnings(action="ignore"):  # These say which engines read the copy.
        mx.save(model, folder.with_name("again"))
    again = mx.load(folder.with_name("again"))
    assert_same_weights(again, model)
    assert torch.equal(zoo.logits(again), zoo.logits(model))
    return model


@torch.no_grad()
def twin_with(model, matrices):
    """Returns a copy in which each of `matrices` replaces the one that it was quantized from.

    That one is found by its values, so the twin owes nothing to any rule for keys or row order.
    """
    twin, places = copy.deepcopy(model), []
    for weight in twin.parameters():
        experts = [*weight, *weight.mT] if weight.ndim == 3 else []
        places += [weight, *experts, *(half for expert in experts for half in expert.chunk(2))]
    for matrix in matrices:
        alike = (place for place in places if place.shape == matrix.shape)
        (place,) = (place for place in alike if (place - matrix).norm() < 0.3 * matrix.norm())
        place.copy_(matrix)
    return twin


def assert_near_logits(model, expected):
    torch.testing.assert_close(zoo.logits(model), expected, rtol=0, atol=2e-4)


def random_e2m1(*shape):
    """Packed bytes, the even element low, and their values."""
    codes = np.random.default_rng(torch.randint(1 << 30, ()).item()).integers(0, 16, shape)
    values = torch.from_numpy(oracle.element_values("mxfp4", codes)).float()
    return torch.from_numpy(codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8), values


def publish(model, root, settings, encode):
    """encode(key, tensor) gives None, or the stored tensors and the values that they stand for."""
    for name in ("plain", "published"):
        model.save_pretrained(root / name)
    plain, published = {}, {}
    for key, tensor in load_file(root / "plain/model.safetensors").items():
        stored, plain[key] = encode(key, tensor) or ({key: tensor.clone()}, tensor.clone())
        published |= stored
    for name, tensors in (("plain", plain), ("published", published)):
        save_file(
            {k: v.contiguous() for k, v in tensors.items()}, root / name / "model.safetensors"
        )
    path = root / "published/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


def write_gpt_oss(root):
    def encode(key, tensor):
        if key.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = tensor.shape
            blocks, values = random_e2m1(experts, rows, columns // 32, 32)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            values = (values * 2.0 ** (scales[..., None] - 127.0)).flatten(2).mT
            return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values

    # Square, so that a missing transposition would show in no shape.
    publish(blocky("gpt_oss", intermediate_size=128), root, {"quant_method": "mxfp4"}, encode)


def write_nvfp4(root, layout):
    def encode(key, tensor):
        if key.endswith("_proj.weight"):
            rows, columns = tensor.shape
            codes, values = random_e2m1(rows, columns)
            scales = (torch.rand(rows, columns // 16) * 400).to(torch.float8_e4m3fn)
            inverse = 4000 + 8000 * torch.rand(())
            values = values * scales.float().repeat_interleave(16, 1) * (1 / inverse)
            if layout == "compressed-tensors":
                stored = {f"{key}_packed": codes, f"{key}_global_scale": inverse[None]}
            else:
                stored = {key: codes, f"{key}_scale_2": 1 / inverse}
            activations = {key.replace("weight", "input_scale"): torch.ones(())}
            return stored | activations | {f"{key}_scale": scales}, values

    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    settings = {
        "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        "modelopt beside": None,
        "compressed-tensors": {
            "quant_method": layout,
            "config_groups": {"a": {"weights": weights}},
        },
    }[layout]
    publish(blocky("qwen3_moe"), root, settings, encode)
    if settings is None:
        beside = json.dumps({"quantization": {"quant_algo": "NVFP4"}})
        (root / "published/hf_quant_config.json").write_text(beside)


def write_deepseek(root, inner):
    def encode(key, tensor):
        if "_proj" in key:
            rows, columns = tensor.shape
            codes = (tensor * 500).clamp(-448, 448).to(torch.float8_e4m3fn)
            scales = (1 + torch.rand(-(-rows // 128), -(-columns // 128))) / 2000
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
            return {key: codes, f"{key}_scale_inv": scales}, codes.float() * spread

    sizes = {"hidden_size": 160, "moe_intermediate_size": inner, "num_key_value_heads": 4}
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    attention = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}
    model = tiny("deepseek_v3", first_k_dense_replace=1, **sizes, **experts, **attention)
    publish(model, root, {"quant_method": "fp8", "weight_block_size": [128, 128]}, encode)
