"""The quant_method "fp8", and DeepSeek-V4 as it is published."""

import pytest
import torch
import transformers
import zoo
from fp8_folders import (
    BLOCKS,
    WIDTHS,
    as_bytes,
    by_block,
    config_of,
    stored,
    write,
    write_deepseek_v4,
    write_pair,
)
from tiny_models import assert_same_weights, values_of

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")
NO_BLOCKS = {"quant_method": "fp8", "weight_block_size": None}
RAGGED = {"hidden_size": 160, "moe_intermediate_size": 72}


def stock(folder):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def assert_agree(model, other):
    torch.testing.assert_close(zoo.logits(model), zoo.logits(other), rtol=0, atol=2e-4)


def check(root, formats):
    """It computes as its plain twin, stays packed, and is the same after we save it."""
    model = mx.load(root / "published")
    assert_agree(model, mx.load(root / "plain"))
    assert set(values_of(model)[1].values()) == formats
    mx.save(model, root / "again")
    assert_same_weights(mx.load(root / "again"), model)
    return model


def e8m0_bytes(scales):
    return scales.to(torch.float8_e8m0fnu).view(torch.uint8)


CASES = {
    "tensor": ({"quant_method": "fp8"}, by_block((0, 0), "_scale", torch.squeeze), "fp8_b128"),
    "mistral": (NO_BLOCKS, by_block((0, 0), ".qscale_weight", torch.flatten), "fp8_b128"),
    "channel": (NO_BLOCKS, by_block((1, 0), "_scale", torch.flatten), "fp8_g128"),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, by_block((1, 0), "_scale"), "fp8_g128"),
    "block": (BLOCKS, by_block(ending="_scale"), "fp8_b128"),
    "row blocks": (BLOCKS | {"weight_block_size": [1, 128]}, by_block((1, 128)), "fp8_g128"),
    "small blocks": (
        BLOCKS | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        by_block((32, 32), store=e8m0_bytes, powers_of_two=True),
        "mxfp8_e4m3",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_scales_by_tensor_channel_and_block(tmp_path, case):
    settings, encode, format = CASES[case]
    write_pair(tmp_path, "qwen3_moe", settings, encode, num_hidden_layers=1, **RAGGED)
    # An expert's gate ends inside a block of 128 rows, so its stack needs scales for each row.
    check(tmp_path, {format, format.replace("b128", "g128")})


@pytest.mark.parametrize("fused", [False, True])
def test_blocks_agree_with_stock_transformers_before_and_after_saving(tmp_path, fused):
    write_pair(tmp_path, "qwen3_moe", BLOCKS, by_block(), fused, num_hidden_layers=1, **WIDTHS)
    model = check(tmp_path, {"fp8_b128"})
    assert_agree(model, stock(tmp_path / "plain"))
    assert_agree(model, stock(tmp_path / "again"))
    assert config_of(tmp_path / "again")["quantization_config"]["quant_method"] == "fp8"
    if not fused:
        assert as_bytes(stored(tmp_path / "again")) == as_bytes(stored(tmp_path / "published"))


@pytest.mark.parametrize("halves", [1, 2])
def test_fused_stacks_by_tensor_with_static_activations(tmp_path, halves):
    def encode(key, shape):
        rows = shape[-2] // halves if key.endswith("gate_up_proj") else 0
        own, values = by_block((rows, 0))(key, shape)
        name = f"{key}_" if len(shape) == 3 else key.removesuffix("weight")
        return own | {f"{name}activation_scale": torch.ones(shape[:-2])}, values

    settings = NO_BLOCKS | {"activation_scheme": "static"}
    write_pair(tmp_path, "qwen3_moe", settings, encode, True, num_hidden_layers=1)
    with pytest.warns(match="scales for activations"):
        check(tmp_path, {"fp8_b128"} if halves == 1 else {"fp8_b128", "fp8_g128"})


def test_qwen3_vl_stores_its_stacks_transposed(tmp_path):
    def encode(key, shape):
        shape = (shape[0], shape[2], shape[1]) if len(shape) == 3 else shape
        return by_block()(key, shape)

    # Both widths are 256, so the shape of down would not show a missing transposition.
    widths = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    write_pair(tmp_path, "qwen3_vl_moe", BLOCKS, encode, True, **widths)
    plain = stored(tmp_path / "plain")
    plain |= {key: tensor.mT for key, tensor in plain.items() if ".experts." in key}
    write(tmp_path / "plain", plain, config_of(tmp_path / "plain"))
    check(tmp_path, {"fp8_b128"})


def test_minimax_m3_joins_gate_and_up_of_its_dense_layers(tmp_path):
    write_pair(tmp_path, "minimax_m3_vl", BLOCKS, by_block())
    model = check(tmp_path, {"fp8_b128", "fp8_g128"})
    assert any(name.endswith("mlp.gate_up_proj.weight") for name in values_of(model)[1])


@pytest.mark.parametrize(("expert_dtype", "format"), [("fp4", "mxfp4"), ("fp8", "fp8_b128")])
def test_deepseek_v4_loads_packed_and_saves_as_published(tmp_path, recwarn, expert_dtype, format):
    write_deepseek_v4(tmp_path / "published", expert_dtype)
    model, reference = mx.load(tmp_path / "published"), stock(tmp_path / "published")
    assert not [warning for warning in recwarn if "microscale" in warning.filename]
    assert_agree(model, reference)
    formats, published = values_of(model)[1], stored(tmp_path / "published")
    assert {own for name, own in formats.items() if ".experts." in name} == {format}
    linear = [k for k in published if k.startswith("layers") and ".experts." not in k]
    assert sum(key.endswith(".scale") for key in linear) == len(formats) - 4
    prompt = torch.arange(3, 14)[None]
    expected = reference.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)
    tokens = mx.generate(model, prompt.tolist(), 4, stop_token_ids=[]).token_ids
    assert tokens == expected[:, 11:].tolist()

    mx.save(model, tmp_path / "again")
    assert as_bytes(stored(tmp_path / "again")) == as_bytes(published)  # The MTP layer's too.
    config = config_of(tmp_path / "again")
    assert config["expert_dtype"] == expert_dtype
    assert config["quantization_config"]["scale_fmt"] == "ue8m0"
    assert_same_weights(mx.load(tmp_path / "again"), model)
    assert_agree(stock(tmp_path / "again"), reference)


def test_fp4_experts_beside_other_scales_are_not_saved_as_deepseek_v4(tmp_path):
    write_deepseek_v4(tmp_path, "fp4")
    tensors = stored(tmp_path)
    tensors["layers.1.attn.wkv.scale"] = 1.5 * tensors["layers.1.attn.wkv.scale"].float()
    write(tmp_path, tensors, config_of(tmp_path))
    model = mx.load(tmp_path)
    mx.save(model, tmp_path / "again")
    assert config_of(tmp_path / "again")["quantization_config"]["quant_method"] != "fp8"
    assert_same_weights(mx.load(tmp_path / "again"), model)


def test_no_folder_is_saved_that_transformers_would_misread(tmp_path):
    write_pair(tmp_path, "qwen3_moe", BLOCKS, by_block(), **WIDTHS | {"hidden_size": 192})
    check(tmp_path, {"fp8_b128"})
    assert config_of(tmp_path / "again")["quantization_config"]["quant_method"] != "fp8"


@pytest.mark.parametrize(
    "setting",
    [
        {"weight_block_size": [64, 64]},
        {"weight_block_size": [128]},
        {"weight_block_size": [0, 128]},
        {"fmt": "e5m2"},
        {"activation_scheme": "learned"},
        {"expert_dtype": "int4"},
    ],
)
def test_other_settings_are_refused_without_any_weights(tmp_path, setting):
    zoo.config("qwen3_moe", quantization_config=BLOCKS | setting).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"has the {next(iter(setting))} "):
        mx.load(tmp_path)


def test_scales_that_fit_no_layout_are_refused(tmp_path):
    write_pair(tmp_path, "qwen3_moe", BLOCKS, by_block((64, 64)), num_hidden_layers=1)
    with pytest.raises(ValueError, match="do not make FP8 by tensor, channel or weight_block_size"):
        mx.load(tmp_path / "published")


def test_interleaved_stacks_are_refused(tmp_path):
    write_pair(tmp_path, "gpt_oss", BLOCKS, by_block(), num_hidden_layers=1)
    with pytest.raises(ValueError, match="order of its gate and up rows"):
        mx.load(tmp_path / "published")


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_codes_of_another_fp8_type_are_refused_by_name(tmp_path, dtype):
    def encode(key, shape):
        tensors, values = by_block()(key, shape)
        return tensors | {key: tensors[key].view(dtype)}, values

    write_pair(tmp_path, "qwen3_moe", BLOCKS, encode, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"(?i)(e5m2|fnuz).* its layout has float8_e4m3fn"):
        mx.load(tmp_path / "published")
