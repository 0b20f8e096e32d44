"""What a real chat template writes for a message must read back as that message."""

import json

import jsonschema_rs
import pytest
import torch
from chats import WEATHER, chat_tokenizer, text_model

from microscale.models.engine.requests import Request, Token
from microscale.models.engine.scheduler import Engine
from microscale.models.generation import read_answers
from microscale.models.sampling import Sampling
from microscale.models.text.answers import Answer
from microscale.models.text.dialects import Dialect
from microscale.models.text.grammar import Grammars
from microscale.models.text.prompts import encode_chat

ASKED = [{"role": "user", "content": "Hi"}]
ARGUMENTS = {"city": "東京, 7", "days": 3}
CALL = {"type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
ENDS = ("<|im_end|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>")
THINKERS = ["gptoss", "qwen3", "qwen3_5_think", "glm4moe", "glm4_7", "nemotron_3_nano", "gemma4"]


def read(tokenizer, prompt, text, finish="stop", tools=(WEATHER,), stops=()):
    answer = Answer(tokenizer, prompt, stops, Dialect(tokenizer), list(tools))
    tokens = [Token(0, 0, token, 0.0) for token in tokenizer.encode(text)]
    tokens.append(Token(0, 0, tokenizer.eos_token_id, 0.0, finish))
    pieces = list(map(answer.put, tokens))
    parts = ("".join(getattr(piece, name) for piece in pieces) for name in ("reasoning", "text"))
    return *parts, [(name, json.loads(arguments)) for name, arguments in answer.calls]


def round_trip(name, message):
    tokenizer, options = chat_tokenizer(name), {"tools": [WEATHER], "enable_thinking": True}
    prompt = encode_chat(tokenizer, ASKED, **options)
    chat = [*ASKED, {"role": "assistant", "content": ""} | message]
    whole = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    start = tokenizer.decode(prompt)
    text = whole[max(n for n in range(len(start) + 1) if whole.startswith(start[:n])) :]
    for end in ENDS:
        text = text.split(end)[0]
    return read(tokenizer, prompt, text)


@pytest.mark.parametrize("name", [*THINKERS, "qwen2_5", "qwen3_coder"])
def test_reasoning_and_calls(name):
    thought = "Look\nit up: 天気." * (name in THINKERS)
    calls = [CALL] * (1 if name == "gptoss" else 2)
    found = round_trip(name, {"reasoning_content": thought, "tool_calls": calls})
    assert found == (thought, "", [("get_weather", ARGUMENTS)] * len(calls))


@pytest.mark.parametrize("name", [*THINKERS[:-1], "qwen2_5", "smollm2"])
def test_reasoning_and_an_answer(name):
    thought, said = "Be brief." * (name in THINKERS), "Hello,\n\n日本 < 3."
    assert round_trip(name, {"reasoning_content": thought, "content": said}) == (thought, said, [])


def test_the_forms_that_gpt_oss_itself_writes():
    tokenizer, start = chat_tokenizer("gptoss"), "<|end|><|start|>assistant<|channel|>"
    text = f"<|channel|>analysis<|message|>Hm{start}commentary<|message|>One moment.{start}"
    text += 'commentary to=functions.get_weather <|constrain|>json<|message|>{"days":1}'
    assert read(tokenizer, [5], text) == ("Hm", "One moment.", [("get_weather", {"days": 1})])
    assert read(tokenizer, [5], "<|channel|>final <|constrain|>JSON<|message|>{}") == ("", "{}", [])


def test_a_tokenizers_own_response_template():
    tokenizer = chat_tokenizer.__wrapped__("smollm2")
    fields = {"thinking": {"open": "[[", "close": "]]"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    assert read(tokenizer, encode_chat(tokenizer, ASKED), "[[a]]b") == ("a", "b", [])


def test_what_is_no_markup_stays_text():
    tokenizer = chat_tokenizer("qwen3")
    assert read(tokenizer, [5], "Write <think>.") == ("", "Write <think>.", [])
    assert read(tokenizer, [5], "<tool_call>{}", tools=()) == ("", "<tool_call>{}", [])
    assert read(tokenizer, [5], "<think>a.b</think>c.d", stops=["."])[:2] == ("a.b", "c")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "get_weather", "arguments": {"a</tool_call> More.'),
        ("qwen3", '<tool_call>{"name": "get_weather", "parameters": {"days": 1}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "get_weather", "arguments": 5}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
        ("qwen3", "Use the <tool_call> tag, and not <tool_call> twice."),
        ("qwen3_coder", '<tool_call>\n<function=get_weather>{"days": 1}</function></tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=get_weather><parameter=days>\n3\n</parameter>"),
    ],
)
def test_a_malformed_call_stays_text(name, text):
    assert read(chat_tokenizer(name), [5], text) == ("", text, [])


def test_tagged_arguments_get_their_types():
    properties = {"a": {"$ref": "#/$defs/A"}, "n": {"enum": [1, 3]}, "s": {"type": "string"}}
    parameters = {"properties": properties | {"loop": {"$ref": "#/properties/loop"}}}
    tool = {
        "function": {"name": "f", "parameters": parameters | {"$defs": {"A": {"type": "object"}}}}
    }
    values = {"a": '{"x": 1}', "n": "3", "s": "3"}
    tags = "".join(f"<parameter={key}>{value}</parameter>" for key, value in values.items())
    text = f"<tool_call><function=f>{tags}</function></tool_call>"
    calls = read(chat_tokenizer("qwen3_coder"), [5], text, tools=[tool])[2]
    assert calls == [("f", {"a": {"x": 1}, "n": 3, "s": "3"})]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think", "gptoss", "gemma4"])
def test_a_random_model_follows_a_schema_after_its_reasoning(name):
    tokenizer, schema = chat_tokenizer(name), WEATHER["function"]["parameters"]
    model, dialect = text_model("llama", tokenizer), Dialect(tokenizer)
    prompt, ends = encode_chat(tokenizer, ASKED), frozenset([tokenizer.eos_token_id])
    guide = Grammars(tokenizer, model.config.vocab_size, ends).for_value(schema, dialect, prompt)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    model.lm_head.bias.data[440:] = 5  # This makes markers likely, so that reasoning is short.
    seeds = range(12)
    requests = [
        Request(prompt, 900, Sampling(3.0), ends, seed, guide=guide.copy()) for seed in seeds
    ]
    answers = [Answer(tokenizer, prompt, (), dialect, None, True) for _ in seeds]
    texts, reasoning = [""] * len(seeds), ""
    for index, _, piece in read_answers(Engine(model), requests, answers):
        texts[index] += piece.text
        reasoning += piece.reasoning
    for text in texts:
        jsonschema_rs.validate(schema, json.loads(text))
    assert bool(reasoning) == (name != "smollm2")
