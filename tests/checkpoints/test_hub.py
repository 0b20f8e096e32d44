"""Loading by name, through the real huggingface_hub and a server of our own."""

import itertools
import json

import pytest
import transformers
from huggingface_hub import constants
from tiny_models import assert_same_logits, blocky, trained_tokenizer

import microscale as mx
from microscale import rollout

NAME = "someone/model"


def publish(hub, tmp_path, branch="main", model=None, **settings):
    model, folder = model or blocky("llama"), tmp_path / "published" / branch
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(folder, max_shard_size="400kB")
    trained_tokenizer().save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text("{}")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    hub.folders[NAME, branch] = folder
    return model


@pytest.mark.parametrize("outage", ["offline", 503])
def test_what_transformers_cached_loads_without_the_hub(hub, tmp_path, monkeypatch, outage):
    model = publish(hub, tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.fault = lambda method, path: 503
    loaded = mx.load(NAME)
    assert_same_logits(loaded, model)
    assert loaded.generation_config.eos_token_id == [2, 9]


@pytest.mark.parametrize("status", [429, 503])
def test_any_one_request_may_fail(hub, tmp_path, monkeypatch, status):
    model = publish(hub, tmp_path)
    mx.load(NAME)
    for moment in range(len(hub.requests)):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / str(moment)))
        steps = itertools.count(-moment)
        hub.fault = lambda method, path, steps=steps: status * (next(steps) == 0)
        loaded = mx.load(NAME)
        assert_same_logits(loaded, model)
        assert loaded.generation_config.eos_token_id == [2, 9]


@pytest.mark.parametrize("failing", ["", "/api/", "generation_config", ".safetensors"])
@pytest.mark.parametrize(("status", "message"), [(429, "rate of requests"), (503, "HTTP 503")])
def test_a_lasting_failure_is_named(hub, tmp_path, command, status, message, failing):
    publish(hub, tmp_path)
    hub.fault = lambda method, path: status * (failing in path)
    code, _, err = command("run", NAME, "a")
    assert code == 1 and message in err and "cannot find" not in err


def test_each_other_cause_is_named(hub, tmp_path, monkeypatch):
    publish(hub, tmp_path)
    with pytest.raises(FileNotFoundError, match="check its name"):
        mx.load("someone/other")
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        mx.load(NAME, revision="v9")
    with pytest.raises(ValueError, match="on this machine, so it has no revision"):
        mx.load(hub.folders[NAME, "main"], revision="v9")
    hub.token = "secret"
    with pytest.raises(FileNotFoundError, match="is gated; accept its terms"):
        mx.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE is set"):
        mx.load(NAME)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"model_type": "novel"}, [], "does not know"),
        ({"model_type": "t5"}, [], "not a causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "quantized already"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            [],
            "weight_block_size",
        ),
        ({}, ["--recipe", "mxfp4_moe"], "has no fused experts"),
        ({"model_type": "mistral"}, ["-o", "a.gguf"], "GGUF"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, [], "quant_method 'mxfp4'"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, tmp_path, command, settings, arguments, message):
    publish(hub, tmp_path, **settings)
    status, _, err = command("quantize", NAME, "-o", "a", "--recipe", "mxfp4", *arguments)
    assert status == 1 and message in err
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_revision_token_and_cache_dir(hub, tmp_path, command):
    publish(hub, tmp_path)
    model, hub.token = publish(hub, tmp_path, "v2"), "secret"
    options = {"revision": "v2", "token": "secret", "cache_dir": tmp_path / "own"}
    loaded = mx.load(NAME, **options)
    assert_same_logits(loaded, model)
    mx.save(loaded, "saved")
    assert (tmp_path / "saved/tokenizer.json").is_file()
    (same,) = mx.compare(NAME, ["./saved"], list(range(3, 80)), **options)
    assert same.kl < 1e-6
    engine = rollout.Engine(NAME, "mxfp8", **options)
    expected = mx.generate(mx.quantize_model(loaded, "mxfp8"), [[5, 6]], 4)
    assert engine.generate([[5, 6]], 4, temperature=0).token_ids == expected.token_ids

    flags = ["--revision", "v2", "--token", "secret", "--cache-dir", "other"]
    (tmp_path / "text").write_text("Some text to compare on. " * 20)
    for arguments in (
        ["run", NAME, "a", "--max-new-tokens", 1],
        ["quantize", NAME, "-o", "a", "--recipe", "mxfp4"],
        ["compare", NAME, "mxfp4", "--text", "text"],
        ["inspect", NAME],
        ["convert", NAME, "-o", "b"],
    ):
        assert command(*arguments, *flags)[0] == 0
    assert_same_logits(mx.load("b"), model)
    assert not (tmp_path / "cache").exists()


def test_the_tokenizer_is_fetched_while_only_the_api_is_down(hub, tmp_path, command):
    publish(hub, tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    hub.fault = lambda method, path: 503 * ("/api/" in path)
    assert command("convert", NAME, "-o", "a")[0] == 0
    assert (tmp_path / "a/tokenizer.json").is_file()
