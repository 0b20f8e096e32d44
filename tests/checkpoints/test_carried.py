"""Tensors that microscale does not run pass unchanged into what it writes."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from published import write_deepseek
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_logits, blocky, logits, tiny, trained_tokenizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tensors_of(folder):
    shards = [load_file(shard) for shard in Path(folder).glob("*.safetensors")]
    return {key: tensor.clone() for shard in shards for key, tensor in shard.items()}


def add_tensors(folder, extra):
    save_file(tensors_of(folder) | extra, f"{folder}/model.safetensors")
    return extra


def assert_holds(folder, expected):
    found = tensors_of(folder)
    torch.testing.assert_close({key: found.get(key) for key in expected}, expected, rtol=0, atol=0)


def write_qwen3_5(folder, is_moe):
    """Returns the tensors of the vision tower and the MTP layer."""
    text = {"vocab_size": 448, "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text |= (
        experts | {"shared_expert_intermediate_size": 32} if is_moe else {"intermediate_size": 64}
    )
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 2}
    kind = "qwen3_5_moe" if is_moe else "qwen3_5"
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text('{"patch_size": 2}')
    mtp = {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.randn(64).half()}
    mtp["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.randn(32, 64).bfloat16()
    add_tensors(folder, mtp)
    return mtp | {key: tensor for key, tensor in tensors_of(folder).items() if ".visual." in key}


@pytest.mark.parametrize("is_moe", [False, True])
def test_a_vision_tower_and_mtp_layers_go_through_every_command(command, monkeypatch, is_moe):
    extra = write_qwen3_5("original", is_moe)
    assert command("quantize", "original", "-o", "a", "--recipe", "mxfp4")[0] == 0
    assert command("convert", "a", "-o", "b")[0] == 0
    assert command("convert", "b", "-o", "plain", "--dequantize")[0] == 0
    assert command("quantize", "original", "-o", "native", "--recipe", "mxfp8_e5m2")[0] == 0
    mx.save(copy.deepcopy(mx.load("original", "mxfp4")), "saved")
    for folder in ("a", "b", "plain", "native", "saved"):
        assert_holds(folder, extra)
        assert Path(folder, "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    assert_same_logits(mx.load("b"), mx.load("original", "mxfp4"))
    assert_same_logits(mx.load("native"), mx.load("original", "mxfp8_e5m2"))

    stock = transformers.CompressedTensorsConfig  # another test may have imported microscale.hf
    monkeypatch.setitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "compressed-tensors", stock)
    expected = logits(mx.load("plain"))
    for auto in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        for folder in ("plain", "b"):
            model, report = auto.from_pretrained(folder, output_loading_info=True)
            assert not report["missing_keys"] and torch.equal(logits(model), expected)
            for key, tensor in model.state_dict().items():
                assert ".visual." not in key or torch.equal(tensor, extra[key])


def write_glm(folder, declares_mtp):
    """With an MTP layer after layer 1. Returns its tensors."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    blocky("glm4_moe", num_hidden_layers=3, head_dim=32, **experts).save_pretrained(folder)
    add_tensors(folder, {"model.layers.2.eh_proj.weight": torch.randn(128, 256)})
    path = Path(folder, "config.json")
    settings = {k: v for k, v in json.loads(path.read_text()).items() if "mtp" not in k}
    settings |= {"num_hidden_layers": 2, "num_nextn_predict_layers": int(declares_mtp)}
    path.write_text(json.dumps(settings))
    return {key: tensor for key, tensor in tensors_of(folder).items() if ".layers.2." in key}


@pytest.mark.parametrize("declares_mtp", [False, True])
def test_an_mtp_layer_after_any_layer(command, declares_mtp):
    extra = write_glm("original", declares_mtp)
    stock = transformers.AutoModelForCausalLM.from_pretrained("original")
    assert torch.equal(logits(mx.load("original")), logits(stock))
    assert command("quantize", "original", "-o", "a", "--recipe", "mxfp4_moe")[0] == 0
    assert_holds("a", extra)
    ignore = json.loads(Path("a/config.json").read_text())["quantization_config"]["ignore"]
    assert "model.layers.2.eh_proj" in ignore
    assert r"re:model\.layers\.2\.mlp\.experts\.\d+\.(up_proj)$" in ignore


def test_a_quantized_mtp_layer_keeps_its_values(command, tmp_path):
    write_deepseek(tmp_path, 128)
    for folder in ("published", "plain"):
        path = Path(folder, "config.json")
        changes = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert command("convert", "published", "-o", "a")[0] == 0
    assert command("convert", "a", "-o", "b", "--dequantize")[0] == 0
    plain = tensors_of("plain")
    assert_holds("b", {k: v.bfloat16() for k, v in plain.items() if ".1." in k and "_proj" in k})


def test_a_module_beside_the_model_is_carried_with_a_warning(command):
    mx.save(blocky("llama"), "original", tokenizer=trained_tokenizer())
    extra = add_tensors("original", {"v_head.summary.weight": torch.randn(1, 128)})
    status, _, err = command("quantize", "original", "-o", "a", "--recipe", "mxfp4")
    assert status == 0 and "does not use v_head.summary.weight" in err
    assert_holds("a", extra)
    assert "GGUF has no place for 1 tensors" in command("convert", "a", "-o", "a.gguf")[2]


@pytest.mark.parametrize(
    "key",
    ["model.layers.2.mlp.up_proj.weight", "model.layers.0.self_attn.q_norm.weight", "lm_head.bias"],
)
def test_a_tensor_that_would_change_the_logits_is_refused(key):
    tiny("llama").save_pretrained("original")
    add_tensors("original", {key: torch.ones(3)})
    with pytest.raises(ValueError, match="has no place for"):
        mx.load("original")


def test_saving_over_the_source_again_and_again_keeps_them():
    extra = write_glm("model", True)
    model = mx.load("model", "mxfp4_moe")
    for _ in range(2):
        mx.save(model, "model", force=True)
    assert_holds("model", extra)


def test_saving_says_when_they_are_out_of_reach():
    write_glm("model", True)
    model = mx.load("model", "mxfp4_moe")
    moved = pickle.loads(pickle.dumps(model))
    Path("model/model.safetensors").write_bytes(b"")
    for name, own in (("a", model), ("b", moved)):
        with pytest.warns(match=r"does not run \(model\.layers\.2\) are not saved"):
            mx.save(own, name)
        assert_same_logits(mx.load(name), model)


@pytest.mark.filterwarnings("ignore:.*stay unquantized")
def test_keys_keep_a_prefix_before_the_whole_text_model(command):
    text = tiny("llama").config.to_dict() | {"model_type": "llama4_text", "head_dim": 32}
    text |= {"intermediate_size_mlp": 64, "num_local_experts": 2, "tie_word_embeddings": False}
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
    vision |= dict.fromkeys(
        ("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32
    )
    config = transformers.AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("original")
    assert command("convert", "original", "-o", "a")[0] == 0
    torch.testing.assert_close(tensors_of("a"), tensors_of("original"), rtol=0, atol=0)


def test_a_change_of_mode_loses_nothing_and_their_only_copy_is_kept():
    extra = write_glm("model", True)
    model = mx.load("model", "mxfp4_moe")
    Path("model/model.safetensors").chmod(0o400)
    mx.save(model, "a")
    assert_holds("a", extra)
    with pytest.raises(ValueError, match="would be lost"):
        mx.save(pickle.loads(pickle.dumps(model)), "model", force=True)
