"""`microscale serve` as a process."""

import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
from chats import chat_tokenizer, text_model

import microscale as mx
from microscale.server import lifecycle


@pytest.fixture
def folder(tmp_path):
    text_model("granitemoe", chat_tokenizer("smollm2")).save_pretrained(tmp_path)
    chat_tokenizer("smollm2").save_pretrained(tmp_path)
    return tmp_path


def test_sigterm_drains(folder):
    arguments = ["serve", folder, "--recipe", "mxfp4_moe", "--port", "0", "--name", "m"]
    command = [sys.executable, "-m", "microscale", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            url = re.fullmatch(r"Serving m at (http://127\.0\.0\.1:\d+/v1)\n", line)[1]
            client = openai.OpenAI(base_url=url, api_key="-", max_retries=0)
            request = {"model": "m", "prompt": "def", "temperature": 0, "max_tokens": 1000}
            stream = client.completions.create(
                **request, stream=True, extra_body={"ignore_eos": True}
            )
            process.send_signal(signal.SIGTERM)
            text = "".join(chunk.choices[0].text for chunk in stream)
            assert process.wait(60) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    model = mx.load(folder, "mxfp4_moe", activation_format="mxint8")
    assert [text] == mx.generate(model, ["def"], 1000, stop_token_ids=[]).texts


def test_an_open_address_without_a_key_gives_a_warning(command, tmp_path, monkeypatch):
    # There is no model, so the command ends before it listens.
    monkeypatch.setattr(lifecycle, "run_server", None)
    arguments, warning = ("serve", tmp_path, "--port", 0), "anyone who can reach 0.0.0.0"
    assert warning in command(*arguments, "--host", "0.0.0.0")[2]
    assert warning not in command(*arguments, "--host", "0.0.0.0", "--api-key", "k")[2]
    assert "anyone" not in command(*arguments)[2]


def test_mistakes_are_one_line(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in (
            (["--port", taken.getsockname()[1]], "change --host or --port"),
            (["--api-key", " "], "--api-key must be"),
            (["--max-tokens", 5000], "the model's context is 4096"),
            (["--max-body-size", "big"], "such as 900MB"),
            (["--adapter", "a=x", "--adapter", "a=y"], "two models are called 'a'"),
            (["--adapter", f"a={folder}"], "has no adapter_config.json"),
        ):
            status, _, err = command("serve", folder, "--port", 0, *options)
            assert status == 1 and message in err and err.count("\n") == 1
