"""Compares the lean decoder with transformers, which runs dequantized weights without a cache."""

import pytest
import torch
from engines import LONG, PROMPTS, answers, assert_decodes_like, checked_engine
from tiny_models import MOE, tiny, twin

import microscale as mx
from microscale.backends.cpu import program
from microscale.models.engine import fallback
from microscale.models.engine.requests import Request
from microscale.models.generation import decoder_in_use

ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "olmoe", "granitemoe"]


def pair(architecture, **changes):
    model = tiny(architecture, **changes)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    experts = "mxfp4" if architecture in MOE else None
    expected = twin(model, experts, "mxfp6", "mxint8")
    return mx.quantize_model(model, mx.Recipe(experts, "mxfp6", "mxint8")), expected


SHORT = {"original_max_position_embeddings": 18, "rope_theta": 1e4}
LONGROPE = {"short_factor": [1.0] * 12, "long_factor": [1.0 + i for i in range(12)], "factor": 3.0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GAINS = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.7}
CASES = [(architecture, {}) for architecture in ARCHITECTURES] + [
    ("granitemoe", GAINS | {"logits_scaling": 1.5, "attention_bias": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 80}),
    ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1}),
    ("llama", {"rope_parameters": {"rope_type": "llama3"} | LLAMA3 | SHORT}),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ("mixtral", {"sliding_window": 18}),
    ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    ("olmoe", {"clip_qkv": 0.8, "num_key_value_heads": 4}),
]


@pytest.mark.parametrize(("architecture", "changes"), CASES)
def test_native_and_portable_layers(architecture, changes, monkeypatch):
    model, expected = pair(architecture, **changes)
    assert "decoder: lean, native" in mx.summary(model)
    assert_decodes_like(model, expected, step_tokens=29)
    monkeypatch.setattr(program, "_THIN", 0)  # PyTorch then takes even these small float matrices.
    assert decoder_in_use(expected).startswith("lean, in PyTorch")
    assert_decodes_like(expected, expected, step_tokens=29)
    with mx.use_backend("reference"):
        assert_decodes_like(model, expected, PROMPTS[:2], steps=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["qwen3", "olmoe"])
def test_every_variant_and_dtype(variant, architecture, dtype):
    # With every expert chosen, rounding cannot change the routing.
    changes = {"num_experts_per_tok": 12} if architecture in MOE else {}
    model, expected = pair(architecture, initializer_range=0.05, **changes)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 0.04, torch.float16: 0.005}[dtype]
    assert_decodes_like(model, expected, steps=3, tolerance=tolerance)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen2_moe", "llama"])
def test_the_fallback(architecture, monkeypatch):
    monkeypatch.setattr(fallback, "STEP_TOKENS", 29)
    model, expected = pair(architecture)
    assert_decodes_like(model, expected, runner=fallback.TransformersRunner(model))


def test_longrope_follows_each_sequence():
    model, expected = pair("llama", rope_parameters={"rope_type": "longrope"} | LONGROPE | SHORT)
    together = mx.generate(model, PROMPTS, 6, stop_token_ids=[])
    for prompt, tokens in zip(PROMPTS, together.token_ids, strict=True):
        theirs = expected.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=None)
        assert tokens == theirs[0, len(prompt) :].tolist()


def test_the_cache_grows():
    model, expected = pair("mixtral", max_position_embeddings=2000)
    for decoding in (model, expected):
        out = mx.generate(decoding, PROMPTS[:2], 200, 1.0, [], seed=0)
        with torch.no_grad():
            logits = expected(torch.tensor([LONG + out.token_ids[1]])).logits[0, len(LONG) - 1 : -1]
        wanted = logits.log_softmax(-1).gather(1, torch.tensor(out.token_ids[1])[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(out.logprobs[1]), wanted, rtol=0, atol=1e-3)


def test_no_token_is_run_twice_or_in_vain():
    model, expected = pair("llama")
    engine = checked_engine(model, expected, step_tokens=25)
    prompts = [LONG, [7, 8, 9], LONG, list(range(3, 65))]  # The last soon fills the context.
    answers(engine, [Request(prompt, 4) for prompt in prompts])
    assert engine.rows[:4] == [25] * 4
    assert sum(engine.rows) == (37 + 3 + 62) + (3 + 3 + 3 + 1)


@pytest.mark.parametrize("path", ["paged", "fallback"])
def test_a_conversation_keeps_its_cache(path):
    model, expected = pair("llama")
    runner = fallback.TransformersRunner(model) if path == "fallback" else None
    engine, prompt, seen = checked_engine(model, expected, runner=runner), LONG[:20], []
    if runner:
        model.model.embed_tokens.register_forward_pre_hook(lambda _, x: seen.append(x[0].numel()))
    rows = seen if runner else engine.rows
    for cut, prefilled in ((None, 20), (None, 3), (10, 10 if runner else 1)):
        rows.clear()
        (tokens,) = answers(engine, [Request(prompt[:cut], 4)])
        assert rows == [prefilled, 1, 1, 1]
        prompt = prompt + [token.id for token in tokens] + [7, 8]


@pytest.mark.parametrize("path", ["native", "portable", "fallback"])
def test_routed_experts(path):
    model, expected = pair("qwen3_moe")
    if path == "fallback":
        model.register_forward_hook(lambda *_: None)
    out = mx.generate(expected if path == "portable" else model, PROMPTS, 3, routed_experts=True)
    for prompt, tokens, experts in zip(PROMPTS, out.token_ids, out.routed_experts, strict=True):
        ids = torch.tensor([prompt + tokens[:-1]])
        logits = torch.stack(expected(ids, output_router_logits=True).router_logits, 1)
        assert experts.dtype == torch.int16 and torch.equal(experts.long(), logits.topk(2).indices)
    assert mx.generate(model, PROMPTS, 3).routed_experts is None


def test_whatever_is_attached_is_run():
    model, _ = pair("llama")
    plain, projection = mx.generate(model, PROMPTS, 3), model.model.layers[1].mlp.up_proj
    model(torch.tensor([LONG]), output_hidden_states=True)
    assert decoder_in_use(model) == "lean, native"
    with projection.register_forward_hook(lambda _, __, output: -output):
        assert "hooks are attached" in mx.summary(model)
        assert mx.generate(model, PROMPTS, 3).token_ids != plain.token_ids
    model.model.layers[1].mlp.up_proj = torch.nn.Sequential(projection, torch.nn.Tanh())
    assert "native" not in decoder_in_use(model)
    assert_decodes_like(model, model, steps=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.mlp.gate, "top_k", 4),
        lambda layer: setattr(layer.mlp.gate, "norm_topk_prob", True),
        lambda layer: setattr(layer, "mlp", torch.nn.Linear(96, 96)),
    ],
)
def test_a_changed_model_computes_what_it_now_says(change):
    model, _ = pair("qwen3_moe")
    change(model.model.layers[0])
    assert_decodes_like(model, model, steps=2)


def test_a_forward_that_is_replaced_on_the_class(monkeypatch):
    model, _ = pair("llama")
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x)
    assert "LlamaRMSNorm.forward is replaced" in decoder_in_use(model)


def test_under_autocast():
    model = tiny("mixtral", initializer_range=0.02)
    plain = mx.generate(model, [LONG], 1).logprobs[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert mx.generate(model, [LONG], 2).logprobs[0][:1] == pytest.approx(plain, abs=0.02)


def test_a_model_with_state_in_its_modules():
    model = tiny("recurrent_gemma", num_hidden_layers=3, lru_width=96, attention_window_size=16)
    prompts = [[5, 6, 7], [5, 6, 7], [8, 9, 10]]
    stops = mx.generate(model, prompts[2:], 1).token_ids[0]
    together = mx.generate(model, prompts, 4, stop_token_ids=stops)
    for prompt, logprobs in zip(prompts, together.logprobs, strict=True):
        alone = mx.generate(model, [prompt], 4, stop_token_ids=stops)
        assert logprobs == pytest.approx(alone.logprobs[0], abs=1e-4)


def test_a_conversation_that_crosses_longropes_switch():
    model, _ = pair("llama", rope_parameters={"rope_type": "longrope"} | LONGROPE | SHORT)
    engine = checked_engine(model, None)
    for prompt in (LONG[:12], LONG):
        ((token,),) = answers(engine, [Request(prompt, 1)])
        assert [token.logprob] == pytest.approx(mx.generate(model, [prompt], 1).logprobs[0])
