import io
import signal
import subprocess
import sys

import pytest
from tiny_models import add_tokenizer, tiny

import microscale as mx

TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} {% endfor %}w4"
)


@pytest.fixture
def folder(tmp_path):
    model = tiny("granitemoe", max_position_embeddings=100_000)
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    add_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def test_each_turn_sees_those_before_it(command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w10 w11\n\nw12\n/clear\nw12\n"))
    status, out, _ = command("run", folder, "--recipe", "mxfp4_moe", "--max-new-tokens", 4)
    model = mx.load(folder, "mxfp4_moe")

    def answer(ids):
        return mx.generate(model, [ids], 4).token_ids[0]

    first = answer([3, 10, 11, 4])
    expected = [first, answer([3, 10, 11, 4, *first, 3, 12, 4]), answer([3, 12, 4])]
    assert status == 0
    assert [line.split() for line in out.splitlines()] == [[f"w{i}" for i in e] for e in expected]


def test_ctrl_c_ends_it_cleanly(folder):
    arguments = ["run", folder, "w10", "--recipe", "mxfp4_moe", "--max-new-tokens", "90000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        [sys.executable, "-m", "microscale", *arguments], **pipes, **restore
    ) as run:
        run.stdout.read(10)
        run.send_signal(signal.SIGINT)
        _, err = run.communicate()
    assert run.returncode == 130 and b"Traceback" not in err and b"leaked" not in err
