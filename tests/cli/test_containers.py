"""quantize, convert and inspect."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_weights, blocky, trained_tokenizer, twin

import microscale as mx


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = blocky("granitemoe").bfloat16()
    model.save_pretrained("original")
    trained_tokenizer().save_pretrained("original")
    return model


def test_through_every_container_and_back(command, original):
    status, out, err = command("quantize", "original", "-o", "a", "--recipe", "mxfp6_moe")
    assert (status, "compressed-tensors" in out) == (0, True)
    assert "warning: stock transformers leaves" in err
    # 2 layers of 4 experts of 3 matrices of 8,192 weights, at 34 bytes for 32 in place of 25.
    assert "mxfp6_e2m3 as Q8_0 costs 55.3 kB more" in command("convert", "a", "-o", "b.gguf")[1]
    assert command("convert", "b.gguf", "-o", "c.gguf", "--packed")[0] == 0
    assert command("convert", "c.gguf", "-o", "d")[0] == 0
    assert command("convert", "d", "-o", "d", "--force")[0] == 0
    assert_same_weights(mx.load("d"), mx.load("original", "mxfp6_moe"))
    answers = {
        command("run", name, "def", "--max-new-tokens", 5)[:2] for name in ("a", "c.gguf", "d")
    }
    assert [status for status, _ in answers] == [0]

    assert command("convert", "c.gguf", "-o", "plain", "--dequantize")[2].count("warning") == 0
    plain = transformers.AutoModelForCausalLM.from_pretrained("plain")
    expected = twin(original, "mxfp6", "mxint8", "mxint8")
    torch.testing.assert_close(plain.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_dequantizing_says_when_it_rounds(command, original):
    command("quantize", "original", "-o", "a", "--recipe", "nvfp4")
    assert "bfloat16 rounds some values" in command("convert", "a", "-o", "b", "--dequantize")[2]


def test_inspect(command, original):
    command("quantize", "original", "-o", "a.gguf", "--recipe", "mxfp6_moe", "--packed")
    facts = json.loads(command("inspect", "a.gguf", "--json")[1])
    assert facts["weights"] == original.num_parameters()
    assert facts["formats"]["mxfp6_e2m3"]["bits_per_weight"] == 6.25
    assert facts["recipe"]["experts"] == "mxfp6"
    reads = {name: verdict["reads"] for name, verdict in facts["engines"].items()}
    assert reads == {"microscale": True, "llama.cpp": False}
    assert "mxint8 as Q8_0" in command("inspect", "a.gguf")[1]
    mx.save(mx.load("original", mx.Recipe(None, "mxfp4", overrides={"*.v_proj": "mxfp8"})), "b")
    assert json.loads(command("inspect", "b", "--json")[1])["engines"]["vLLM"]["reads"] is False
    assert "unquantized" in command("inspect", "original")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "original", "-o", "original", "--recipe", "mxfp4"], "--force"),
        (["quantize", "original", "-o", "a", "--recipe", "mxfp5"], "mxfp4"),
        (["convert", "original", "-o", "original/config.json"], "a file, not a folder"),
        (["convert", "original", "-o", "a", "--packed"], ".gguf"),
        (["convert", "absent.gguf", "-o", "a"], "cannot find"),
        (["inspect", "original/config.json"], "not a .gguf"),
    ],
)
def test_mistakes(command, original, tmp_path, arguments, message):
    status, out, err = command(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err
    assert [path.name for path in tmp_path.iterdir()] == ["original"]


def change_config(**changes):
    path = Path("original/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("dtype", ["float64", "int8", "float8_e4m3fn", "auto", 7])
@pytest.mark.parametrize(
    "verb", [["run", "a"], ["run", "a", "--recipe", "mxfp4"], ["compare", "mxfp4"]]
)
def test_an_odd_dtype_gives_no_traceback(command, original, verb, dtype):
    change_config(dtype=dtype)
    limit = "--max-new-tokens" if verb[0] == "run" else "--max-tokens"
    status, _, err = command(verb[0], "original", *verb[1:], limit, 2)
    assert status == (dtype != "float64"), err


def test_float64_weights_give_no_traceback(command, original):
    original.double().save_pretrained("original")
    assert "is float64" in command("run", "original", "a", "--recipe", "mxfp4")[2]
    assert command("run", "original", "a", "--max-new-tokens", 2)[0] == 0


def test_names_from_a_file_are_few_and_cannot_drive_the_terminal(command, original):
    tensors = {k: v.clone() for k, v in load_file("original/model.safetensors").items()}
    names = [f"model.layers.0.\x1b]0;title\x07\x9b2J\u202e{i}" for i in range(33_000)]
    save_file(tensors | {name: torch.ones(1) for name in names}, "original/model.safetensors")
    status, _, err = command("run", "original", "a")
    assert status == 1 and "and 32,995 more" in err and len(err) < 600 and err[:-1].isprintable()
    change_config(model_type="\x1b[2J")
    out = command("inspect", "original")[1]
    assert r"\x1b]0;title" in out and out.replace("\n", "").isprintable()
