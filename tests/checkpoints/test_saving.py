"""Folders: what we save comes back."""

import copy
import itertools
import json
from pathlib import Path

import pytest
import torch
import transformers
from oracle import ALL
from safetensors.torch import load_file, save_file
from tiny_models import (
    ARCHITECTURES,
    MOE,
    assert_same_weights,
    blocky,
    logits,
    tiny,
    trained_tokenizer,
    values_of,
)

import microscale as mx
from microscale.checkpoints import raw_files
from microscale.checkpoints.folders import shards

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")


def settings_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("build", [tiny, blocky])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_comes_back(tmp_path, architecture, build):
    recipe = "mxfp4_moe" if architecture in MOE else mx.Recipe(None, "mxfp4", "mxint8")
    model = build(architecture)
    for parameter in model.parameters():  # as loading does, this leaves rotary frequencies wide
        parameter.data = parameter.data.bfloat16()
    mx.quantize_model(model, recipe, activation_format="mxint8")
    model.generation_config.eos_token_id = [2, 9]
    mx.save(model, tmp_path / "out")
    loaded = mx.load(tmp_path / "out")
    assert_same_weights(loaded, model)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generation_config.eos_token_id == [2, 9]
    assert mx.summary(loaded) == mx.summary(model)
    if build is blocky and architecture != "gpt_oss":
        assert settings_of(tmp_path / "out")["quant_method"] == "compressed-tensors"


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("format", ALL)
def test_every_format_keeps_its_bytes(tmp_path, format, embeddings):
    model = mx.quantize_model(
        blocky("mixtral"), mx.Recipe(format, format, [None, format][embeddings])
    )
    mx.save(model, tmp_path)
    loaded = mx.load(tmp_path)
    assert_same_weights(loaded, model)
    ours, theirs = model.model.layers.state_dict(), loaded.model.layers.state_dict()
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    is_expressible = format in ("mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "mxint8") or (
        format == "nvfp4" and not embeddings
    )
    method = "compressed-tensors" if is_expressible else "microscale"
    assert settings_of(tmp_path)["quant_method"] == method


@pytest.mark.parametrize("architecture", ["mixtral", "granitemoe", "gpt_oss", "qwen3_moe"])
def test_a_plain_model_is_saved_as_transformers_would(tmp_path, architecture):
    model = tiny(architecture)
    mx.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (
        load_file(tmp_path / f"{name}/model.safetensors") for name in ("ours", "theirs")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_shards_the_record_and_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 50_000)
    blocky("olmoe").save_pretrained(tmp_path / "original")
    trained_tokenizer().save_pretrained(tmp_path / "original")
    overrides = {"*.layers.1.*": "mxfp6", "*.layers.1.*.q_proj": None}
    model = mx.load(tmp_path / "original", mx.Recipe("mxfp4", "mxint8", overrides=overrides))
    mx.save(model, tmp_path / "first")
    mx.save(mx.load(tmp_path / "first"), tmp_path / "second")

    assert len(list((tmp_path / "second").glob("model-*-of-*.safetensors"))) > 3
    assert_same_weights(mx.load(tmp_path / "second"), model)
    record = settings_of(tmp_path / "second")["microscale"]
    assert record["version"] == 1
    assert record["recipe"]["overrides"] == [list(pair) for pair in overrides.items()]
    assert record["scale_rules"] == {"mxfp4": "even", "mxfp6_e2m3": "even", "mxint8": "rceil"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "second")
    assert tokenizer.chat_template == trained_tokenizer().chat_template


def test_a_recipe_adds_to_a_packed_model_but_never_quantizes_again(tmp_path):
    original = blocky("mixtral")
    original.save_pretrained(tmp_path / "original")
    mx.save(mx.quantize_model(original, mx.Recipe(experts="mxfp4")), tmp_path / "experts")
    whole = mx.load(tmp_path / "original", "mxfp4_moe")
    assert_same_weights(mx.load(tmp_path / "experts", "mxfp4_moe"), whole)
    with pytest.raises(ValueError, match=r"quantized already: .*gate_up_proj is mxfp4, not mxfp6"):
        mx.load(tmp_path / "experts", "mxfp6_moe")


def test_extreme_blocks_come_back(tmp_path):
    model = blocky("llama", tie_word_embeddings=False)
    with torch.no_grad():
        for weight in (model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight):
            weight[0], weight[1], weight[2] = 0, weight[1] * 2.0**-130, weight[2] * 2.0**120
    for index, format in enumerate(["mxint8", "mxfp8", "mxfp4"]):
        packed = mx.quantize_model(copy.deepcopy(model), mx.Recipe(None, format, format))
        for name in (f"{index}", f"{index}.gguf"):
            mx.save(packed, tmp_path / name, tokenizer=trained_tokenizer())
            assert_same_weights(mx.load(tmp_path / name), packed)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
@pytest.mark.parametrize(
    ("format", "part", "byte"),
    [("mxfp4", "scales", 255), ("nvfp4", "scales", 0xFF), ("mxfp8_e5m2", "codes", 0xFC)],
)
def test_a_nan_is_refused_by_name(tmp_path, name, format, part, byte):
    model = mx.quantize_model(blocky("llama"), format)
    state = model.state_dict()
    state[f"model.layers.1.mlp.up_proj.weight.{part}"][3, 1] = byte
    model.load_state_dict(state)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight holds a NaN"):
        mx.save(model, tmp_path / name, tokenizer=trained_tokenizer())
    assert not list(tmp_path.iterdir())


def test_what_is_not_the_plain_model_is_refused(tmp_path):
    model = mx.quantize_model(blocky("llama"), "mxfp4")
    with pytest.raises(TypeError, match="transformers causal language model"):
        mx.save(torch.nn.Sequential(model), tmp_path)
    with pytest.raises(ValueError, match="does not end in"):
        mx.save(model, tmp_path, packed=True)
    model.model.layers[0].adapter = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"holds model\.layers\.0\.adapter"):
        mx.save(model, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, key: t.pop(f"{key}_scale"), "lacks|no place for"),
        (lambda t, key: t.pop(f"{key}_packed"), r"lacks .*w2\.weight"),
        (lambda t, key: t.update({key: torch.ones(128, 64)}), "both as it is and quantized"),
        (lambda t, key: t.update({f"{key}_zero_point": torch.ones(1)}), "zero_point"),
        (lambda t, key: t.update({f"{key}_scale": t[f"{key}_scale"][1:]}), "do not make mxfp4"),
        (lambda t, key: t.update({f"{key}_scale": t[f"{key}_scale"].float()}), "is float32"),
        (lambda t, key: t["lm_head.weight"][0, :1].add_(2**-20), "recorded as mxint8"),
    ],
)
def test_every_stored_part_is_used_exactly_once(tmp_path, change, message):
    mx.save(mx.quantize_model(blocky("mixtral"), "mxfp4_moe"), tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["lm_head.weight"].float()
    change(tensors, "model.layers.1.block_sparse_moe.experts.2.w2.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        mx.load(tmp_path)


def test_a_later_format_version_is_refused(tmp_path):
    mx.save(mx.quantize_model(blocky("llama"), "mxfp4"), tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        mx.load(tmp_path)


VERSION_1 = Path(__file__).parent / "version_1"


@pytest.mark.parametrize("name", ["compressed", "native", "stock.gguf", "packed.gguf"])
def test_format_version_1_opens(name):
    """These files stand for what users have saved. Never write them again."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())[name]
    model = mx.load(VERSION_1 / name)
    assert sorted(values_of(model)[1].values()) == expected["formats"]
    assert "mxint8 activations" in mx.summary(model)
    for module in model.modules():
        vars(module)["activation_format"] = None  # rounding would magnify the last bits
    with torch.no_grad():
        found = model(torch.arange(3, 14)[None]).logits[0, -1, :64]
    torch.testing.assert_close(found, torch.tensor(expected["logits"]), rtol=0, atol=1e-4)


@pytest.fixture
def small():
    return mx.quantize_model(blocky("llama"), "mxfp4")


def test_named_chat_templates_pass_through_every_container(tmp_path, small):
    tokenizer = trained_tokenizer()
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    mx.save(small, tmp_path / "a", tokenizer=tokenizer)
    for source, target in [("a", "b.gguf"), ("b.gguf", "c"), ("c", "a")]:
        mx.save(mx.load(tmp_path / source), tmp_path / target, force=True)
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "a").chat_template
        == tokenizer.chat_template
    )


def test_values_that_gguf_holds_as_float32_are_not_rounded_on_loading(tmp_path):
    model = mx.quantize_model(blocky("llama").bfloat16(), "fp8_b128")
    mx.save(model, tmp_path / "a.gguf", tokenizer=trained_tokenizer())
    torch.testing.assert_close(
        values_of(mx.load(tmp_path / "a.gguf"))[0], values_of(model)[0], rtol=0, atol=0
    )


def test_loading_in_inference_mode_and_from_mapped_files(tmp_path, small, monkeypatch):
    monkeypatch.setattr(raw_files, "_SMALLEST_MAPPED", 1)
    mx.save(small, tmp_path)
    with torch.inference_mode():
        loaded = mx.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"")  # the model must not lean on its file
    assert torch.equal(logits(loaded), logits(small))


@pytest.mark.parametrize("architecture", ["olmo", "glm4_moe"])
def test_the_dtype_is_not_the_first_parameters(tmp_path, architecture):
    """Once packed, OLMo has no parameter left. GLM's first may be a router in float32."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    blocky(architecture, **experts).bfloat16().save_pretrained(tmp_path / "original")
    experts = "mxfp4" if architecture == "glm4_moe" else None
    model = mx.load(tmp_path / "original", mx.Recipe(experts, "mxfp4", "mxint8"))
    for parameter in itertools.islice(model.parameters(), 1):
        parameter.data = parameter.data.float()
    mx.save(model, tmp_path / "out")
    loaded = mx.load(tmp_path / "out")
    assert logits(loaded).dtype == torch.bfloat16
    assert len(mx.generate(loaded, [[5, 6]], 3, stop_token_ids=[]).token_ids[0]) == 3


def test_a_second_recipe_keeps_int4s_scales_from_engines_that_would_round_them(tmp_path):
    mx.save(mx.quantize_model(blocky("mixtral"), mx.Recipe(experts="int4_g32")), tmp_path / "a")
    mx.save(mx.load(tmp_path / "a", mx.Recipe(linear="mxint8")), tmp_path / "b")
    assert settings_of(tmp_path / "b")["quant_method"] == "microscale"


@torch.no_grad()
def test_float64_is_not_rounded_on_the_way_to_gguf(tmp_path):
    model = blocky("llama").double()
    model.model.norm.weight[0] = 1 + 2**-40
    with pytest.raises(ValueError, match=r"model\.norm\.weight is float64"):
        mx.save(model, tmp_path / "a.gguf", tokenizer=trained_tokenizer())


def test_a_global_scale_for_each_row_takes_our_own_layout(tmp_path):
    model = mx.quantize_model(blocky("llama"), "nvfp4")
    weight = model.model.layers[0].mlp.down_proj.weight
    q, by_row = weight.tensor, torch.rand(128, 1) + 1
    weight.replace(mx.QuantizedTensor("nvfp4", q.codes, q.scales, global_scale=by_row))
    with pytest.warns(match="microscale's own layout"):
        mx.save(model, tmp_path)
    assert_same_weights(mx.load(tmp_path), model)
