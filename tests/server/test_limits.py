"""What the server refuses, and that nothing a client does harms the others."""

import gc
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import hypothesis
import openai
import pytest
import schemathesis
import torch
from chats import WEATHER, chat_tokenizer, text_model
from serving import LIMITS, serving, wait_until

import microscale as mx
from microscale.server.service import Service
from microscale.server.worker import Ticket

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
JSON = {"Content-Type": "application/json"}


def tiny_server(**options):
    tokenizer = chat_tokenizer("qwen3")
    torch.manual_seed(0)
    model = text_model("llama", tokenizer, num_hidden_layers=1)
    return serving(
        mx.quantize_model(model, "mxfp4_dense", activation_format="mxint8"), tokenizer, **options
    )


@pytest.fixture(scope="module")
def server():
    with tiny_server() as running, httpx.Client(base_url=running.url, timeout=60) as running.http:
        yield running


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}


STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
REFUSED = [
    ({"audio": {"voice": "alloy"}}, "audio"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": True}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"tools": True}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"endfor": True}}, "chat_template_kwargs"),
    (image({"url": "picture.png"}), "messages.0.content.0.type"),
    ({"messages": [{"role": "root", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
    ({"messages": [{"role": "user", "content": "日" * 700}]}, "messages"),
    ({"messages": [{"role": "user"}]}, "messages"),
    ({"max_tokens": 2048}, "max_tokens"),
    ({"max_completion_tokens": 2}, "max_tokens"),
    ({"store": True}, "store"),
    ({"n": 65}, "n"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [STRICT]}, "tools"),
    (schema_format({"type": "array", "uniqueItems": True}), "response_format"),
    (schema_format({"uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
]


@pytest.mark.parametrize(("changes", "param"), REFUSED)
def test_what_cannot_be_honoured_is_named(server, changes, param):
    response = server.http.post(
        "/v1/chat/completions", content=json.dumps(CHAT | changes), headers=JSON
    )
    error = response.json()["error"]
    assert response.status_code == 400 and error["param"].startswith(param)
    assert param.split(".")[0] in error["message"] or param == "tools"


def test_what_completions_cannot_honour(server):
    for name, value in (
        ("suffix", "a"),
        ("best_of", 2),
        ("prompt", ""),
        ("prompt", [9999]),
        ("max_tokens", 0),
    ):
        response = server.http.post("/v1/completions", json={"prompt": "a", name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_a_schema_cannot_name_a_file(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    body = CHAT | schema_format({"$ref": (tmp_path / "schema.json").as_uri()})
    assert server.http.post("/v1/chat/completions", json=body).status_code == 400


def test_bodies_as_clients_send_them(server):
    def post(content, headers=JSON):
        return server.http.post("/v1/chat/completions", content=content, headers=headers)

    plain = json.dumps(CHAT | {"user": None, "functions": None}).encode()
    assert post(plain).status_code == post(b"\xef\xbb\xbf" + plain).status_code == 200
    assert "Content-Type: application/json" in post(plain, {}).json()["error"]["message"]
    for content in (b"", plain[:-1], b"[]", b"\xff\xfe{", b"[" * 50_000):
        assert post(content).status_code == 400
    oversize = b" " * LIMITS.body_bytes + plain
    assert (
        post(oversize).status_code
        == post(iter([oversize[:999], oversize[999:]])).status_code
        == 413
    )


def send(server, body, missing=0):
    data, connection = json.dumps(body).encode(), socket.create_connection(server.address)
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(data) + missing}\r\n\r\n".encode() + data)
    return connection


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_full_queue_and_a_client_that_leaves(server, monkeypatch, is_streamed):
    worker, steps = server.service.worker, []
    step = worker._engines[0].step
    monkeypatch.setattr(worker._engines[0], "step", lambda: steps.append(None) or step())
    with send(server, ENDLESS | {"n": 64, "stream": is_streamed}):
        wait_until(lambda: worker.sequences == 64)
        with pytest.raises(openai.RateLimitError, match="limit of 64"):
            server.client.completions.create(model="tiny", prompt="a")
    wait_until(lambda: not worker.sequences)
    assert len(steps) < 1000
    assert server.client.completions.create(model="tiny", prompt="a", n=64, max_tokens=1).choices


def test_the_api_key():
    with tiny_server(api_key="secret") as server:
        assert server.client.models.list().data
        for key in (b"", b"Bearer", b"Bearer secre", b"secret", b"Bearer s\xe9cret"):
            for path in ("/v1/models", "/metrics"):
                assert (
                    httpx.get(server.url + path, headers={"Authorization": key}).status_code == 401
                )
        assert httpx.get(f"{server.url}/health").status_code == 200


def test_a_failing_request_touches_no_other():
    with tiny_server() as server:

        def run(batch, run=server.service.worker._engines[0].runner.run):
            return run(batch) if all(99 not in s.tokens[:1] for s, _ in batch) else 1 / 0

        server.service.worker._engines[0].runner.run = run
        request = {
            "model": "tiny",
            "max_tokens": 300,
            "temperature": 0,
            "extra_body": {"ignore_eos": True},
        }
        good = server.client.completions.create(prompt="a", stream=True, **request)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            server.client.completions.create(prompt=[99], **request)
        expected = mx.generate(server.model, ["a"], 300, 0, [], tokenizer=server.tokenizer).texts[0]
        assert "".join(chunk.choices[0].text for chunk in good) == expected


def test_a_kv_cache_that_cannot_hold_the_longest_request(server):
    with pytest.raises(ValueError, match="raise --kv-cache-size, or lower --max-tokens"):
        Service(server.model, server.tokenizer, ["a"], LIMITS._replace(kv_cache_bytes=1 << 16))


def test_two_thousand_requests_leave_nothing_behind(server):
    prompts = [f"{index} naïve" for index in range(20)]
    expected = mx.generate(server.model, prompts, 3, tokenizer=server.tokenizer).texts

    def act(seed):
        draw = random.Random(seed)
        kind, index = draw.randrange(8), draw.randrange(len(prompts))
        body = {
            "prompt": prompts[index],
            "max_tokens": 3,
            "temperature": 0,
            "stream": kind % 2 == 0,
        }
        if kind < 3:  # It leaves at once, in its body, or during the answer.
            with send(server, ENDLESS | {"stream": kind == 2}, missing=kind == 1) as connection:
                assert kind < 2 or connection.recv(1)
        elif kind < 5:
            content = b'{"prompt": ' + b" " * LIMITS.body_bytes * (kind == 3)
            status = server.http.post("/v1/completions", content=content, headers=JSON).status_code
            assert status == (413 if kind == 3 else 400)
        else:
            text = server.http.post("/v1/completions", json=body).text
            parts = [line[6:] for line in text.split("\n\n")[:-2]] if body["stream"] else [text]
            assert "".join(json.loads(p)["choices"][0]["text"] for p in parts) == expected[index]

    def objects_after(seeds):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(act, seeds))
        wait_until(lambda: not server.service.worker.sequences and not server.service._queued)
        gc.collect()
        return len(gc.get_objects())

    warm = objects_after(range(400))
    assert objects_after(range(400, 2000)) - warm < 1600
    assert sum(type(thing) is Ticket for thing in gc.get_objects()) <= 2


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/models/{name}"])
def test_schemathesis_finds_no_server_error(path):
    with tiny_server(limits=LIMITS._replace(tokens=256)) as server:
        (operation,) = schemathesis.openapi.from_url(f"{server.url}/openapi.json")[path].values()
        statuses, good = set(), CHAT if "chat" in path else {"prompt": "a", "max_tokens": 1}

        @hypothesis.given(
            hypothesis.strategies.one_of(
                operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
            )
        )
        def call(case):
            # One bad field would hide the others, so each is also sent in a request that is good.
            fields = case.body.items() if isinstance(case.body, dict) else ()
            for body in (case.body, *(good | {name: value} for name, value in fields)):
                case.body = body
                response = case.call()
                statuses.add(response.status_code)
                assert response.status_code < 500 and '"server_error"' not in response.text

        call()
        assert 404 in statuses if "models" in path else {200, 400} <= statuses
