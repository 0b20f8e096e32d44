"""The GGUF architectures beyond the Llama shape. tests/peers runs them in the real llama.cpp."""

import numpy as np
import pytest
import torch
import zoo
from gguf_variants import (
    F32,
    FAMILIES,
    FULL,
    SLIDING,
    TOKENIZER,
    YARN,
    adding,
    family,
    fusing_qkv,
    retyped,
    rewrite,
    yarn,
)
from tiny_models import assert_same_weights, values_of

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp builds")


def save(model, path):
    mx.save(model, path, tokenizer=TOKENIZER)
    return path


def assert_close(model, other):
    torch.testing.assert_close(zoo.logits(model), zoo.logits(other), rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipe", [None, "mxfp4_moe"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_value_comes_back(tmp_path, name, recipe):
    model = mx.quantize_model(family(name), recipe) if recipe else family(name)
    loaded = mx.load(save(model, tmp_path / "a.gguf"))
    assert type(loaded) is type(model)
    assert_same_weights(loaded, model)
    assert torch.equal(zoo.logits(loaded), zoo.logits(model))


@pytest.mark.parametrize(
    ("name", "recipe", "changes"),
    [
        ("deepseek_v3", "nvfp4", {}),  # llama.cpp applies no global scale in latent attention.
        ("gemma4_text", "nvfp4", {}),  # The global scale shares a tensor with per_expert_scale.
        ("qwen3_5_moe_text", "nvfp4", {}),
        ("qwen3_5_moe_text", "mxfp6", {"linear_key_head_dim": 16, "linear_value_head_dim": 16}),
        ("qwen3_5_moe_text", "fp8_g128", {}),
    ],
)
def test_blocks_that_move_or_break_keep_their_values(tmp_path, name, recipe, changes):
    model = mx.quantize_model(family(name, **changes), recipe)
    (values, formats), loaded = values_of(model), mx.load(save(model, tmp_path / "a.gguf"))
    torch.testing.assert_close(values_of(loaded)[0], values, rtol=0, atol=0)
    if recipe != "fp8_g128":
        lost = formats.keys() - values_of(loaded)[1].keys()
        assert all(name == "deepseek_v3" and "self_attn" in key for key in lost)


def test_gemmas_two_scales_are_one_without_our_record(tmp_path):
    model = mx.quantize_model(family("gemma4_text"), "nvfp4_moe")
    assert_close(mx.load(rewrite(save(model, tmp_path / "a.gguf"), tmp_path / "b.gguf")), model)


def test_an_edited_norm_wins_over_our_record(tmp_path):
    def change(name, data, kind):
        return [(name, np.full_like(data, 1.5) if name == "output_norm.weight" else data, kind)]

    path = save(family("qwen3_5_moe_text"), tmp_path / "a.gguf")
    assert (mx.load(rewrite(path, tmp_path / "b.gguf", change, ())).model.norm.weight == 0.5).all()


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_a_vision_language_folder_gives_its_text_model(tmp_path, command, name):
    model = family(name).bfloat16()
    model.save_pretrained(tmp_path / "whole"), TOKENIZER.save_pretrained(tmp_path / "whole")
    arguments = ("quantize", tmp_path / "whole", "--recipe", "mxfp4_moe", "-o", tmp_path / "a.gguf")
    status, _, err = command(*arguments)
    assert status == 0 and "towers are left out" in err and "model.vis" in err
    loaded, whole = mx.load(tmp_path / "a.gguf"), mx.load(tmp_path / "whole", "mxfp4_moe")
    assert loaded.config.model_type == f"{name}_text"
    assert torch.equal(zoo.logits(loaded), zoo.logits(whole))


def fusing_gate_up():
    held = {}

    def change(name, data, kind):
        if "ffn_gate_exps" in name:
            held["gate"] = data
            return []
        if "ffn_up_exps" in name:
            return [(name.replace("up", "gate_up"), np.concatenate([held["gate"], data], 1), kind)]
        return [(name, data, kind)]

    return change


def shared_gate_as_a_row():
    return lambda name, data, kind: [(name, data[None] if "inp_shexp" in name else data, kind)]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_5_moe_text", fusing_qkv),
        ("gemma4_text", fusing_gate_up),
        ("qwen2_moe", shared_gate_as_a_row),
    ],
)
def test_tensors_as_llama_cpps_converter_writes_them(tmp_path, name, change):
    model = mx.quantize_model(family(name), "mxfp4")
    path = rewrite(save(model, tmp_path / "a.gguf"), tmp_path / "b.gguf", change(), ())
    assert_same_weights(mx.load(path), model)


def test_multi_token_prediction_is_left_out_with_a_warning(tmp_path):
    model = family("glm4_moe")
    more = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    change = adding({f"blk.2.{name}.weight": [1] * 128 for name in ("attn_norm", "nextn.enorm")})
    path = rewrite(save(model, tmp_path / "a.gguf"), tmp_path / "b.gguf", change, more, more)
    with pytest.warns(match="2 tensors .* multi-token prediction"):
        assert_same_weights(mx.load(path), model)


def test_an_old_file_with_kv_b_in_one_piece(tmp_path):
    model = family("deepseek_v2")

    def change(name, data, kind):
        if "attn_k_b" in name:
            weight = model.model.layers[int(name.split(".")[1])].self_attn.kv_b_proj.weight
            return [(name.replace("k_b", "kv_b"), weight.detach().numpy(), F32)]
        return [] if "attn_v_b" in name else [(name, data, kind)]

    sizes = {"key_length": 80, "value_length": 32, "head_count_kv": 4}
    more = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    drop = [*more, "deepseek2.expert_gating_func", "microscale."]
    path = rewrite(save(model, tmp_path / "a.gguf"), tmp_path / "b.gguf", change, drop, more)
    assert_close(mx.load(path), model)


def test_a_quantized_k_b_is_expanded_exactly(tmp_path):
    source = save(family("deepseek_v3").bfloat16(), tmp_path / "a.gguf")
    path, values = retyped(source, tmp_path / "b.gguf", {"attn_": "Q8_0"}, drop=())
    with pytest.warns(match=r"4 tensors .*\(4 Q8_0\)"):
        weight = mx.load(path).model.layers[1].self_attn.kv_b_proj.weight.view(4, 96, 128)
    assert torch.equal(weight[:, :64], values["blk.1.attn_k_b.weight"].mT)
    assert torch.equal(weight[:, 64:], values["blk.1.attn_v_b.weight"])


GROUPS = {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
GEMMA_ROPE = {SLIDING: {"rope_type": "default", "rope_theta": 1e4}}
GEMMA_ROPE[FULL] = {"rope_type": "proportional", "rope_theta": 1e6, "factor": 2.0}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 6]}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek_v2", GROUPS, "topk_method"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("deepseek_v3", {"num_hidden_layers": 26}, "q_lora_rank"),
        ("deepseek_v3", {"rope_parameters": YARN | {"rope_theta": 1e4}}, "rope_parameters"),
        ("deepseek_v3", {"rope_parameters": yarn(1.0) | {"mscale": 0.5}}, "rope_parameters"),
        ("deepseek_v3", {"rope_parameters": yarn(1.0, beta_slow=0.01)}, "rope_parameters"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5_moe_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("qwen3_5_moe_text", {"rope_parameters": MROPE}, "dimension_sections"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "cannot express"),
        ("gemma4_text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4_text", {"rope_parameters": GEMMA_ROPE}, "rope_parameters"),
        (
            "gemma4_text",
            {"layer_types": [FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2},
            "shared_kv_layers",
        ),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        save(family(name, **changes), tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "deepseek2.expert_group_count", 2),
        ("deepseek_v2", "deepseek2.expert_weights_norm", True),
        ("deepseek_v3", "deepseek2.expert_gating_func", 4),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1),
        ("deepseek_v3", "deepseek2.rope.scaling.yarn_log_multiplier", 0.0),
        ("glm4_moe", "glm4moe.expert_gating_func", 1),
        ("qwen3_5_moe_text", "qwen35moe.ssm.inner_size", 64),
        ("gemma4_text", "gemma4.rope.dimension_count_swa", 16),
    ],
)
def test_a_key_that_transformers_cannot_follow_is_refused(tmp_path, name, key, value):
    source = save(family(name), tmp_path / "a.gguf")
    with pytest.raises(ValueError, match=key):
        mx.load(rewrite(source, tmp_path / "b.gguf", drop=[key], more={key: value}))
