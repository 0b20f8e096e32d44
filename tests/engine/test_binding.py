"""What binds, what is rejected, and that generate matches the model's own forward either way."""

import copy
import gc
import weakref

import pytest
import torch
import zoo
from tiny_models import blocky
from torch import nn

import microscale as mx
from microscale.backends import primitives as p
from microscale.display import size_text
from microscale.models.engine import probe, registry
from microscale.models.engine.binding import bind
from microscale.models.engine.derived import derive
from microscale.models.engine.families import llama, qwen_moe
from microscale.models.engine.options import set_default_cache_format
from microscale.models.routed_experts import recording_routing

PROMPTS = [list(range(10, 29)), [9, 8, 7]]


def packed(architecture, **changes):
    return mx.quantize_model(zoo.build(architecture, **changes), "mxfp6")


@torch.no_grad()
def assert_matches_forward(model, routed_experts=False):
    out = mx.generate(model, PROMPTS, 3, stop_token_ids=[], routed_experts=routed_experts)
    for index, (prompt, tokens) in enumerate(zip(PROMPTS, out.token_ids, strict=True)):
        with recording_routing(model) as layers:
            logits = model(input_ids=torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        best = logits[0, len(prompt) - 1 :].double().log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        assert out.logprobs[index] == pytest.approx(best.values.tolist(), abs=2e-4)
        if routed_experts:
            expected = torch.stack([ids for (ids,) in layers], 1).sort().values
            assert out.routed_experts[index].sort().values.tolist() == expected.tolist()


def calls(model):
    return sum(isinstance(op, p.Call) for _, op in bind(model).program.instructions)


@pytest.fixture
def rebind(monkeypatch):
    """Gives a module's class another binding, until the test ends."""

    def replace(module, function):
        registry.binder_of(kind := type(module))  # The families register first.
        monkeypatch.setitem(registry._binders, f"{kind.__module__}.{kind.__name__}", function)

    yield replace
    registry._by_fingerprint.cache_clear()


# Llava nests its trunk, and Qwen3-VL has M-RoPE. No family names Qwen3-VL's layers.
@pytest.mark.parametrize("architecture", ["qwen2_moe", "llava", "qwen3_vl_moe"])
def test_a_whole_model_binds(architecture):
    model = packed(architecture)
    assert mx.summary(model).endswith("decoder: lean, native")
    assert_matches_forward(model, routed_experts="moe" in architecture)


def test_copied_classes_bind_around_a_block_that_does_not():
    model = packed("aria_text")
    assert "layers.*.mlp runs its own forward, because nothing binds" in bind(model).description
    assert calls(model) == 2 and "native" not in mx.summary(model).splitlines()[-1]
    assert_matches_forward(model)
    assert bind(model, records_routing=True).program is None
    assert_matches_forward(model, routed_experts=True)


@pytest.mark.parametrize("architecture", ["flex_olmo", "mellum"])
def test_blocks_bind_inside_a_trunk_that_does_not(architecture):
    model = packed(architecture)
    before, binding = list(model.modules()), bind(model)
    assert binding.program is None and list(model.modules()) == before
    assert binding.description.startswith("transformers, because nothing binds")
    assert binding.description.endswith("the CPU core runs layers.*.mlp")
    assert binding.model.model.layers[0].mlp is not model.model.layers[0].mlp
    assert_matches_forward(model, routed_experts=True)

    seen = []
    model.model.layers[0].register_forward_hook(lambda module, *_: seen.append(module))
    assert bind(model).description.endswith("the CPU core runs layers.1.mlp")
    assert_matches_forward(model)
    assert set(seen) == {model.model.layers[0]}


@pytest.mark.parametrize(
    "path",
    [
        "model.embed_tokens",
        "model.layers.0.self_attn.q_norm",
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.mlp",
        "model.layers.1.mlp.experts",
        "lm_head",
    ],
)
def test_a_hook_sees_whole_sequences(path):
    model, shapes = packed("qwen3_moe"), []

    def steer_the_last_token(module, inputs, output):
        shapes.append(output.shape)
        steered = output.clone()
        steered[(slice(None), -1) if output.ndim > 2 else -1] += 1
        return steered

    model.get_submodule(path).register_forward_hook(steer_the_last_token)
    assert bind(model).description.startswith("transformers, because hooks are attached")
    assert not shapes
    out = mx.generate(model, PROMPTS[:1], 1)
    logits = model(torch.tensor(PROMPTS[:1]), logits_to_keep=1).logits[0, -1]
    assert shapes[0] == shapes[1] and out.token_ids == [[logits.argmax()]]
    assert out.logprobs[0][0] == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4)


@pytest.mark.parametrize("path", ["", "model.layers.1", "model.layers.0.self_attn"])
def test_a_hook_around_attention_leaves_the_model_to_transformers(path):
    model = packed("llama")
    model.get_submodule(path).register_forward_pre_hook(lambda *_: None)
    assert bind(model).description.startswith("transformers, because hooks are attached")


def test_a_model_that_was_set_up_for_training_stays_native():
    model = packed("mixtral")
    before = bind(model).description, mx.generate(model, PROMPTS, 3).token_ids
    model.enable_input_require_grads()
    assert "native" in before[0]
    assert (bind(model).description, mx.generate(model, PROMPTS, 3).token_ids) == before


def test_a_failed_probe_is_made_again_once_the_weights_change():
    model = packed("mixtral")
    routers = [layer.mlp.gate.weight.data for layer in model.model.layers]
    for weight in routers:
        weight.zero_()
    assert "native" not in bind(model).description
    for weight in routers:
        weight.normal_()
    assert bind(model).description == "lean, native"


def test_the_summary_shows_what_the_decoder_adds():
    model = packed("deepseek_v3")
    weights = [m.weight for n, m in model.named_modules() if n.endswith("kv_b_proj")]
    nbytes = sum(2 * w.shape.numel() + w.tensor.nbytes for w in weights)
    set_default_cache_format(model, "mxint8")
    assert mx.summary(model).splitlines()[-3:] == [
        f"the decoder holds {size_text(nbytes)} more, in weights that it expands",
        "KV cache: mxint8",
        "decoder: lean, native",
    ]


def test_a_binding_that_ignores_the_sinks_is_rejected(rebind):
    model = packed("gpt_oss")
    rebind(model.model.layers[0].self_attn, llama.attention)
    assert bind(model).program is None
    assert "because its binding ignores sinks (in layers.0.self_attn)" in bind(model).description
    assert_matches_forward(model)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_persistent_buffer_must_be_used_too(persistent):
    model = packed("qwen3_moe")
    model.model.layers[1].mlp.gate.register_buffer("bias", torch.ones(6), persistent)
    assert ("its binding ignores bias" in bind(model).description) == persistent


def test_a_wrong_binding_of_attention_is_rejected(rebind):
    def without_rope(b, m, x, cos_sin, window):
        return b(m.o_proj, b.attention(*llama.projections(b, m, x), m.head_dim, m.scaling))

    model = packed("llama")
    assert bind(model).program
    rebind(model.model.layers[0].self_attn, without_rope)
    assert bind(model).description.startswith("transformers, because its binding does not match")
    assert_matches_forward(model)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "mellum"])
def test_a_wrong_binding_of_a_block_costs_only_that_block(architecture, rebind):
    def scaled(b, m, x):
        return b.emit(p.Scale(qwen_moe.moe(b, m, x), 1.01))

    model = packed(architecture)
    rebind(model.model.layers[0].mlp, scaled)
    if architecture == "mellum":
        assert bind(model).model is model
    else:
        assert calls(model) == 2 and "does not match its own forward" in bind(model).description
    assert_matches_forward(model)


def test_an_unregistered_head_is_probed_again_when_a_setting_changes(rebind):
    model = packed("granite", logits_scaling=1.0)
    rebind(model, llama.causal_lm)  # This is what an unregistered class gets.
    assert bind(model).program
    model.config.logits_scaling = 1.01
    assert bind(model).program is None


def test_the_probe_runs_once_and_on_one_layer_of_each_kind(monkeypatch):
    model, run, programs = packed("llama", num_hidden_layers=6), probe._run, []
    model.model.layers[4].self_attn.scaling = 0.3
    monkeypatch.setattr(probe, "_run", lambda *given: programs.append(given[0]) or run(*given))
    assert bind(model).program and bind(model).program
    (program,) = programs
    assert sum(isinstance(op, p.Attention) for _, op in program.instructions) == 2


def test_rounding_in_large_attention_logits_is_not_a_mismatch():
    model, generator = zoo.build("qwen2"), torch.Generator().manual_seed(0)
    model.model.rotary_emb.inv_freq[-2:] = 0  # These columns add one large number to each logit.
    attention = model.model.layers[0].self_attn
    for layer in (attention.q_proj, attention.k_proj):
        columns = layer.bias.data.view(-1, attention.head_dim // 2)[:, -2:]
        columns.normal_(std=200, generator=generator)
        layer.weight.data.view(len(columns), -1, layer.in_features)[:, -2:] = 0
    assert bind(model).program


def test_a_model_that_asks_for_flash_attention_binds():
    model = packed("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert bind(model).program and model.config._attn_implementation == "flash_attention_2"


def test_weights_that_were_not_finite_leave_no_verdict():
    model = packed("llama")
    model.model.norm.weight.data[0] = torch.nan
    assert bind(model).program is None
    model.model.norm.weight.data[0] = 1
    assert bind(model).program


@pytest.mark.parametrize("recipe", [None, mx.Recipe(experts="mxfp4", activation_format="mxint8")])
def test_a_bfloat16_model_shares_its_weights_and_is_not_kept(recipe):
    model = blocky("qwen2_moe", vocab_size=9000).bfloat16()
    model = mx.quantize_model(model, recipe) if recipe else model
    before = copy.deepcopy(model.state_dict())
    gc.disable()
    try:
        fields = [field for _, op in bind(model).program.instructions for field in op]
        held = {field.data_ptr() for field in fields if isinstance(field, torch.Tensor)}
        assert held and held <= {weight.data_ptr() for weight in model.parameters()}
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        alive = weakref.ref(model.model.layers[0].mlp.experts)
        del model, fields
        assert alive() is None
    finally:
        gc.enable()


def test_a_derived_weight_follows_its_source():
    def doubled(values):
        return 2 * values

    weight, layer = nn.Parameter(torch.ones(3, 5)), packed("llama").model.layers[0].mlp.up_proj
    assert derive(doubled, [weight]) is derive(doubled, [weight])
    weight.data[2, 4] = 3
    assert derive(doubled, [weight])[2, 4] == 6
    assert derive(doubled, [layer.weight]) is derive(doubled, [layer.weight])
    layer.weight.overwrite(mx.quantize(torch.ones(layer.weight.shape), layer.weight.tensor.format))
    assert derive(doubled, [layer.weight]).eq(2).all()
