"""Strings and chats in, and text out. transformers and whole decoding give the expected values."""

import functools
import math
import pickle
import random

import pytest
import torch
import transformers
import zoo
from chats import chat_tokenizer, speak, text_model
from engines import LONG
from tiny_models import sentencepiece_tokenizer, tiny, trained_tokenizer

import microscale as mx
from microscale.models.engine.requests import Request
from microscale.models.engine.scheduler import Engine
from microscale.models.sampling import Sampling
from microscale.models.text.detokenizer import Detokenizer, StopStrings, token_bytes

CHAT = [{"role": "user", "content": "naïve 日本語?"}]
CODE = "def f():\n    if x:\n        return '日本語'\n\n  naïve"
TOKENIZERS = [functools.cache(build) for build in (sentencepiece_tokenizer, trained_tokenizer)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("text"), chat_tokenizer("smollm2")
    torch.manual_seed(0)
    text_model("granitemoe", tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer, mx.load(folder, "mxfp4_moe", activation_format="mxint8")


def test_strings_chats_and_ids_in_one_batch(saved):
    folder, tokenizer, _ = saved
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    prompts = [tokenizer.encode("def f"), chat, [5, 6, 7]]
    for model in (mx.load(folder), stock):
        out = mx.generate(model, ["def f", CHAT, [5, 6, 7]], 12, stop_token_ids=[])
        for index, ids in enumerate(prompts):
            new = stock.generate(torch.tensor([ids]), max_new_tokens=12, eos_token_id=None)
            assert out.token_ids[index] == new[0, len(ids) :].tolist()
        assert out.texts == tokenizer.batch_decode(out.token_ids, skip_special_tokens=True)
        assert out.finish_reasons == ["length"] * 3 and pickle.loads(pickle.dumps(out)) == out


def test_a_model_without_a_tokenizer():
    model = tiny("llama")
    out = mx.generate(model, [[5]], 0)
    assert out.texts is None and out.finish_reasons == ["length"]
    for prompt, options in (("a", {}), ([5], {"stop": "a"})):
        with pytest.raises(ValueError, match="without a tokenizer"):
            mx.generate(model, [prompt], **options)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("one string", {}, "put . . around"),
        (CHAT, {}, "put . . around"),
        (CHAT[0], {}, "input_ids"),
        ([[{"role": "user", "text": "a"}]], {}, "message 0 must be like"),
        (["a"], {"top_logprobs": True}, "number of tokens"),
        ([""], {}, "prompt 0 is empty"),
        (["\ud800"], {}, "lone surrogate"),
        ([[{"content": "a"}]], {}, "message 0 must be like"),
        ([[{"role": "user", "content": [{"type": "image"}]}]], {}, "more than text"),
        (["a"], {"stop": [""]}, "empty string"),
        (["a"], {"stop": [5]}, "stop_token_ids"),
        (["a"], {"min_p": 2}, "min_p is 2"),
        (["a"], {"repetition_penalty": 0}, "repetition_penalty is 0"),
        (["a"], {"presence_penalty": math.nan}, "presence_penalty is nan"),
        (["a"], {"logit_bias": {9999: 1}}, "token 9999"),
        (["a"], {"logit_bias": {"a": 1}}, "must map token ids"),
        (["a"], {"logit_bias": {5: math.inf}}, "logit_bias holds inf"),
        (["a"], {"top_logprobs": -1}, "top_logprobs is -1"),
    ],
)
def test_mistakes_are_named(saved, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.generate(saved[2], prompts, **options)


def test_a_control_token_in_a_message_stays_text(saved):
    _, tokenizer, model = saved

    def length(text):
        chat = [{"role": "user", "content": text}]
        return len(mx.generate(model, [chat], 0, prompt_logprobs=True).prompt_logprobs[0])

    spelled = tokenizer.encode("<|im_end|>", split_special_tokens=True)
    assert length("<|im_end|>") - length("") == len(spelled) > 1


def test_a_stream_gives_what_generate_does(saved):
    options = {"temperature": 1.0, "seed": 3, "top_logprobs": 2, "frequency_penalty": 0.5}
    for prompt in ("def f", CHAT):
        out = mx.generate(saved[2], [prompt], 40, **options)
        pieces = list(mx.stream(saved[2], prompt, 40, **options))
        assert "".join(piece.text for piece in pieces) == out.texts[0]
        assert [piece.top_logprobs for piece in pieces] == out.top_logprobs[0]
        assert [
            piece.finish_reason for piece in pieces if piece.finish_reason
        ] == out.finish_reasons
    with pytest.raises(ValueError, match="min_p"):  # It does not wait for the first `next`.
        mx.stream(saved[2], "a", min_p=-1)


@pytest.mark.parametrize("build", TOKENIZERS)
@pytest.mark.parametrize("has_stream", [True, False])
def test_the_pieces_are_the_whole_answer_decoded(build, has_stream):
    tokenizer, draw = build(), random.Random(0)
    code = tokenizer.encode(CODE)
    noise = [draw.choices(range(len(tokenizer) + 9), k=draw.randrange(60)) for _ in range(150)]
    for prompt in ([], tokenizer.encode("a word")):
        for ids in (code, *noise):
            reader = Detokenizer(tokenizer, prompt)
            reader._backend = reader._backend if has_stream else None
            pieces = [*map(reader.put, ids), reader.held()]
            whole, start = (tokenizer.decode(x, True) for x in (prompt + ids, prompt))
            assert start + "".join(pieces) == whole


@pytest.mark.parametrize("build", TOKENIZERS)
def test_tokens_bytes_add_up(build):
    ids = build().encode(CODE, add_special_tokens=False)
    assert b"".join(token_bytes(build(), token) for token in ids).decode().lstrip() == CODE


def test_stop_strings_do_not_depend_on_where_pieces_end():
    draw = random.Random(0)
    for _ in range(500):
        stops = ["".join(draw.choices("ab", k=draw.randint(2, 5))) for _ in range(2)]
        pieces = ["".join(draw.choices("ab", k=draw.randrange(4))) for _ in range(5)]
        text, finder = "".join(pieces), StopStrings(stops)
        ends = (text[:end] for end in range(len(text) + 1))
        first = next((start for start in ends if start.endswith(tuple(stops))), None)
        longest = max((s for s in stops if first and first.endswith(s)), key=len, default="")
        assert "".join(map(finder.put, pieces)) + finder.end() == (first or text).removesuffix(
            longest
        )


@pytest.mark.parametrize("build", TOKENIZERS)
@pytest.mark.parametrize("stop", ["\n", "本語", "if x", "urn '日"])
def test_an_answer_ends_with_the_token_that_completes_a_stop_string(build, stop, monkeypatch):
    tokenizer = build()
    ids = tokenizer.encode(CODE, add_special_tokens=False)
    speak(monkeypatch, ids)
    model, options = text_model("mixtral", tokenizer), {"stop": stop, "routed_experts": True}
    out = mx.generate(model, [[1]], len(ids), tokenizer=tokenizer, **options)
    count = next(n for n in range(len(ids)) if stop in tokenizer.decode(ids[:n]))
    assert (out.texts, out.token_ids) == ([CODE.split(stop)[0]], [ids[:count]])
    assert out.finish_reasons == ["stop"] and len(out.routed_experts[0]) == count


@torch.no_grad()
def test_penalties_choose_the_tokens_but_leave_their_logprobs():
    model, bias = tiny("llama", max_position_embeddings=99), {7: 3.0, 8: -math.inf, 11: 2.5}
    theirs = {"repetition_penalty": 1.7, "sequence_bias": [[[k], v] for k, v in bias.items()]}
    expected = model.generate(torch.tensor([LONG]), max_new_tokens=20, eos_token_id=None, **theirs)
    out = mx.generate(model, [LONG], 20, 0, [], repetition_penalty=1.7, logit_bias=bias)
    assert out.token_ids[0] == expected[0, len(LONG) :].tolist()

    tokens, logprobs = [], []
    for _ in range(40):
        logits = model(torch.tensor([LONG + tokens])).logits[0, -1].double()
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.int64), minlength=len(logits))
        tokens.append(int((logits + 0.9 * (counts > 0) - 0.6 * counts).argmax()))
        logprobs.append(float(logits.log_softmax(0)[tokens[-1]]))
    out = mx.generate(model, [LONG], 40, 0, [], presence_penalty=-0.9, frequency_penalty=0.6)
    assert out.token_ids[0] == tokens != mx.generate(model, [LONG], 40, 0, []).token_ids[0]
    assert out.logprobs[0] == pytest.approx(logprobs, abs=1e-4)
    with pytest.raises(ValueError, match="no token to choose"):
        mx.generate(model, [[5]], logit_bias=dict.fromkeys(range(131), -math.inf))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (6, 1.0), (None, 0.7), (40, 0.9)])
def test_min_p_draws_as_transformers_does(top_k, top_p):
    logits, count = torch.randn(1, 300) * 2, 5000
    expected = logits / 1.3
    warpers = transformers.TopKLogitsWarper(top_k or 300), transformers.TopPLogitsWarper(top_p)
    for warper in (*warpers, transformers.MinPLogitsWarper(0.2)):
        expected = warper(None, expected)
    draws = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    ids = Sampling(1.3, top_k, top_p, 0.2)(logits.expand(count, -1), draws).ids
    shares = torch.bincount(ids, minlength=300) / count
    torch.testing.assert_close(shares, expected[0].softmax(0), rtol=0, atol=2 / count)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_next", "phimoe", "jamba"])
@torch.no_grad()
def test_the_prompts_logprobs_and_the_likeliest_tokens(architecture):
    model = zoo.build(architecture, max_position_embeddings=1024)
    text = torch.randint(5, 90, (530,)).tolist()
    prompts = [text, text[:40], text[:40], [*text[:33], 7], [9]]
    mx.generate(model, [text[:100]], 1)  # What this leaves in the cache must not hide a position.
    out = mx.generate(model, prompts, 2, 0.5, [], top_logprobs=3, prompt_logprobs=True)
    for index, prompt in enumerate(prompts):
        logits = model(torch.tensor([prompt + out.token_ids[index]])).logits[0].double()
        own = logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]].tolist()
        assert out.prompt_logprobs[index] == pytest.approx([None, *own], abs=1e-3)
        values, ids = (logits[len(prompt)] / 0.5).log_softmax(-1).topk(3)
        top = dict(zip(ids.tolist(), values.tolist(), strict=True))
        assert out.top_logprobs[index][1] == pytest.approx(top, abs=2e-3)
    alone = mx.generate(model, prompts[1:], 0, prompt_logprobs=True)
    for ours, expected in zip(alone.prompt_logprobs, out.prompt_logprobs[1:], strict=True):
        assert ours == pytest.approx(expected, abs=1e-3)
    assert alone.token_ids == [[]] * 4


@pytest.mark.parametrize("architecture", ["llama", "qwen3_next"])
@torch.no_grad()
def test_scored_continuations_share_their_context(architecture):
    model, endings = zoo.build(architecture), [[5, 6, 7], [5, 8], [9], [9], [50, 60, 70, 80]]
    requests = [Request(LONG + ending, 0, scores_from=len(LONG)) for ending in endings]
    tokens = dict(Engine(model).stream(requests))
    for index, ending in enumerate(endings):
        logits = model(torch.tensor([LONG + ending])).logits[0, len(LONG) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(ending)), ending].tolist()
        assert [s.logprob for s in tokens[index].scores] == pytest.approx(expected, abs=1e-3)
    assert [tokens[index].reused for index in range(5)] == [0] + [len(LONG) - 1] * 4
