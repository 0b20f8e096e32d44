import io
import json
import signal
import subprocess
import sys

import pytest
import torch
from tiny_models import add_tokenizer, sentencepiece_tokenizer, tiny, trained_tokenizer

import microscale as mx
from microscale.cli.chat import Conversation
from microscale.models.engine.requests import Token
from microscale.models.engine.scheduler import Engine
from microscale.models.sampling import Sampling

TEMPLATE = (
    "{% for m in messages %}{{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} {% endfor %}w4"
)


@pytest.fixture
def folder(tmp_path):
    model = tiny("granitemoe", max_position_embeddings=100_000, eos_token_id=None)
    model.save_pretrained(tmp_path)
    add_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


def test_each_turn_sees_those_before_it(command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("w10 w11\n\nw12\n/clear\nw12\n"))
    status, out, _ = command("run", folder, "--recipe", "mxfp4_moe", "--max-new-tokens", 4)
    model = mx.load(folder, "mxfp4_moe", activation_format="mxint8")

    def answer(ids):
        return mx.generate(model, [ids], 4).token_ids[0]

    first = answer([3, 10, 11, 4])
    expected = [first, answer([3, 10, 11, 4, *first, 3, 12, 4]), answer([3, 12, 4])]
    assert status == 0
    assert [line.split() for line in out.splitlines()] == [[f"w{i}" for i in e] for e in expected]


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_it_stops_at_the_tokenizers_eos(command, folder):
    first = command("run", folder, "w10", "--max-new-tokens", 4)[1].split()[0]
    edit(folder / "tokenizer_config.json", eos_token=first)
    status, _, err = command("run", folder, "w10", "--max-new-tokens", 4)
    assert status == 0 and "decoding:" not in err


def test_each_answer_that_the_context_cuts_is_reported(command, folder, monkeypatch):
    edit(folder / "config.json", max_position_embeddings=8)
    monkeypatch.setattr(sys, "stdin", io.StringIO("w10\n/clear\nw10\n"))
    status, out, err = command("run", folder)
    assert status == 0 and len(out.split()) == 10
    assert err.count("warning: the model's context of 8 tokens is full") == 2


def piped(monkeypatch, data, errors="strict"):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", errors))


def test_a_byte_order_mark_changes_nothing(command, folder, monkeypatch):
    arguments = ("--max-new-tokens", 4)
    plain = command("run", folder, "w10", *arguments)[1]
    assert command("run", folder, "\ufeffw10", *arguments)[1] == plain
    piped(monkeypatch, "\ufeffw10\r\n\ufeff/clear\r\nw10".encode())
    assert command("run", folder, *arguments)[1] == 2 * plain


@pytest.mark.parametrize("way", ["argument", "strict", "surrogateescape"])
def test_a_prompt_in_another_encoding_is_one_line(way, command, folder, monkeypatch):
    data = "café".encode("latin-1")
    if way != "argument":
        piped(monkeypatch, data, way)
    prompt = [data.decode(errors="surrogateescape")] * (way == "argument")
    status, out, err = command("run", folder, *prompt)
    assert status == 1 and not out
    assert err.endswith("error: the prompt is not UTF-8 text; convert it, as with iconv\n")


@pytest.mark.parametrize("build", [sentencepiece_tokenizer, trained_tokenizer])
def test_the_streamed_text_is_the_whole_answer_decoded(build, capsys, monkeypatch):
    tokenizer = build()
    code = tokenizer.encode("def f():\n    if x:\n        return '日本語'\n\n  naïve")
    for ids in (code, torch.randint(len(tokenizer) + 9, (2000,)).tolist()):
        tokens = ((0, Token(0, 0, token, 0.0)) for token in ids)
        monkeypatch.setattr(Engine, "stream", lambda *_, tokens=tokens: tokens)
        Conversation(tiny("llama"), tokenizer, len(ids), Sampling()).answer("a")
        assert capsys.readouterr().out == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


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
