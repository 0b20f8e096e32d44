"""What the receivers get, decoded here with PyTorch's own float8 and a table of E2M1."""

import pytest
import safetensors.torch
import torch
from tiny_models import assert_same_weights, blocky, tiny

import microscale as mx
from microscale import rollout

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
UP = "model.layers.0.mlp.experts.2.up_proj.weight"


def published(model, folder):
    model.save_pretrained(folder)
    return safetensors.torch.load_file(folder / "model.safetensors")


def sent(model, *arguments, **options):
    named = model.named_parameters()
    return dict(rollout.quantize_weights(named, model.config, *arguments, **options))


def nibbles(packed):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    return torch.cat([E2M1, -E2M1])[codes]


def powers(scales):
    assert scales.dtype == torch.uint8
    return torch.exp2(scales - 127.0).repeat_interleave(32, 1)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mixtral", "qwen2_moe", "llama"])
@pytest.mark.parametrize(
    ("target", "suffix", "rule"),
    [("vllm", "_scale", "rceil"), ("sglang", "_scale_inv", "rceil"), ("ascend", "_scale", "floor")],
)
def test_mxfp8_has_the_published_names(architecture, target, suffix, rule, tmp_path):
    model = blocky(architecture)
    stream = sent(model, "mxfp8", target)
    for name, weight in published(model, tmp_path).items():
        if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            codes, scales = stream.pop(name), stream.pop(name + suffix)
            assert codes.dtype == torch.float8_e4m3fn
            expected = mx.dequantize(mx.quantize(weight, "mxfp8", rule))
            assert torch.equal(codes.float() * powers(scales), expected)
        else:  # routers too, whose `gate` is no `gate_proj`
            assert torch.equal(stream.pop(name), weight)
    assert not stream


def test_the_stream_has_the_bytes_of_a_saved_checkpoint(tmp_path):
    model = blocky("qwen3_moe")
    stream = sent(model, "mxfp4")
    mx.save(mx.quantize_model(model, "mxfp4"), tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(stream, saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "format", "codes"),
    [
        ("qwen3_moe", "mxfp4", "weight"),
        ("mixtral", "mxfp4", "weight"),
        ("qwen2_moe", "mxfp4", "weight"),
        ("granitemoe", "mxfp4", "weight_packed"),
        ("qwen3_moe", "nvfp4", "weight_packed"),
    ],
)
def test_sglang_gets_the_names_that_its_experts_register(architecture, format, codes):
    """Its loaders put `w13_` or `w2_` before a name's last part, and skip what they lack."""
    model = blocky(architecture)
    stream = sent(model, format, "sglang")
    registered = {codes, "weight_scale"} | ({"weight_global_scale"} if format == "nvfp4" else set())
    assert {name.split(".")[-1] for name in stream if ".experts." in name} == registered
    linear = [name for name in stream if name.endswith("_proj.weight") and ".experts." not in name]
    assert not linear and "model.layers.0.self_attn.q_proj.weight_packed" in stream
    for_vllm = sent(model, format, "vllm")
    for ours, theirs in zip(stream.values(), for_vllm.values(), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def test_block_fp8_and_nvfp4(tmp_path):
    model = blocky("qwen3_moe")
    weight = published(model, tmp_path)[UP]
    stream = sent(model, "fp8_b128")
    assert stream[UP + "_scale_inv"].shape == (1, 1)
    assert (stream[UP].float() * stream[UP + "_scale_inv"] - weight).norm() < 0.03 * weight.norm()

    stream = sent(model, "nvfp4")
    scales = stream[UP + "_scale"].float().repeat_interleave(16, 1) / stream[UP + "_global_scale"]
    assert (nibbles(stream[UP + "_packed"]) * scales - weight).norm() < 0.1 * weight.norm()
    query = "model.layers.1.self_attn.q_proj.weight"
    for one, other in ((UP, UP.replace("up_", "gate_")), (query, query.replace("q_", "v_"))):
        assert stream[one + "_global_scale"] == stream[other + "_global_scale"]


def test_ascend_gets_one_scale_for_each_block_and_a_description_of_every_tensor():
    model = tiny("qwen3_moe")
    stream = sent(model, "mxfp8", "ascend")
    assert stream[UP].shape == (40, 96) and stream[UP + "_scale"].shape == (40, 3)
    description = rollout.ascend_description(model.config)
    for name, tensor in stream.items():
        assert description[name] == ("FLOAT" if tensor.dtype == torch.float32 else "W8A8_MXFP8")
    assert rollout.ascend_description(blocky("qwen3_moe").config, "mxfp4")[UP] == "W4A8_MXFP"


@pytest.mark.parametrize("padding", [0, 1])
def test_an_engine_takes_ascends_scales_padded_or_not(padding):
    model = blocky("llama", hidden_size=96)
    stream = sent(model, "mxfp8", "ascend")
    odd = [name for name in stream if name.endswith("_scale") and stream[name].shape[1] == 3]
    stream |= {name: torch.nn.functional.pad(stream[name], (0, padding)) for name in odd}
    engine = rollout.Engine(blocky("llama", hidden_size=96))
    engine.update_weights(stream)
    floor = mx.Recipe(experts=None, linear="mxfp8", scale_rule="floor")
    assert odd
    assert_same_weights(engine.model, mx.quantize_model(model, floor))


def test_tensors_are_read_only_as_they_are_asked_for():
    model, read = blocky("llama"), []
    named = ((read.append(name) or name, weight) for name, weight in model.named_parameters())
    stream = rollout.quantize_weights(named, model.config)
    assert not read
    next(stream), next(stream)
    assert len(read) == 2


def test_a_layers_experts_need_one_format():
    recipe = mx.Recipe(experts="mxfp4", overrides={"*.down_proj": "mxfp8"})
    with pytest.raises(ValueError, match="give them one format"):
        rollout.quantize_weights([], blocky("qwen3_moe").config, recipe)


def test_a_part_of_the_model_must_be_declared():
    model = blocky("llama")
    bucket = list(model.named_parameters())[:2]
    with pytest.raises(ValueError, match=r"lack model\.layers\.0\.self_attn\.k_proj"):
        list(rollout.quantize_weights(bucket, model.config))
    assert len(list(rollout.quantize_weights(bucket, model.config, partial=True))) == 3


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.gate_up_proj", "lm_head.weight"])
def test_an_infinity_is_never_passed_on(name):
    model = blocky("qwen3_moe")
    model.get_parameter(name).data[1, 5] = torch.inf
    with pytest.raises(ValueError, match=name):
        sent(model)


@pytest.mark.parametrize(
    ("recipe", "target", "message"),
    [
        ("mxfp6", "vllm", "would be mxfp6_e2m3, but vllm takes"),
        ("mxfp8", "tgi", "unknown target"),
        (mx.Recipe(embeddings="mxfp8"), "vllm", "cannot load model.embed_tokens"),
        (mx.Recipe(linear="mxfp8", overrides={"*.k_proj": None}), "sglang", "joins"),
    ],
)
def test_what_a_receiver_cannot_load_is_refused_at_once(recipe, target, message):
    with pytest.raises(ValueError, match=message):
        rollout.quantize_weights([], blocky("llama").config, recipe, target)
