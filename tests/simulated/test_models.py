"""Whole models on the simulated device give what they give on the CPU."""

import copy
import functools

import pytest
import torch
import zoo
from engines import answers
from simulated_device import SIM
from simulated_runs import PROMPTS, assert_generates_like
from tiny_models import assert_same_weights, tiny

import microscale as mx
from microscale.models.engine.requests import NoTokenError, Request
from microscale.models.engine.scheduler import Engine
from microscale.models.engine.states import States
from microscale.models.penalties import Penalties
from microscale.models.sampling import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:.*stay unquantized")


@functools.cache
def pair(family):
    """The same model, packed on the device and on the CPU."""
    model = zoo.build(family)
    recipe = "mxfp6" if family == "llama" else "mxfp4_moe"
    return tuple(mx.quantize_model(copy.deepcopy(model).to(own), recipe) for own in (SIM, "cpu"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_next"])
def test_families(family, decoding_steps):
    model, on_cpu = pair(family)
    assert mx.summary(model).endswith("decoder: lean, in PyTorch")
    assert_generates_like(model, on_cpu)
    assert [sum(t.is_read_back for t in step) for step in decoding_steps] == [1] * 3


def test_transformers_own_forward(decoding_steps):
    model, on_cpu = pair("qwen3_moe")
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert "decoder: transformers" in mx.summary(model)
        assert_generates_like(model, on_cpu, routed_experts=True)
    assert len(decoding_steps) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 5, "min_p": 0.05, "logprobs_mode": "processed_logprobs"},
        {"top_p": 0.8, "top_logprobs": 3, "prompt_logprobs": True},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}},
        {"routed_experts": True},
        {"kv_cache_format": "mxint8", "tolerance": 0.05},
    ],
    ids=lambda options: next(iter(options)),
)
def test_sampling_options(options, decoding_steps):
    found, expected = assert_generates_like(*pair("qwen3_moe"), temperature=0.9, seed=1, **options)
    assert len(decoding_steps) == 3
    for name in ("top_logprobs", "prompt_logprobs", "routed_experts"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), rtol=0, atol=1e-3)


def test_requests_with_different_options_share_one_fetch(decoding_steps):
    requests = [
        Request(PROMPTS[0], 3, top_logprobs=2),
        Request(PROMPTS[1], 3, Sampling(1.0, top_p=0.9), seed=0),
        Request(PROMPTS[2], 3, Sampling(0.5), seed=0, penalties=Penalties(1.2)),
    ]
    found, expected = (
        [(token.id, *(token.top or ())) for own in answers(Engine(m), requests) for token in own]
        for m in pair("llama")
    )
    assert found == expected and len(decoding_steps) == 2


def test_a_bias_that_leaves_no_token():
    model, _ = pair("llama")
    with pytest.raises(NoTokenError):
        bias = dict.fromkeys(range(model.config.vocab_size), -torch.inf)
        mx.generate(model, [[5]], logit_bias=bias)


def test_a_long_prompt_is_reused(monkeypatch):
    matches, find = [], States.find

    def watch(states, key):
        matches.append(find(states, key))
        return matches[-1]

    monkeypatch.setattr(States, "find", watch)
    for end in (5, 6):
        matches.clear()
        assert_generates_like(*pair("qwen3_moe"), [[*range(10, 80), end]], steps=2)
    assert matches and all(match.length for match in matches)


@pytest.mark.parametrize(
    "options", [{}, {"method": "gptq", "calibration": list(range(3, 131))}], ids=["nearest", "gptq"]
)
def test_loading_and_saving(options, tmp_path):
    tiny("gpt_oss", num_local_experts=4).save_pretrained(tmp_path / "floats")
    model = mx.load(tmp_path / "floats", "mxfp4_moe", SIM, **options)
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {SIM}
    mx.save(model, tmp_path / "packed")
    on_cpu = mx.load(tmp_path / "packed")
    assert_generates_like(mx.load(tmp_path / "packed", device="sim"), on_cpu)
    assert_same_weights(model.cpu(), on_cpu)
