import copy
import math

import pytest
import torch
from oracle import ALL
from tiny_models import ARCHITECTURES, MOE, assert_same_logits, logits, tiny, twin
from torch import nn

import microscale as mx


def formats(model):
    return {
        name: module.tensor.format
        for name, module in model.named_modules()
        if hasattr(module, "tensor")
    }


@pytest.mark.parametrize("architecture", MOE)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2"])
def test_moe_recipes_match_transformers_on_dequantized_weights(architecture, format):
    model = tiny(architecture)
    expected, original = twin(model, format, "mxint8", "mxint8"), logits(model)
    assert mx.quantize_model(model, f"{format}_moe") is model
    assert_same_logits(model, expected)
    assert (logits(model) - original).abs().max() > 0.05
    assert not any(parameter.ndim == 3 for parameter in model.parameters())

    prompt, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), expected.generate(prompt, **options))


@pytest.mark.parametrize(
    ("architecture", "format"),
    [*((name, "mxfp6") for name in ARCHITECTURES), *(("mixtral", format) for format in ALL)],
)
def test_a_formats_name_leaves_the_embeddings_alone(architecture, format):
    model = tiny(architecture)
    expected = twin(model, format, format)
    assert_same_logits(mx.quantize_model(model, format.upper()), expected)


def test_gpt_oss_keeps_its_own_limit():
    model = tiny("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.experts.limit = 0.5
    expected = twin(model, "mxfp8")
    assert_same_logits(mx.quantize_model(model, mx.Recipe(experts="mxfp8")), expected)


def test_the_gate_follows_the_configuration():
    model = tiny("mixtral", hidden_act="gelu")
    expected = twin(model, "mxfp8")
    assert_same_logits(mx.quantize_model(model, mx.Recipe(experts="mxfp8")), expected)


def test_a_linear_router_is_never_quantized():
    model = tiny("mixtral")
    model.model.layers[0].mlp.gate = nn.Linear(96, 12)
    mx.quantize_model(model, mx.Recipe(overrides={"*": "mxfp4"}))
    assert type(model.model.layers[0].mlp.gate) is nn.Linear


def test_the_model_stays_packed_and_tied():
    model = tiny("granitemoe", hidden_size=128, intermediate_size=64, vocab_size=128).bfloat16()
    experts = sum(p.numel() for p in model.parameters() if p.ndim == 3)
    mx.quantize_model(model, "mxfp4_moe").tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    others = (128 * 128 + 2 * 3 * 128 * 128) * 33 // 32
    unpacked = sum(p.nbytes for p in model.parameters())
    total = experts * 17 // 32 + others + unpacked
    assert model.get_memory_footprint() == pytest.approx(total, abs=256)  # and the rotary buffers

    text = mx.summary(model)
    assert f"{total / 1e3:.1f} kB, 99.4% of weights packed; kernels: cpu " in text
    assert text.splitlines()[2].split() == [
        "experts",
        "mxfp4",
        "4",
        f"{experts:,}",
        "313.3",
        "kB",
        "4.25",
    ]
    with mx.use_backend("reference"):
        assert "kernels: reference" in mx.summary(model)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_b128"])
def test_casting_and_copying_leave_the_packed_state_alone(format):
    model = mx.quantize_model(tiny("granitemoe"), mx.Recipe(format, format, format))
    packed = {
        k: v for k, v in model.state_dict().items() if k.endswith(("codes", "scale", "scales"))
    }
    other = copy.deepcopy(model)
    assert torch.equal(logits(other), logits(model))
    assert logits(other.to(torch.bfloat16)).dtype == torch.bfloat16
    state = other.half().state_dict()
    assert all(torch.equal(state[key], value) for key, value in packed.items())
    assert {b.device.type for b in other.to("meta").buffers()} == {"meta"}


def test_a_state_dict_holds_every_packed_weight():
    model, other = (mx.quantize_model(tiny("gpt_oss"), "nvfp4_moe") for _ in range(2))
    other.load_state_dict(model.state_dict())
    assert torch.equal(logits(other), logits(model))
    e2m3, e3m2 = (mx.quantize_model(tiny("llama"), name) for name in ("mxfp6", "mxfp6_e3m2"))
    with pytest.raises(RuntimeError, match=r"it is mxfp6_e2m3, .* the model's is mxfp6_e3m2"):
        e3m2.load_state_dict(e2m3.state_dict())
    wide, narrow = (mx.quantize_model(nn.Sequential(nn.Linear(k, 8)), "mxfp4") for k in (60, 40))
    with pytest.raises(RuntimeError, match=r"\[8, 60\].*\[8, 40\]"):
        narrow.load_state_dict(wide.state_dict())
    for part in (model, model.base_model):
        with pytest.raises(NotImplementedError, match="random weights"):
            part.save_pretrained("unused")


def test_the_last_matching_override_wins():
    overrides = {"*.layers.0.*": "mxfp6", "*.q_proj": "mxfp8", "*.1.*.o_proj.weight": None}
    found = formats(
        mx.quantize_model(tiny("mixtral"), mx.Recipe("mxfp4", "mxint8", overrides=overrides))
    )
    assert found["model.layers.0.mlp.experts.down_proj"] == "mxfp6_e2m3"
    assert found["model.layers.1.mlp.experts.down_proj"] == "mxfp4"
    assert found["model.layers.0.self_attn.q_proj.weight"] == "mxfp8_e4m3"
    assert found["model.layers.1.self_attn.k_proj.weight"] == "mxint8"
    assert "model.layers.1.self_attn.o_proj.weight" not in found


def test_the_scale_rule_and_activation_format_reach_the_layers():
    model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(3, 64)
    w = mx.quantize(model[0].weight, "mxfp4", "ceil")
    expected = mx.linear(x, w, model[0].bias, activation_format="mxfp6")
    mx.quantize_model(
        model, mx.Recipe(linear="mxfp4", scale_rule="ceil"), activation_format="mxfp6"
    )
    assert torch.equal(model(x), expected)


def test_gradients_pass_through_a_packed_model():
    model = tiny("olmoe")
    expected, ids = twin(model, "mxfp4", "mxfp4"), torch.arange(3, 12)[None]
    for each in (mx.quantize_model(model, "mxfp4"), expected):
        each(ids, labels=ids).loss.backward()
    wanted = dict(expected.named_parameters())
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter.grad, wanted[name].grad, rtol=1e-3, atol=1e-5)


def test_a_layer_that_is_skipped_is_reported():
    model = tiny("llama", tie_word_embeddings=True)
    model.model.embed_tokens.max_norm = 1.0
    with pytest.warns(UserWarning, match="stay unquantized.*Embedding"):
        mx.quantize_model(model, mx.Recipe(None, "mxfp8", "mxfp8"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("architecture", "recipe", "message"),
    [
        ("llama", "mxfp4_moe", "no fused experts; the recipe 'mxfp4' would"),
        ("llama", mx.Recipe(), r"matches nothing.*Recipe\(embeddings='mxfp4', linear='mxfp4'\)"),
        (
            "mixtral",
            mx.Recipe("mxfp4", overrides={"*.layers.9.*": "mxfp8"}),
            r"layers\.9.*matches no",
        ),
        ("mixtral", mx.Recipe("mxfp4", overrides={"*.down_proj": None}), "but not down_proj"),
    ],
)
def test_recipes_that_do_not_fit(architecture, recipe, message):
    with pytest.raises(ValueError, match=message):
        mx.quantize_model(tiny(architecture), recipe)


def test_a_nan_is_refused_and_the_model_is_left_whole():
    model = tiny("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = math.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds a NaN"):
        mx.quantize_model(model, "mxfp4")
    assert formats(model) == {}


def test_a_packed_model_is_not_quantized_again():
    with pytest.raises(ValueError, match="packed already"):
        mx.quantize_model(mx.quantize_model(tiny("llama"), "mxfp8"), "mxfp4")


def test_routers_of_experts_that_are_not_fused():
    experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
    block = nn.ModuleDict({"chooser": nn.Linear(64, 4), "experts": experts})
    assert sorted(formats(mx.quantize_model(block, "mxfp4"))) == [
        f"experts.{i}.weight" for i in range(4)
    ]
    model = mx.quantize_model(tiny("jetmoe", kv_channels=24), mx.Recipe(None, "mxfp4", "mxfp4"))
    assert not any("router" in name for name in formats(model))


def test_hooks_survive_and_adapters_are_refused():
    model = nn.Sequential(nn.Linear(32, 8))
    handle = model[0].register_forward_hook(lambda module, inputs, output: output * 0)
    assert not mx.quantize_model(model, "mxfp4")(torch.ones(32)).any()
    handle.remove()
    assert model(torch.ones(32)).any()

    model = tiny("llama")
    model.peft_config = {}
    with pytest.raises(ValueError, match="pack first"):
        mx.quantize_model(model, "mxfp4")


def test_packing_in_inference_mode_and_casting_to_float64():
    model = nn.Sequential(nn.Linear(32, 8))
    with torch.inference_mode():
        mx.quantize_model(model, "mxfp4")
    model(torch.ones(32)).sum().backward()
    assert torch.equal(model[0].bias.grad, torch.ones(8))
    with pytest.raises(TypeError, match=r"packed model's dtype is torch\.float64"):
        model.double()
