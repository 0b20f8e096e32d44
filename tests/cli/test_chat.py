import io
import json
import signal
import subprocess
import sys
from importlib.metadata import version

import peft
import pytest
import torch
from chats import chat_tokenizer, speak, text_model
from tiny_models import add_tokenizer, tiny

import microscale as mx
from microscale.cli.chat import Conversation, Settings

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


def test_a_system_message_and_stop_strings(command, folder):
    model, options = mx.load(folder), ("--max-new-tokens", 6, "--system", "w20")
    words = [f"w{i}" for i in mx.generate(model, [[4, 20, 3, 10, 4]], 6).token_ids[0]]
    _, out, err = command("run", folder, "w10", *options)
    assert out.split() == words and "cut off by --max-new-tokens 6" in err
    stop = f"{words[2][1:]} {words[3]}"
    _, out, err = command("run", folder, "w10", *options, "--stop", "none", "--stop", stop)
    assert out == " ".join(words).split(stop)[0] + "\n" and "cut off" not in err


def test_a_prompt_from_a_file_or_a_pipe(command, folder, monkeypatch):
    def answer(*arguments):
        return command("run", folder, *arguments, "--max-new-tokens", 4)[1:]

    expected, file = answer("w10\n\nw11\nw12")[0], folder / "prompt.txt"
    file.write_bytes("\ufeffw11\r\nw12\r\n".encode())
    assert answer("w10", "--file", file)[0] == expected != answer("--file", file)[0]
    piped(monkeypatch, b"w10\n\nw11\nw12\n")
    assert answer("-")[0] == expected
    for encoding in ("utf-16", "utf-16-le"):
        file.write_text("w10", encoding)
        assert "prompt.txt is not UTF-8 text" in answer("--file", file)[1]
    piped(monkeypatch, b"\n")
    assert "the prompt is empty" in answer("-")[1]


def test_sampling_options_without_a_temperature_are_reported(command, folder):
    arguments = ("run", folder, "w10", "--max-new-tokens", 1, "--top-p", 0.5, "--seed", 0)
    assert "no notice of --top-p or --seed" in command(*arguments)[2]
    assert "no notice" not in command(*arguments, "--temperature", 1)[2]


def test_an_adapter(command, folder):
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    tuned = peft.get_peft_model(mx.load(folder), config)
    tuned.save_pretrained(folder / "adapter")
    expected = tuned.generate(torch.tensor([[3, 10, 4]]), max_new_tokens=4, do_sample=False)
    arguments = ("run", folder, "w10", "--max-new-tokens", 4)
    out = command(*arguments, "--adapter", folder / "adapter")[1]
    assert out.split() == [f"w{i}" for i in expected[0, 3:]] != command(*arguments)[1].split()
    assert "has no adapter_config.json" in command(*arguments, "--adapter", folder)[2]


def test_reasoning_goes_to_standard_error(capsys, monkeypatch):
    tokenizer = chat_tokenizer("gptoss")
    text = "<|channel|>analysis<|message|>Be brief.<|end|>"
    text += "<|start|>assistant<|channel|>final<|message|>Hello</s>"
    speak(monkeypatch, tokenizer.encode(text))
    model = text_model("llama", tokenizer)
    Conversation(model, tokenizer, Settings(99)).answer("Hi")
    assert tuple(capsys.readouterr()) == ("Hello\n", "Be brief.\n\n")


def test_run_starts_without_the_compiler_but_can_still_import_it(command, folder):
    arguments = ["run", str(folder), "w10", "--recipe", "mxfp4_moe", "--max-new-tokens", "4"]
    program = f"""
import sys
from microscale import cli
cli.app({arguments}, standalone_mode=False)
slow = ("torch._dynamo.config", "torch.distributed.tensor", "scipy", "torchao")
assert not any(map(sys.modules.get, slow))
import torch
assert torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.ones(1)) == 2
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == command(*arguments)[:2], done.stderr


def test_the_version(command):
    assert command("--version")[:2] == (0, f"microscale {version('microscale')}\n")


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
