"""OpenAI's own client must get from the server what mx.generate gives."""

import json

import httpx
import openai
import peft
import pydantic
import pytest
import torch
from chats import WEATHER, chat_tokenizer, speak, text_model
from prometheus_client.parser import text_string_to_metric_families
from serving import serving

import microscale as mx
from microscale.models.adapters import with_adapters

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "naïve 日本語?"}]
OPTIONS = [
    ({"temperature": 0}, {}),
    ({"temperature": 1.5, "seed": 7, "top_p": 0.95}, {"top_k": 200, "min_p": 0.001}),
    (
        {"temperature": 1, "seed": -1, "presence_penalty": 0.5, "frequency_penalty": 1.0},
        {"repetition_penalty": 1.3, "logit_bias": {200: 4.0, 2: -100}},
    ),
]


def packed(tokenizer):
    torch.manual_seed(0)
    model = text_model("qwen3_moe", tokenizer)
    return mx.quantize_model(model, "mxfp4_moe", activation_format="mxint8")


@pytest.fixture(scope="module")
def server():
    tokenizer = chat_tokenizer("qwen3")
    with serving(packed(tokenizer), tokenizer) as running:
        yield running


def generate(server, prompts, count, **options):
    return mx.generate(server.model, prompts, count, tokenizer=server.tokenizer, **options)


def chat(server, is_streamed, messages=CHAT, model="tiny", **options):
    completions = server.client.chat.completions
    if not is_streamed:
        return completions.create(model=model, messages=messages, **options)
    options["stream_options"] = {"include_usage": True}
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(model=model, messages=messages, stream=True, **options):
        list(state.handle_chunk(chunk))
    return state.current_completion_snapshot


def complete(server, is_streamed, **options):
    """Returns each choice as a dictionary, and the usage."""
    create = server.client.completions.create
    if not is_streamed:
        whole = create(model="tiny", **options)
        return [choice.model_dump() for choice in whole.choices], whole.usage
    *chunks, last = create(
        model="tiny", stream=True, stream_options={"include_usage": True}, **options
    )
    choices = {}
    for part in (chunk.choices[0].model_dump() for chunk in chunks):
        if (choice := choices.setdefault(part["index"], part)) is not part:
            choice.update(text=choice["text"] + part["text"], finish_reason=part["finish_reason"])
            for key, values in (part["logprobs"] or {}).items():
                choice["logprobs"][key] += values
    return [choices[index] for index in sorted(choices)], last.usage


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("standard", "extra"), OPTIONS)
def test_chat(server, is_streamed, standard, extra):
    out = generate(server, [CHAT] * 3, 30, top_logprobs=2, **standard, **extra)
    options = {"n": 3, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    response = chat(server, is_streamed, **options, **standard, extra_body=extra)
    assert [choice.message.content for choice in response.choices] == out.texts
    assert [choice.finish_reason for choice in response.choices] == out.finish_reasons
    for choice, logprobs, tops in zip(
        response.choices, out.logprobs, out.top_logprobs, strict=True
    ):
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == logprobs
        assert [[t.logprob for t in e.top_logprobs] for e in entries] == [
            [*t.values()] for t in tops
        ]
    prompt = server.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    counts = response.usage.prompt_tokens, response.usage.completion_tokens
    assert counts == (len(prompt), sum(map(len, out.token_ids)))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("standard", "extra"), OPTIONS)
def test_completions(server, is_streamed, standard, extra):
    for given, prompts in (
        (["def f", "日本"], ["def f", "def f", "日本", "日本"]),
        ([5, 6], [[5, 6], [5, 6]]),
    ):
        out = generate(server, prompts, 16, **standard, **extra)
        options = {"prompt": given, "n": 2, "logprobs": 0, "extra_body": extra}
        choices, usage = complete(server, is_streamed, **options, **standard)
        assert [choice["text"] for choice in choices] == out.texts
        assert [choice["logprobs"]["token_logprobs"] for choice in choices] == out.logprobs
        assert usage.completion_tokens == sum(map(len, out.token_ids))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("count", [0, 3])
def test_echo(server, is_streamed, count):
    prompt = "def 日 f"
    out = generate(server, [prompt], count, prompt_logprobs=True)
    options = {"prompt": prompt, "echo": True, "max_tokens": count, "temperature": 0}
    (choice,), usage = complete(server, is_streamed, logprobs=2, **options)
    found = choice["logprobs"]
    assert choice["text"] == prompt + out.texts[0] and usage.completion_tokens == count
    assert found["token_logprobs"] == out.prompt_logprobs[0] + out.logprobs[0]
    for token, offset in zip(
        found["tokens"][: usage.prompt_tokens], found["text_offset"], strict=False
    ):
        assert "\\x" in token or prompt.startswith(token, offset)
    rows = zip(
        found["tokens"][1:], found["token_logprobs"][1:], found["top_logprobs"][1:], strict=True
    )
    assert all(top[token] == value and len(top) >= 2 for token, value, top in rows)
    assert complete(server, is_streamed, **options)[0][0]["text"] == choice["text"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_characters_and_stop_strings_that_span_tokens(server, is_streamed, monkeypatch):
    text = "日本語 🎉\u2028 naïve: ST 日 STOP日本 never"
    speak(monkeypatch, server.tokenizer.encode(text + "</s>"))
    for stop, expected in ((None, text), (["x", "STOP日"], text.split("STOP")[0])):
        out = generate(server, [CHAT], 99, stop=stop)
        response = chat(server, is_streamed, stop=stop, logprobs=True)
        (choice,), (other,) = (
            response.choices,
            complete(server, is_streamed, prompt="a", stop=stop, max_tokens=99)[0],
        )
        assert choice.message.content == other["text"] == out.texts[0] == expected
        assert choice.finish_reason == other["finish_reason"] == "stop"
        assert response.usage.completion_tokens == len(out.token_ids[0])
        data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert data.decode().startswith(expected)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_reasoning_and_tool_calls(server, is_streamed, monkeypatch):
    arguments = {"city": "東京", "days": 2}
    call = (
        f"<tool_call>\n{json.dumps({'name': 'get_weather', 'arguments': arguments})}\n</tool_call>"
    )
    speak(monkeypatch, server.tokenizer.encode(f"<think>\nAsk.\n</think>\n\n{call}\n{call}</s>"))
    (choice,) = chat(server, is_streamed, tools=[WEATHER]).choices
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content) == ("tool_calls", "Ask.")
    assert [json.loads(c.function.arguments) for c in message.tool_calls] == [arguments] * 2
    assert not message.content and len({call.id for call in message.tool_calls}) == 2

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    options = {"tools": [WEATHER], "parallel_tool_calls": False}
    again = chat(server, is_streamed, [*CHAT, message, result], **options)
    assert len(again.choices[0].message.tool_calls) == 1
    history = {"role": "assistant", "content": "", "reasoning_content": "Ask."}
    history["tool_calls"] = [{"function": {"name": "get_weather", "arguments": arguments}}] * 2
    ids = server.tokenizer.apply_chat_template(
        [*CHAT, history, result], [WEATHER], add_generation_prompt=True
    )
    assert again.usage.prompt_tokens == len(ids["input_ids"])


def test_calls_stay_in_the_history_of_a_template_that_drops_them(monkeypatch):
    """As Granite's does."""
    tokenizer = chat_tokenizer.__wrapped__("smollm2")
    tokenizer.chat_template = (
        "{{ tools }}<|tool_call|>{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    written = '<tool_call>[{"name": "get_weather", "arguments": {"days": 1}}]'
    speak(monkeypatch, tokenizer.encode(written + "</s>"))
    with serving(packed(tokenizer), tokenizer) as server:
        first = chat(server, False, tools=[WEATHER])
        second = chat(server, False, [*CHAT, first.choices[0].message], tools=[WEATHER])
    assert first.choices[0].message.tool_calls[0].function.arguments == '{"days": 1}'
    assert second.usage.prompt_tokens - first.usage.prompt_tokens == len(tokenizer.encode(written))


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=6)
    is_near: bool


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)


def test_json_schemas_and_forced_calls(server):
    completions, request = server.client.chat.completions, {"model": "tiny", "messages": CHAT}
    request |= {
        "n": 4,
        "seed": 0,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    request["logit_bias"] = {server.tokenizer.convert_tokens_to_ids("<think>"): -100}
    parsed = completions.parse(**request, response_format=Trip)
    assert all(isinstance(choice.message.parsed, Trip) for choice in parsed.choices)
    tools = [openai.pydantic_function_tool(kind) for kind in (Trip, Place)]
    for choice, kinds in (
        ("required", (Trip, Place)),
        ({"type": "function", "function": {"name": "Trip"}}, Trip),
    ):
        for found in completions.parse(
            **request, tools=tools, tool_choice=choice, stop=","
        ).choices:
            (call,) = found.message.tool_calls
            assert found.finish_reason == "tool_calls"
            assert isinstance(call.function.parsed_arguments, kinds)


def test_a_second_turn_does_not_prefill_the_first(server, monkeypatch):
    speak(monkeypatch, server.tokenizer.encode("An answer of some length.</s>"))
    messages = [{"role": "user", "content": "A question that no other test asks."}]
    first = chat(server, False, messages)
    second = chat(server, True, [*messages, first.choices[0].message, CHAT[1]])
    assert first.usage.prompt_tokens_details.cached_tokens < 16
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_models_health_and_metrics(server):
    def metrics():
        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        return {s.name: s.value for family in families for s in family.samples}

    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="this server has tiny"):
        chat(server, False, model="other")
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
    before = metrics()
    complete(server, False, prompt=[5, 6, 7], max_tokens=4, extra_body={"ignore_eos": True})
    names = ("prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count")
    after = metrics()
    assert [after[f"microscale_{n}"] - before[f"microscale_{n}"] for n in names] == [3, 4, 1]


@pytest.mark.parametrize("has_hook", [False, True])
def test_adapters_by_name(tmp_path, has_hook):
    tokenizer, names, expected = chat_tokenizer("qwen3"), ["tiny", "a", "b.v2"], {}
    for seed, (name, targets) in enumerate(
        zip(names, (None, ["v_proj"], ["o_proj", "down_proj"]), strict=True)
    ):
        model = packed(tokenizer)
        if targets:
            torch.manual_seed(seed)
            config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=64)
            model = peft.get_peft_model(model, config)
            model.save_pretrained(tmp_path / name)
        if has_hook:  # transformers then runs the model, with whichever adapter is active.
            model.get_input_embeddings().register_forward_hook(lambda *_: None)
        expected[name] = mx.generate(model, ["def f"], 24, 0, [], tokenizer=tokenizer).texts[0]
    assert len(set(expected.values())) == 3
    model = with_adapters(packed(tokenizer), [str(tmp_path / name) for name in names[1:]])
    if has_hook:
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    with serving(model, tokenizer, names) as server:
        options = {"prompt": "def f", "max_tokens": 24, "temperature": 0, "stream": True}
        options["extra_body"] = {"ignore_eos": True}
        streams = {name: server.client.completions.create(model=name, **options) for name in names}
        assert {n: "".join(c.choices[0].text for c in s) for n, s in streams.items()} == expected
