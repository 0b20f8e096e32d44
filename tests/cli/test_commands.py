import os
import re
import subprocess
import sys

import pytest
from tiny_models import add_tokenizer, tiny

import microscale as mx
from microscale.backends import cpu


@pytest.fixture
def folder(tmp_path):
    tiny("granitemoe").save_pretrained(tmp_path)
    add_tokenizer(tmp_path)
    return tmp_path


def test_run(command, folder):
    status, out, err = command(
        "run", folder, "w10 w11", "--recipe", "mxfp4_moe", "--max-new-tokens", 7
    )
    model = mx.load(folder, "mxfp4_moe", activation_format="mxint8")
    tokens = mx.generate(model, [[3, 10, 11, 4]], 7).token_ids[0]
    assert (status, out.split()) == (0, [f"w{token}" for token in tokens])
    assert "100%" in err
    assert re.search(
        r"kB, 99\.\d% of weights packed; kernels: cpu .*native\n.*\n.*decoding: 6 tokens at", err
    )


@pytest.mark.parametrize(
    ("options", "in_use", "is_default"),
    [
        (["--recipe", "mxfp6"], "mxint8", True),
        (["--recipe", "mxfp4_moe", "--activation-format", "none"], "exact", False),
        (["--recipe", "mxfp4_moe", "--activation-format", "mxfp8"], "mxfp8", False),
        (["--recipe", "mxfp8_moe"], "exact", False),
        (["--recipe", "recipe.toml"], "mxfp4", False),
        (["--recipe", "exact.toml"], "exact", False),
        ([], None, False),
    ],
)
def test_run_rounds_activations_where_that_is_faster_and_says_so(
    command, folder, tmp_path, monkeypatch, options, in_use, is_default
):
    monkeypatch.chdir(tmp_path)
    for name, format in (("recipe", "mxfp4"), ("exact", "none")):
        (tmp_path / f"{name}.toml").write_text(f'experts = "mxfp4"\nactivation_format = "{format}"')
    status, _, err = command("run", folder, "w10", "--max-new-tokens", 2, *options)
    assert status == 0 and re.findall(r"(\w+) activations", err) == [in_use] * bool(in_use)
    assert ("--activation-format none keeps them exact" in err) == is_default


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "FOLDER", "w1", "--recipe", "mxfp3"], "mxfp4"),
        (["run", "FOLDER", "w1 " * 70], "context of 64"),
        (["run", "FOLDER", " "], "prompt is empty"),
        (["run"], "Missing argument"),
        (["run", "FOLDER", "w1", "--max-new-tokens", "0"], "max-new-tokens"),
        (["bench", "speed"], "linear"),
        (["bench", "moe", "--published"], "no published sweep"),
        (["bench", "moe", "--plot", "absent/plot.png"], "existing folder"),
        (
            ["bench", "moe", "--activation-format", "mxfp8"],
            "for generate, arrivals, mixed, rollout",
        ),
        (["check", "--device", "tpu"], "--device cpu"),
    ],
)
def test_a_mistake_takes_one_line(command, folder, arguments, message):
    status, out, err = command(*(folder if a == "FOLDER" else a for a in arguments))
    lines = [line for line in err.splitlines() if not line.startswith("Loading")]
    assert status != 0 and out == ""
    assert len(lines) == 1 and message in lines[0]


def test_a_model_that_cannot_be_found():
    process = subprocess.run(
        [sys.executable, "-m", "microscale", "run", "nobody/nothing", "Hello"],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert re.fullmatch(
        "microscale: error: cannot find the model 'nobody/nothing'.*\n", process.stderr
    )


def test_check_passes_and_can_fail(command, monkeypatch):
    status, out, _ = command("check")
    assert status == 0 and out.count("ok in 13 formats") == 5

    matmul = cpu.matmul

    def slightly_wrong(*arguments):
        matmul(*arguments)
        arguments[-1].mul_(1.001)

    monkeypatch.setattr(cpu, "matmul", slightly_wrong)
    status, out, _ = command("check")
    assert status == 1 and "linear: DIFFERS" in out and "codec: ok" in out


def test_a_broken_chat_template(command, folder):
    (folder / "chat_template.jinja").write_text("{% if")
    status, _, err = command("run", folder, "w1")
    assert status == 1 and re.fullmatch("microscale: error: .*chat template fails.*\n", err)


def test_cycles_are_collected_at_exit():
    """Otherwise Triton's bindings report their types as leaked, after every command."""
    program = """
import os
from microscale.cli import main

class Cycle:
    def __del__(self, write=os.write):
        write(1, b"collected")

cycle = Cycle()
cycle.own = cycle
main()
"""
    done = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True)
    assert done.stdout.count(b"collected") == 1
