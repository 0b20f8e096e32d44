"""FP8 and integers in compressed-tensors' layout, against that package's own compressors."""

import json

import pytest
import torch
import zoo
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from published import assert_near_logits, load_and_save, publish
from safetensors.torch import load_file
from tiny_models import values_of

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def scales_for(weight, arguments):
    pad = torch.nn.functional.pad
    rows, columns = weight.shape
    if arguments.strategy == "block":
        blocks = pad(weight, (0, -columns % 128, 0, -rows % 128))
        groups = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    elif arguments.strategy == "tensor":
        groups = weight.view(1, -1)
    else:
        groups = weight.unflatten(1, (-1, arguments.group_size or columns))
    return calculate_qparams(*groups.aminmax(dim=-1), arguments)[0].bfloat16()


def compress(model, root, preset, format, where="_proj", **changes):
    """Writes the folders "published" and "plain", and returns the logits that they stand for."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(format)

    def encode(key, weight):
        if where in key and weight.ndim == 2:
            scales = scales_for(weight, scheme.weights)
            parts = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
            # With bfloat16 scales, the package would round the product to bfloat16.
            values = compressor.decompress(parts | {"weight_scale": scales.float()}, scheme)
            stem = key.removesuffix("weight")
            return {stem + name: part for name, part in parts.items()}, values["weight"]

    stored = {"format": format, "quantization_status": "compressed", "ignore": ["lm_head"]}
    config = QuantizationConfig(config_groups={"group_0": scheme}, **stored)
    publish(model, root, json.loads(config.model_dump_json()), encode)
    return zoo.logits(type(model).from_pretrained(root / "plain"))


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("preset", "format", "changes", "loaded_as"),
    [
        ("FP8", "float-quantized", {}, "fp8_b128"),
        ("FP8_DYNAMIC", "float-quantized", {}, "fp8_g128"),
        ("FP8_BLOCK", "float-quantized", {}, "fp8_b128"),
        ("W4A16", "pack-quantized", {"group_size": 32}, "int4_g32"),
        ("W4A16", "pack-quantized", {"actorder": "weight"}, "int4_g32"),
        ("W4A16", "pack-quantized", {"group_size": None, "strategy": "channel"}, "int4_g32"),
        ("W8A16", "pack-quantized", {"group_size": 64, "strategy": "group"}, "int8_g32"),
        ("W8A8", "int-quantized", {}, "int8_g32"),
        ("W8A8", "int-quantized", {"strategy": "tensor"}, "int8_g32"),
        ("FP8_DYNAMIC", "float-quantized", {"strategy": "group", "group_size": 128}, "fp8_g128"),
    ],
)
def test_each_preset_loads_packed(tmp_path, preset, format, changes, loaded_as):
    model = zoo.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256, head_dim=64)
    expected = compress(model, tmp_path, preset, format, **changes)
    assert_near_logits(load_and_save(tmp_path / "published", {loaded_as}), expected)


@pytest.mark.parametrize(
    ("preset", "format", "changes", "formats"),
    [
        ("FP8_BLOCK", "float-quantized", {}, {"fp8_b128", "fp8_g128"}),
        ("W4A16", "pack-quantized", {"group_size": None, "strategy": "channel"}, {"int4_g32"}),
    ],
)
def test_widths_that_end_inside_a_block(tmp_path, preset, format, changes, formats):
    model = zoo.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=172)
    expected = compress(model, tmp_path, preset, format, **changes)
    assert_near_logits(load_and_save(tmp_path / "published", formats), expected)


@pytest.mark.parametrize(
    ("preset", "type", "reads"),
    [("FP8_DYNAMIC", "FP8 by channel", True), ("FP8_BLOCK", "FP8 by block", False)],
)
def test_inspect_names_the_stored_scheme(tmp_path, command, preset, type, reads):
    model = zoo.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256)
    compress(model, tmp_path, preset, "float-quantized")
    facts = json.loads(command("inspect", tmp_path / "published", "--json")[1])
    assert {own["type"] for own in facts["tensors"] if "_proj" in own["name"]} == {type}
    assert facts["engines"]["transformers"]["reads"] == reads


def test_kimi_k2_5_has_its_settings_in_the_text_config(tmp_path):
    model = zoo.build("kimi_k25")
    expected = compress(model, tmp_path, "W4A16", "pack-quantized", ".experts.", group_size=32)
    path = tmp_path / "published/config.json"
    config = json.loads(path.read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    path.write_text(json.dumps(config))
    assert_near_logits(load_and_save(tmp_path / "published", {"int4_g32"}), expected)

    # A bfloat16 model is saved with the very bytes that it was published with.
    mx.save(mx.load(tmp_path / "published", dtype=torch.bfloat16), tmp_path / "saved")
    before, after = (load_file(tmp_path / f"{n}/model.safetensors") for n in ("published", "saved"))
    # transformers calls the text's layers "blocks" as it saves, which the publisher does not.
    before = {key.replace(".model.blocks.", ".model.layers."): x for key, x in before.items()}
    keys = [key for key in before if ".experts." in key]
    assert keys
    torch.testing.assert_close(
        *({k: own[k] for k in keys} for own in (before, after)), rtol=0, atol=0
    )


@pytest.mark.parametrize("format", ["fp8_b128", "int4_g32"])
def test_the_package_decodes_what_we_write(tmp_path, format):
    model = zoo.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256)
    recipe = mx.Recipe(format, format, scale_rule="rceil")  # int4's scales must fit 16 bits.
    mx.save(mx.quantize_model(model, recipe), tmp_path)
    scheme = QuantizationConfig.model_validate(settings_of(tmp_path)).config_groups["group_1"]
    prefix = "model.layers.0.mlp.experts.3.up_proj."
    tensors = load_file(tmp_path / "model.safetensors")
    parts = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)
    ours = values_of(model)[0]["model.layers.0.mlp.experts.gate_up_proj"][3, 256:]
    assert torch.equal(theirs["weight"], ours)

    if format == "fp8_b128":
        preset = preset_name_to_scheme("FP8_BLOCK", scheme.targets)
        for name in ("weights", "input_activations"):
            dumps = (getattr(s, name).model_dump(exclude={"zp_dtype"}) for s in (scheme, preset))
            assert next(dumps) == next(dumps)
    assert torch.equal(zoo.logits(mx.load(tmp_path)), zoo.logits(model))


@torch.no_grad()
def test_one_experts_scale_may_be_a_power_of_two(tmp_path):
    model = zoo.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=256, head_dim=64)
    model.model.layers[0].mlp.experts.down_proj[1].clamp_(-0.2, 0.2)[0, 0] = 127.5 / 512
    expected = compress(model, tmp_path, "W8A8", "int-quantized", strategy="tensor")
    stored = load_file(tmp_path / "published/model.safetensors")
    assert stored["model.layers.0.mlp.experts.1.down_proj.weight_scale"] == 1 / 512
    assert_near_logits(load_and_save(tmp_path / "published", {"int8_g32"}), expected)
