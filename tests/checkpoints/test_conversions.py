"""Tensors that transformers splits, joins or reorders between a folder and the model."""

import json
import re

import pytest
import torch
import zoo
from published import random_e2m1
from safetensors.torch import load_file, save_file
from tiny_models import values_of

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("kind", ["minimax_m3_vl", "step3p7", "sarvam_moe"])
def test_floats_are_saved_as_transformers_publishes_them(kind, tmp_path):
    zoo.build(kind).save_pretrained(tmp_path / "a")
    mx.save(mx.load(tmp_path / "a"), tmp_path / "b")
    theirs, ours = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_kimi_k25_is_saved_under_its_publishers_keys(tmp_path):
    """transformers' own save_pretrained calls the text layers "blocks", which vLLM cannot load."""
    model = zoo.build("kimi_k25")
    mx.save(model, tmp_path / "floats")
    mx.save(mx.load(tmp_path / "floats", "mxfp4"), tmp_path / "packed")
    published = (
        r"language_model\.(lm_head|model\.(embed_tokens|layers|norm))\.|mm_projector\.(pre_norm|proj)"
        r"|vision_tower\.(patch_embed|encoder\.(blocks|final_layernorm))\."
    )
    for name in ("floats", "packed"):
        keys = load_file(tmp_path / name / "model.safetensors")
        assert not [key for key in keys if not re.match(published, key)]
    stock = type(model).from_pretrained(tmp_path / "floats")
    torch.testing.assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_converted_tower_is_on_the_ignore_list(tmp_path):
    zoo.build("kimi_k25").save_pretrained(tmp_path / "a")
    mx.save(mx.load(tmp_path / "a", "mxfp4"), tmp_path / "b")
    settings = json.loads((tmp_path / "b/config.json").read_text())["quantization_config"]
    assert "vision_tower.encoder.blocks.0.wqkv" in settings["ignore"]


def publish_in_mxfp4(kind, pattern, root):
    """Writes the folders "plain" and "packed", with the same values."""
    for name in ("plain", "packed"):
        zoo.build(kind).save_pretrained(root / name)
    plain = {k: v.clone() for k, v in load_file(root / "plain/model.safetensors").items()}
    packed = dict(plain)
    for key in [key for key in plain if re.search(pattern, key)]:
        rows, columns = packed.pop(key).shape
        codes, values = random_e2m1(rows, columns // 32, 32)
        scales = torch.randint(119, 123, codes.shape[:-1], dtype=torch.uint8)
        packed |= {f"{key}_packed": codes.flatten(1), f"{key}_scale": scales}
        plain[key] = (values * 2.0 ** (scales[..., None] - 127.0)).flatten(1)
    save_file(plain, root / "plain/model.safetensors")
    save_file(packed, root / "packed/model.safetensors")
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}
    path = root / "packed/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("kind", "pattern", "name"),
    [
        ("minimax_m3_vl", r"(mlp|shared_experts)\.(gate|up)_proj\.weight", "gate_up_proj"),
        ("sarvam_moe", r"query_key_value\.weight", "k_proj"),
        ("kimi_k25", r"wqkv\.weight", "q_proj"),
    ],
)
def test_packed_rows_are_split_joined_and_reordered(kind, pattern, name, tmp_path):
    publish_in_mxfp4(kind, pattern, tmp_path)
    stock = zoo.model_class(kind).from_pretrained(tmp_path / "plain")
    model = mx.load(tmp_path / "packed")
    mx.save(model, tmp_path / "again")
    for each in (model, mx.load(tmp_path / "again")):
        values, formats = values_of(each)
        assert any(name in packed for packed in formats)
        torch.testing.assert_close(values, values_of(stock)[0], rtol=0, atol=0)


def test_half_of_a_joined_matrix_cannot_be_packed(tmp_path):
    publish_in_mxfp4("minimax_m3_vl", r"mlp\.up_proj\.weight", tmp_path)
    with pytest.raises(ValueError, match=r"cannot make .*gate_up_proj.* of the quantized"):
        mx.load(tmp_path / "packed")


def test_packed_experts_are_not_transposed_under_a_key_that_floats_would_be(tmp_path):
    model = mx.quantize_model(zoo.build("qwen3_vl_moe"), "mxfp6_e3m2")
    mx.save(model, tmp_path)
    assert torch.equal(zoo.logits(mx.load(tmp_path)), zoo.logits(model))


def test_minimax_m3_loads_as_a_text_model_of_its_own_type(tmp_path):
    stock = zoo.build("minimax_m3_vl")
    stock.save_pretrained(tmp_path)
    tensors, prefix = load_file(tmp_path / "model.safetensors"), "language_model."
    text = {k.removeprefix(prefix): v.clone() for k, v in tensors.items() if k.startswith(prefix)}
    save_file(text, tmp_path / "model.safetensors")
    settings = json.loads(stock.config.text_config.to_json_string()) | {"model_type": "minimax_m3"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert torch.equal(zoo.logits(mx.load(tmp_path)), zoo.logits(stock))
