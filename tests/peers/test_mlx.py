"""Folders that mlx-lm converts, against its own logits."""

import json

import mlx.core
import mlx_lm.utils
import numpy as np
import pytest
import torch
import zoo
from published import assert_near_logits, load_and_save, write_gpt_oss
from tiny_models import add_tokenizer

import microscale as mx
from microscale.checkpoints.folders.mlx import MODEL_TYPES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
mlx.core.disable_compile()  # On a CPU it would start a C++ compiler for each activation.


# mlx-lm's granitemoe wants widths that are multiples of 64, and its mistral has no window.
SIZES = {"granitemoe": {"intermediate_size": 192}, "mistral": {"sliding_window": None}}


def as_published(config):
    """Adds the settings that publishers' configs have, and mlx-lm reads, but transformers omits."""
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    older = {
        "rope_theta": rope.get("rope_theta"),
        "rope_scaling": rope if "rope_type" in rope and rope["rope_type"] != "default" else {},
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "num_experts": text.get("num_local_experts"),
        "head_dim": 32,
        "full_attention_interval": 2,
    }
    text |= {key: value for key, value in older.items() if value and key not in text}
    if "rope_theta" in rope:
        text.setdefault("rope_scaling", None)
    if config["model_type"] == "gpt_oss":  # mlx-lm always rounds the ends of YaRN's ramp.
        rope["truncate"] = True
    if config["model_type"] == "minimax_m2":
        config |= {"rotary_dim": 32, "shared_intermediate_size": 0}
    if config["model_type"] == "deepseek_v2":
        config["rope_scaling"] = {"type": "yarn", "factor": 1.0}
    if wide := text.pop("per_layer_config", {}).get("1"):
        text["global_head_dim"] = wide["head_dim"]
        text["num_global_key_value_heads"] = wide["num_key_value_heads"]
    return config | {"vocab_size": text["vocab_size"]}


def publish(model_type, root):
    source = root / "published"
    if model_type == "gpt_oss":  # mlx-lm takes its experts only as OpenAI publishes them.
        write_gpt_oss(root)
    else:
        built = "deepseek_v3" if model_type == "kimi_k2" else model_type
        model = zoo.build(built, **SIZES.get(model_type, {}))
        model.save_pretrained(source, save_original_format=model_type != "qwen3_5_moe")
    add_tokenizer(source)
    config = json.loads((source / "config.json").read_text()) | {"model_type": model_type}
    (source / "config.json").write_text(json.dumps(as_published(config)))
    return source


def convert(model_type, root, mode="mxfp4", **options):
    source, folder = publish(model_type, root), root / "converted"
    mlx_lm.convert(str(source), str(folder), quantize=True, q_mode=mode, **options)
    return folder


def their_logits(folder):
    model, config = mlx_lm.utils.load_model(folder)
    if "gemma" in config["model_type"]:  # It would scale packed embeddings in bfloat16.
        model = mlx_lm.utils.dequantize_model(model)
        model.set_dtype(mlx.core.float32)
    return torch.from_numpy(np.array(model(mlx.core.arange(3, 25).reshape(2, 11))))


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name != "granitemoe"])
def test_each_architecture(tmp_path, model_type):
    folder = convert(model_type, tmp_path)
    assert_near_logits(load_and_save(folder, {"mxfp4"}), their_logits(folder))


def test_granite(tmp_path):
    """mlx-lm leaves its down matrices in affine int8, unless it is told otherwise."""
    folder = convert("granitemoe", tmp_path / "default")
    with pytest.warns(match="affine mode, .* are expanded"):
        assert_near_logits(mx.load(folder), their_logits(folder))
    folder = convert("granitemoe", tmp_path, quant_predicate=lambda path, _: "router" not in path)
    assert_near_logits(load_and_save(folder, {"mxfp4"}), their_logits(folder))


def test_nvfp4_experts_with_global_scales(tmp_path):
    """MLX multiplies these only on a GPU, so its dequantizer gives the expected values."""
    model, config = mlx_lm.utils.load_model(publish("mixtral", tmp_path))
    model, config = mlx_lm.utils.quantize_model(model, config, 16, 4, "nvfp4", global_scale=True)
    mlx_lm.utils.save_model(tmp_path / "converted", model)
    mlx_lm.utils.save_config(config, tmp_path / "converted/config.json")
    ours = load_and_save(tmp_path / "converted", {"nvfp4"}).model.layers[1].mlp.experts.down_proj
    theirs = model.layers[1].block_sparse_moe.switch_mlp.down_proj
    for e, values in enumerate(mx.dequantize(ours.tensor)):
        options = {"global_scale": theirs.global_scale[e], "dtype": mlx.core.float32}
        expected = mlx.core.dequantize(theirs.weight[e], theirs.scales[e], mode="nvfp4", **options)
        torch.testing.assert_close(values, torch.from_numpy(np.array(expected)), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("mode", "format"), [("mxfp8", "mxfp8_e4m3"), ("nvfp4", "nvfp4")])
def test_each_mode(tmp_path, mode, format):
    folder = convert("mixtral", tmp_path, mode)
    assert_near_logits(load_and_save(folder, {format}), their_logits(folder))


def test_modules_with_settings_of_their_own(tmp_path):
    bits = iter([2, 3, 4, 5, 6, 8, 4, 8])

    def settings(path, module):
        if "self_attn" in path:
            return {"mode": "affine", "bits": next(bits), "group_size": 64}
        return {"mode": "mxfp8", "bits": 8, "group_size": 32} if path == "lm_head" else True

    folder = convert("gpt_oss", tmp_path, quant_predicate=settings)
    with pytest.warns(match="8 layers .* affine mode, .* are expanded"):
        model = load_and_save(folder, {"mxfp4", "mxfp8_e4m3"})
    assert_near_logits(model, their_logits(folder))


def test_affine_experts_are_refused(tmp_path):
    with pytest.raises(ValueError, match="mode 'affine'"):
        mx.load(convert("qwen3_moe", tmp_path, "affine", q_group_size=32))
