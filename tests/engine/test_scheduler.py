"""Scheduling, budgets and prefixes. Every logit is compared with transformers, without a cache."""

import copy
import functools
import gc
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zoo
from engines import LONG, PROMPTS, answers, checked_engine, sampled
from tiny_models import blocky, tiny, trained_tokenizer

import microscale as mx
from microscale import rollout
from microscale.models.engine import runner, scheduler, states
from microscale.models.engine.fallback import TransformersRunner
from microscale.models.engine.requests import Request
from microscale.models.engine.scheduler import Engine
from microscale.models.generation import window_logits
from microscale.models.sampling import Sampling

ROOMY = {"max_position_embeddings": 4096}
WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
KINDS = ["full", "window", "recurrent"]
TEXT = random.Random(0).choices(range(3, 130), k=2000)


@functools.cache
def model_with(kind):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "recurrent":
            return zoo.build("qwen3_next", **ROOMY)
        return tiny("qwen2", **ROOMY, **WINDOW) if kind == "window" else tiny("mixtral", **ROOMY)


def engine_with(kind, is_checked=True, **options):
    model = model_with("full" if kind == "fallback" else kind)
    options |= {"runner": TransformersRunner(model)} if kind == "fallback" else {}
    engine = checked_engine(model, model if is_checked else None, 1e-3, **options)
    assert isinstance(engine.runner, TransformersRunner) == (kind == "fallback")
    return engine


def ids_of(results):
    return [[token.id for token in tokens] for tokens in results]


@pytest.mark.parametrize("kind", [*KINDS, "fallback"])
def test_requests_join_and_leave_under_a_tight_budget(kind):
    draw, budget = random.Random(1), None
    if kind != "fallback":
        budget = 2 * engine_with(kind).runner.states.bytes_needed(70)
    engine = engine_with(kind, step_tokens=23, kv_cache_bytes=budget)
    settings = [Sampling(), Sampling(1.0), Sampling(0.7, 5), Sampling(1.2, None, 0.8)]
    requests, got, cancelled = {}, {}, set()
    while len(requests) < 12 or engine.is_busy:
        if len(requests) < 12 and draw.random() < 0.5:
            prompt = TEXT[: draw.choice([1, 16, 37])] + TEXT[100 : 100 + draw.choice([0, 0, 2, 13])]
            request = Request(prompt, draw.choice([1, 3, 20]), draw.choice(settings), seed=len(got))
            handle = engine.add(request)
            requests[handle], got[handle] = request, []
        if got and draw.random() < 0.05:
            cancelled.add(handle := draw.choice(list(got)))
            engine.cancel(handle)
        for token in engine.step():
            assert token.error is None and token.handle not in cancelled
            got[token.handle].append(token.id)
        assert budget is None or sum(pool.nbytes for pool in engine.runner.states.pools) <= budget
    for handle, request in requests.items():
        (alone,) = ids_of(answers(engine_with(kind, False), [request]))
        assert got[handle] == (alone[: len(got[handle])] if handle in cancelled else alone)


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_that_outgrow_the_budget_are_recomputed(kind):
    requests = sampled([TEXT[i : i + 3] for i in range(4)], [60] * 4)
    roomy = engine_with(kind, False, records_experts=True)
    requests = [request._replace(records_experts=True) for request in requests]
    expected, needed = answers(roomy, requests), roomy.runner.states.bytes_needed
    budget = max(needed(62), 3 * needed(16))
    tight = engine_with(kind, False, records_experts=True, kv_cache_bytes=budget)
    results = answers(tight, requests)
    assert ids_of(results) == ids_of(expected) and sum(tight.rows) > sum(roomy.rows)
    for ours, theirs in zip(results, expected, strict=True) if kind != "window" else ():
        assert len(ours[-1].experts) == 62 and torch.equal(ours[-1].experts, theirs[-1].experts)

    message = f"prompt of 3 tokens with 900 new ones needs .* kv_cache_bytes is {budget}"
    with pytest.raises(ValueError, match=message):
        mx.generate(model_with(kind), [[5, 6, 7]], 900, kv_cache_bytes=budget)


def test_a_lone_sequence_may_outgrow_the_default_budget(monkeypatch):
    page = engine_with("full").runner.states.bytes_needed(16)
    expected = mx.generate(model_with("full"), PROMPTS[:2], 40, stop_token_ids=[]).token_ids
    monkeypatch.setattr(runner, "default_budget", lambda device: 2 * page)
    assert mx.generate(model_with("full"), PROMPTS[:2], 40, stop_token_ids=[]).token_ids == expected
    with pytest.raises(ValueError, match=f"the free memory is {4 * page}"):
        mx.generate(model_with("full"), [TEXT[:65]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_computes_its_shared_prefixes_once(kind):
    groups = [TEXT[:70] + TEXT[first : first + 20] for first in (200, 300)]
    engine = engine_with(kind, step_tokens=50)
    engine.runner.expects_more = False
    results = answers(engine, sampled(groups * 3, [2] * 6))
    assert sum(engine.rows) == 70 + 2 * 20 + 6
    assert len({tuple(ids) for ids in ids_of(results)}) > 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_whose_template_drops_the_end_of_the_last_turn(kind):
    engine = engine_with(kind, records_experts=True)
    answers(engine, [Request(TEXT[:90], 30, records_experts=True)])
    engine.rows.clear()
    request = Request(TEXT[:87] + TEXT[500:520], 2, records_experts=True)
    ((_, last),) = answers(engine, [request])
    assert sum(engine.rows) == 21 + 5 * (kind == "recurrent")
    if kind != "window":
        ((_, fresh),) = answers(engine_with(kind, False, records_experts=True), [request])
        assert torch.equal(last.experts, fresh.experts)


def test_memory_follows_the_tokens_held():
    def peak(model, prompts, count=8):
        engine = Engine(model)
        answers(engine, [Request(prompt, count) for prompt in prompts])
        return sum(pool.nbytes for pool in engine.runner.states.pools)

    model, short = model_with("full"), [TEXT[i : i + 4] for i in range(1, 256)]
    assert peak(model, [TEXT, *short]) <= 1.2 * (peak(model, [TEXT]) + peak(model, short))
    assert peak(model, [TEXT[:400]] * 8) < 1.5 * peak(model, [TEXT[:400]])
    windowed = tiny("mixtral", sliding_window=20, **ROOMY)
    assert peak(windowed, [[5]], 200) < peak(model, [[5]], 200) / 2


def test_the_least_recently_used_prefix_goes_first():
    engine = engine_with("full", False)
    engine.runner.states.idle_bytes = engine.runner.states.bytes_needed(2 * 64)
    a, b, c, d = (TEXT[first : first + 64] for first in range(0, 400, 100))
    for prompt, rows in ((a, 64), (b, 64), (a, 1), (c, 64), (a, 1), (d, 64), (a, 1), (b, 64)):
        answers(engine, [Request(prompt, 1)])
        assert engine.rows[-1] == rows


def test_a_finished_sequences_place_is_refilled_at_once(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SEQUENCES", 2)
    engine = engine_with("full")
    answers(engine, [Request([5 + i], count) for i, count in enumerate([6, 2, 2, 2])])
    assert engine.rows == [2] * 6


class FailingEmbedding(torch.nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) / (1 // (99 not in ids))


def test_a_nan_that_has_left_the_window_spoils_no_shared_prefix():
    model = tiny("mistral", sliding_window=8, max_position_embeddings=128)
    model.model.embed_tokens.weight.data[130] = torch.nan
    good = Request([*TEXT[:34], 7, 8], 2)
    bad = Request([*TEXT[:34], 130, *TEXT[100:160]], 1)
    assert 130 not in good.prompt + bad.prompt[35:]
    assert ids_of(answers(Engine(model), [bad, good]))[1:] == ids_of(answers(Engine(model), [good]))


@pytest.mark.parametrize("fault", ["nan", "raises"])
def test_one_requests_error_touches_no_other(fault):
    model = copy.deepcopy(model_with("full"))
    good = [Request([*LONG[:20], 5], 4), Request([7], 4)]
    bad, expected = Request([*LONG[:20], 99, 6], 4), ids_of(answers(Engine(model), good))
    if fault == "nan":
        model.model.embed_tokens.weight.data[99] = torch.nan
    else:
        model.model.embed_tokens.__class__ = FailingEmbedding
    engine, tokens = Engine(model), []
    handles = [engine.add(request) for request in (bad, *good)]
    while engine.is_busy:
        try:
            tokens += engine.step()
        except ZeroDivisionError:
            assert fault == "raises" and not tokens
    (failure,), *others = ([t for t in tokens if t.handle == handle] for handle in handles)
    assert failure.finish == "error" and ids_of(others) == expected
    with pytest.raises(ValueError if fault == "nan" else ZeroDivisionError):
        mx.generate(model, [[7], bad.prompt])


@pytest.mark.parametrize("kind", [*KINDS, "fallback"])
def test_ctrl_c_at_any_line_leaves_the_engine_sound(kind):
    requests = sampled([LONG, LONG, [*LONG[:20], 4], [9]], [4, 3, 2, 5])
    expected, draw = ids_of(answers(engine_with(kind, False), requests)), random.Random(0)
    files = {module.__file__ for module in (scheduler, runner, states)}
    engine, got, left = engine_with(kind, False), {}, 0

    def interrupt(frame, event, _):
        nonlocal left
        # Once `step` has taken its tokens to return them, they are the caller's.
        if event == "line" and "tokens" not in frame.f_locals and (left := left - 1) == 0:
            raise KeyboardInterrupt
        return interrupt if frame.f_code.co_filename in files else None

    interrupts, previous = 0, sys.gettrace()
    while interrupts < 25:
        got = {engine.add(request): [] for request in requests}
        while engine.is_busy:
            left = draw.randrange(1, 250 if kind == "fallback" else 1200)
            sys.settrace(interrupt)
            try:
                with torch.inference_mode():  # This restores the mode if its exit is interrupted.
                    tokens = engine.step()
            except KeyboardInterrupt:
                tokens, interrupts = [], interrupts + 1
            finally:
                sys.settrace(previous)
            for token in tokens:
                got[token.handle].append(token.id)
        assert list(got.values()) == expected


@pytest.fixture
def rows_run(monkeypatch):
    seen, run = [], runner.PagedRunner.run

    def counting(self, batch):
        seen.append(sum(rows for _, rows in batch))
        return run(self, batch)

    monkeypatch.setattr(runner.PagedRunner, "run", counting)
    return seen


def overwrite(model):
    weight = model.model.layers[0].self_attn.v_proj.weight
    weight.overwrite(mx.quantize(-mx.dequantize(weight.tensor), "mxfp8"))


@pytest.mark.parametrize(
    "change",
    [
        overwrite,
        lambda model: model.model.layers[0].input_layernorm.weight.data[3:4].add_(1),
        lambda model: model.model.embed_tokens.weight.data[TEXT[5]].neg_(),
        lambda model: model.model.layers[0].self_attn.v_proj.weight.stored_scales.add_(1),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    ],
)
def test_a_prefix_outlives_a_call_only_while_the_model_is_unchanged(change, rows_run):
    model = mx.quantize_model(tiny("llama", **ROOMY), "mxfp8")
    before = mx.generate(model, [TEXT[:70]], 1).logprobs[0]
    assert mx.generate(model, [TEXT[:70]], 1).logprobs[0] == pytest.approx(before, abs=1e-4)
    change(model)
    after = mx.generate(model, [TEXT[:70]], 1).logprobs[0]
    assert rows_run == [70, 1, 70]
    wanted = model(torch.tensor([TEXT[:70]])).logits[0, -1].log_softmax(-1).max().item()
    assert after == pytest.approx([wanted], abs=1e-4)


def test_kept_prefixes_stay_out_of_copies_and_keep_nothing_alive(rows_run):
    model = mx.quantize_model(tiny("llama", **ROOMY), "mxfp8")
    mx.generate(model, [[5]], 1)
    size = len(pickle.dumps(model))
    first, again = (mx.generate(model, [TEXT[:70]], 1, 1.0, seed=0) for _ in range(2))
    mx.generate(model, [TEXT[:70]], 1)
    mx.generate(copy.deepcopy(model), [TEXT[:70]], 1)
    assert first == again and rows_run[1:] == [70] * 4 and len(pickle.dumps(model)) == size

    with ThreadPoolExecutor(3) as pool:
        outs = pool.map(lambda n, model=model: mx.generate(model, [TEXT[:n]], 3), [66, 70, 90] * 2)
        ids = [out.token_ids[0] for out in outs]
    assert (
        ids == 2 * mx.generate(copy.deepcopy(model), [TEXT[:n] for n in (66, 70, 90)], 3).token_ids
    )
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("format", ["mxint8", "mxfp8"])
def test_a_quantized_cache_matches_transformers_with_rounded_keys_and_values(format, tmp_path):
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, *rest, **more):
            keys, values = (mx.dequantize(mx.quantize(x, format)) for x in (keys, values))
            return super().update(keys, values, *rest, **more)

    model, ids = tiny("llama", num_hidden_layers=1), torch.tensor(LONG)
    with torch.no_grad():
        wanted = model(ids[None], past_key_values=Rounding(config=model.config)).logits[0]
    (logits,), (exact,) = window_logits(model, [ids], format), window_logits(model, [ids])
    assert (logits - wanted).abs().mean() < 0.05 * (exact - wanted).abs().mean()

    model.save_pretrained(tmp_path)
    loaded, best = mx.load(tmp_path, kv_cache_format=format), logits[-1].log_softmax(-1).max()
    out = mx.generate(loaded, [LONG], 1)
    assert out == mx.generate(model, [LONG], 1, kv_cache_format=format)
    assert out.logprobs[0] == pytest.approx([best.item()], abs=1e-5)
    assert out != mx.generate(loaded, [LONG], 1, kv_cache_format="none")


def test_cache_options_are_never_ignored(command, tmp_path):
    model = tiny("llama")
    for options in ({"kv_cache_format": "mxfp4"}, {"kv_cache_bytes": 0}, {"kv_cache_bytes": 1e9}):
        with pytest.raises(ValueError, match="but must be"):
            mx.generate(model, [[5]], **options)
    with pytest.raises(ValueError, match="kv_cache_bytes is 9"):
        rollout.Engine(model, kv_cache_bytes=9).generate([[5]])
    plain, rounded = (rollout.Engine(model, kv_cache_format=f) for f in (None, "mxfp8"))
    assert plain.generate([LONG], 1).logprobs != rounded.generate([LONG], 1).logprobs

    model.register_forward_hook(lambda *_: None)
    for options in ({"kv_cache_format": "mxint8"}, {"kv_cache_bytes": 1 << 30}):
        with pytest.raises(ValueError, match="needs the paged KV cache"):
            mx.generate(model, [[5]], **options)

    mx.save(blocky("granitemoe"), tmp_path, tokenizer=trained_tokenizer())
    arguments = "run", str(tmp_path), "def", "--max-new-tokens", "2", "--kv-cache-format"
    assert command(*arguments, "mxint8")[0] == 0
    assert "kv_cache_format is 'int3'" in command(*arguments, "int3")[2]


def test_transformers_cache_batches_in_cohorts():
    model, shapes = copy.deepcopy(model_with("full")), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    engine = Engine(model, runner=TransformersRunner(model))
    for prompt in ([5, 6], [7], [5, 6]):
        engine.add(Request(prompt, 3))
    engine.step()
    engine.add(Request(TEXT[:1100], 1))  # So much padding would cost more than another pass.
    engine.add(Request([8, 9, 10], 1))
    engine.step()
    assert shapes == [(2, 2), (3, 1), (1, 512), (1, 3)]


def test_a_chunk_that_does_not_fit_is_halved():
    model = tiny("mistral", sliding_window=32, max_position_embeddings=1024)
    page = sum(kind.page_bytes for kind in Engine(model).runner.states._kinds)
    engine = checked_engine(model, model, step_tokens=512, kv_cache_bytes=16 * page)
    answers(engine, [Request([5 + i % 50 for i in range(700)], 1)])
    assert engine.rows[0] == 256 and len(engine.rows) <= 6  # Steps of one page would be 44.
