"""Commands written against release 4b1ec55, on which they pass. Never adapt one to a change."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import SAMPLE_TEXT, blocky, trained_tokenizer


@pytest.fixture
def microscale(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocky("mixtral").save_pretrained("m")
    trained_tokenizer().save_pretrained("m")
    Path("text").write_text(SAMPLE_TEXT, encoding="utf-8")

    def run(line):
        status, out, err = command(*line.split())
        assert status == 0, err
        return json.loads(out) if "--json" in line else out

    return run


def test_run(microscale):
    line = "run m def --recipe mxfp4 --activation-format mxint8 --max-new-tokens 3 --device cpu"
    greedy = microscale(f"{line} --mxfp6-proposal")
    assert microscale(f"{line} --temperature 1 --top-k 1 --top-p 0.9 --seed 1") == greedy
    torchrun = "-m torch.distributed.run --nproc-per-node 1 --rdzv-endpoint 127.0.0.1:0"
    torchrun += " --rdzv-backend c10d --local-addr 127.0.0.1"
    arguments = f"{torchrun} -m microscale {line} --expert-parallel".split()
    assert subprocess.check_output([sys.executable, *arguments], encoding="utf-8") == greedy


def test_quantize_convert_inspect_and_compare(microscale):
    calibration = "--calibration text --calibration-tokens 128"
    microscale(f"quantize m -o a --recipe mxfp6 --method gptq {calibration} --device cpu")
    microscale("quantize m --output a --recipe mxfp6 --activation-format mxint8 --force")
    microscale("quantize m -o b.gguf --max-size 1GB --calibration text --packed")
    microscale("quantize m -o c --max-kl 5 --calibration text")
    assert Path("b.recipe.toml").is_file() and Path("c/recipe.toml").is_file()
    microscale("convert a -o b.gguf --packed --force")
    microscale("convert b.gguf --output d --dequantize --mxfp6-proposal")
    assert "mxfp6_e2m3" in str(microscale("inspect b.gguf --json --mxfp6-proposal"))
    assert "mxfp6" not in microscale("inspect d")
    options = "--layers --plot kl.png --json --activation-format mxint8 --device cpu"
    saved, recipe = microscale(f"compare m b.gguf mxfp6 --text text --max-tokens 128 {options}")
    assert saved["kl"] == recipe["kl"] > 0 and recipe["layer_sqnr"] and Path("kl.png").is_file()


def test_bench_and_check(microscale):
    assert microscale("bench linear --published --quick --device cpu --json --plot a.png")["tables"]
    line = "bench generate --model m --recipe mxfp6 --activation-format mxint8 --quick --json"
    assert microscale(line)["tables"][0]["rows"][0]["tokens_per_s"] > 0
    assert microscale("check --device cpu")
