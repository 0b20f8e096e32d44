"""Whatever is done to a model between two calls, generate agrees with its forward pass."""

import concurrent.futures
import functools
import inspect
import sys

import pytest
import torch
import transformers
from tiny_models import blocky, tiny
from torch import nn

import microscale as mx
from microscale.models.generation import decoder_in_use

PROMPTS = [list(range(10, 22)), [9, 8, 7]]


@torch.no_grad()
def assert_matches_forward(model, out, prompts=PROMPTS):
    for prompt, tokens, logprobs in zip(prompts, out.token_ids, out.logprobs, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 :].double().log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        assert logprobs == pytest.approx(best.values.tolist(), abs=2e-4)


def generate(model, prompts=PROMPTS, **options):
    return mx.generate(model, prompts, 4, stop_token_ids=[], **options)


SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
# The architecture, the attribute under model.model, its new value, and the decoder that follows.
SETTINGS = [
    ("llama", "layers.0.mlp.act_fn", nn.ReLU(), "lean, in PyTorch"),
    ("llama", "layers.1.mlp.act_fn", transformers.activations.GELUActivation(), "lean, native"),
    ("llama", "layers.1.mlp.act_fn", nn.GELU("tanh"), "lean, native"),
    ("llama", "config.hidden_act", "gelu", "lean, native"),
    ("llama", "layers.0.self_attn.scaling", 0.5, "lean, native"),
    ("llama", "layers.0.input_layernorm.variance_epsilon", 0.1, "lean, native"),
    ("llama", "norm.variance_epsilon", 0, "lean, native"),
    ("llama", "rotary_emb.attention_scaling", 1.5, "lean, native"),
    ("llama", "rotary_emb.inv_freq", torch.linspace(1, 0, 16), "lean, native"),
    ("llama", "config.num_hidden_layers", 1, "lean, native"),
    ("llama", "layers.0.post_attention_layernorm", nn.Identity(), "lean, native"),
    ("llama", "layers.0.post_attention_layernorm", nn.LayerNorm(128), "lean, in PyTorch"),
    ("granitemoe", "layers.1.residual_multiplier", 0.2, "lean, native"),
    ("granitemoe", "layers.*.residual_multiplier", 0.2, "lean, native"),
    ("granitemoe", "layers.*.residual_multiplier", torch.linspace(0, 1, 128), "transformers"),
    ("granitemoe", "config.residual_multiplier", 0.2, "lean, native"),
    ("granitemoe", "embedding_multiplier", 1.0, "lean, native"),
    ("granitemoe", "config.embedding_multiplier", 1.0, "lean, native"),
    ("granitemoe", "config.logits_scaling", 3.0, "lean, native"),
    ("granitemoe", "layers.*.block_sparse_moe.router.top_k", 3, "lean, native"),
    ("mixtral", "layers.*.mlp.gate.norm_topk_prob", False, "lean, native"),
    ("mixtral", "config.sliding_window", 3, "lean, native"),
    ("olmoe", "layers.0.mlp.gate.norm_topk_prob", True, "lean, native"),
    ("olmoe", "config.clip_qkv", 0.5, "lean, native"),
    ("olmoe", "config.clip_qkv", 0.0, "transformers"),
    ("qwen2", "layers.0.self_attn.sliding_window", 2, "transformers"),
    ("qwen2", "config.sliding_window", 2, "transformers"),
]


@pytest.mark.parametrize(("architecture", "path", "value", "decoder"), SETTINGS)
def test_a_changed_setting(architecture, path, value, decoder):
    model = blocky(architecture, **SLIDING if architecture == "qwen2" else {})
    generate(mx.quantize_model(model, "mxfp6"))
    for layer in "01":
        *owners, attribute = path.replace("*", layer).split(".")
        setattr(functools.reduce(getattr, owners, model.model), attribute, value)
    assert_matches_forward(model, generate(model))
    assert decoder_in_use(model).startswith(decoder)


def negated(function):
    """functools.wraps makes it look like the original."""
    return functools.wraps(function)(lambda *given, **options: -function(*given, **options))


def passed_on(function):
    return lambda *given, **options: function(*given, **options)


def sharper_attention(module, query, *given, **options):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(module, 3 * query, *given, **options)


@pytest.mark.parametrize(
    "target", ["forward", "__call__", "function", "attention", "unused", "model", "model's class"]
)
def test_a_monkey_patch(target, monkeypatch):
    model = mx.quantize_model(tiny("llama"), "mxfp6")
    generate(model)
    layer, home = model.model.layers[0], sys.modules[type(model).__module__]
    if target in ("forward", "__call__"):
        monkeypatch.setattr(type(layer.mlp), target, negated(getattr(type(layer.mlp), target)))
    elif target == "function":
        monkeypatch.setattr(home, "rotate_half", negated(home.rotate_half))
    elif target == "attention":
        monkeypatch.setitem(home.ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sharper_attention)
    elif target == "unused":
        layer.self_attn.q_norm = type(model.model.norm)(24)
    else:
        owner = model if target == "model" else type(model)
        monkeypatch.setattr(owner, "forward", passed_on(owner.forward))
    assert_matches_forward(model, generate(model))


def test_routed_experts_where_layers_differ_in_top_k():
    model = tiny("qwen3_moe")
    model.model.layers[0].mlp.gate.top_k = 3
    (experts,) = generate(model, PROMPTS[:1], routed_experts=True).routed_experts
    assert (experts[:, 0] >= 0).all() and (experts[:, 1] >= 0).sum(-1).eq(2).all()


@pytest.mark.parametrize("decoder", ["lean", "transformers"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_model_left_in_train_mode(decoder, dropout):
    model = tiny("qwen2_moe", attention_dropout=dropout).train()
    if decoder == "transformers":
        model.register_forward_hook(lambda *_: None)
    assert decoder_in_use(model).startswith(decoder)
    model.gradient_checkpointing_enable()
    model.lm_head.eval()
    modes = [module.training for module in model.modules()]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        outs = list(pool.map(generate, [model] * 6))
    assert [module.training for module in model.modules()] == modes
    for out in outs:
        assert_matches_forward(model.eval(), out)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_with_a_cache_class_of_its_own(order, tmp_path):
    kinds = ["linear_attention", "full_attention"][::order]
    settings = {"num_local_experts": 4, "head_dim": 24, "block_size": 4, "layer_types": kinds}
    tiny("minimax", **settings).save_pretrained(tmp_path)
    model, prompts = mx.load(tmp_path, "mxfp6"), [*PROMPTS, PROMPTS[0], [5]]
    out = generate(model, prompts, routed_experts=True)
    assert_matches_forward(model, out, prompts)
    assert [len(experts) for experts in out.routed_experts] == [15, 6, 15, 4]


@pytest.mark.parametrize("architecture", ["mamba", "falcon_mamba"])
def test_a_model_without_attention(architecture):
    model = tiny(architecture)
    if "cache" not in inspect.signature(model.forward).parameters:
        pytest.skip("this transformers has another name for their cache, so they are refused")
    assert_matches_forward(model, generate(model))
