"""Adapters that the engine keeps apart from its weights. The policy's own forward is the oracle."""

import copy

import peft
import pytest
import torch
from tiny_models import assert_same_weights, blocky, logits, tiny

import microscale as mx
from microscale import rollout
from microscale.models.modules import PackedWeight

ATTENTION = {"r": 4, "lora_alpha": 9, "target_modules": ["q_proj", "v_proj"]}


def adapted(base, **settings):
    return peft.get_peft_model(base, peft.LoraConfig(**ATTENTION | settings)).eval()


def packed_policy(architecture="llama", **settings):
    return adapted(mx.quantize_model(blocky(architecture), "mxfp4"), **settings)


@torch.no_grad()
def train(policy):
    before = logits(policy)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    assert (logits(policy) - before).abs().max() > 0.1
    return policy


def factors(policy):
    return {name: weight for name, weight in policy.named_parameters() if ".lora_" in name}


def addresses(model):
    return {m.stored_codes.data_ptr() for m in model.modules() if isinstance(m, PackedWeight)}


def assert_samples_as(engine, policy):
    assert torch.equal(logits(engine.model), logits(policy))
    out = engine.generate([[5, 6, 7]], 4, 1.0, [], seed=0)
    ids = torch.tensor([[5, 6, 7, *out.token_ids[0]]])
    with torch.no_grad():
        expected = policy(ids).logits[0, 2:-1].log_softmax(-1).gather(1, ids[0, 3:, None])
    assert out.logprobs[0] == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings", "send"),
    [
        ("qwen3_moe", {}, factors),
        (
            "llama",
            {"target_modules": "all-linear", "use_rslora": True},
            peft.get_peft_model_state_dict,
        ),
        ("llama", {"modules_to_save": ["norm"]}, peft.get_peft_model_state_dict),
        (
            "qwen2_moe",
            {"bias": "all", "modules_to_save": ["lm_head"]},
            peft.PeftModel.named_parameters,
        ),
        ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}, factors),
    ],
)
def test_lora_over_packed_weights(architecture, settings, send):
    policy = train(packed_policy(architecture, **settings))
    random_state = torch.get_rng_state()
    engine = rollout.Engine(policy, "mxfp4")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert addresses(engine.model) == addresses(policy) != set()
    assert_samples_as(engine, policy)
    earlier = logits(policy)
    train(policy)
    assert torch.equal(logits(engine.model), earlier)  # It is a snapshot until it is updated.
    assert engine.update_weights(send(policy)) == 1
    assert_samples_as(engine, policy)
    assert "native" in mx.summary(engine.model).splitlines()[-1]


def test_float32_adapters_over_a_bfloat16_model_with_quantized_activations(tmp_path):
    blocky("llama").save_pretrained(tmp_path)
    base = mx.load(tmp_path, "mxfp4", dtype=torch.bfloat16, activation_format="mxint8")
    policy = train(adapted(base))
    assert {weight.dtype for weight in factors(policy).values()} == {torch.float32}
    assert torch.equal(logits(rollout.Engine(policy, "mxfp4").model), logits(policy))


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe"])
def test_every_parameter_of_a_packed_moe_after_a_release(architecture):
    """gpt-oss's packed experts reorder their biases, and peft adapts Qwen's router by its shape."""
    base = blocky(architecture)
    policy = train(adapted(mx.quantize_model(base, "mxfp4"), target_modules="all-linear"))
    engine = rollout.Engine(policy, "mxfp4")
    assert_samples_as(engine, policy)
    engine.release()
    engine.update_weights(train(policy).named_parameters())
    assert_samples_as(engine, policy)


def test_adapters_on_float_experts_beside_packed_layers():
    recipe = mx.Recipe(experts=None, linear="mxfp4")
    base = mx.quantize_model(blocky("qwen3_moe"), recipe)
    policy = adapted(base, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    engine = rollout.Engine(policy, recipe)
    engine.update_weights(factors(train(policy)))
    assert_samples_as(engine, policy)


def test_an_engine_from_a_folder_takes_adapters_alone_and_then_whole_weights(tmp_path):
    blocky("llama").save_pretrained(tmp_path)
    engine, policy = rollout.Engine(tmp_path, "mxfp4"), adapted(mx.load(tmp_path, "mxfp4"))
    for _ in range(2):
        state = peft.get_peft_model_state_dict(train(policy))
        engine.update_weights(state, peft_config=policy.peft_config["default"])
        assert_samples_as(engine, policy)
    other = blocky("llama")
    engine.update_weights(other.named_parameters())
    assert_samples_as(engine, mx.quantize_model(other, "mxfp4"))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "settings",
    [
        {"bias": "all"},
        {"bias": "lora_only"},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["lm_head", "embed_tokens"]},
    ],
)
def test_a_plain_engine_needs_and_takes_what_peft_saves_with_adapters(settings):
    base = mx.quantize_model(blocky("qwen2", tie_word_embeddings=False), "mxfp8")
    engine, policy = rollout.Engine(base, "mxfp8"), train(adapted(base, **settings))
    config = policy.peft_config["default"]
    if "target_modules" not in settings:
        with pytest.raises(ValueError, match=r"lack .*(bias|modules_to_save)"):
            engine.update_weights(factors(policy), peft_config=config)
    engine.update_weights(peft.get_peft_model_state_dict(policy), peft_config=config)
    assert_samples_as(engine, policy)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_state_dicts_that_hold_packed_weights():
    def made():
        base = mx.quantize_model(blocky("llama", tie_word_embeddings=False), "nvfp4_dense")
        return adapted(base, target_modules=["lm_head", "embed_tokens", "q_proj"])

    policy = made()
    engine = rollout.Engine(policy, "nvfp4_dense")
    for send in (peft.get_peft_model_state_dict, peft.PeftModel.state_dict):
        engine.update_weights(send(train(policy)))
        assert_samples_as(engine, policy)
    assert addresses(engine.model) == addresses(policy)
    with pytest.raises(ValueError, match="is not the policy's"):
        engine.update_weights(made().state_dict())
    plain = rollout.Engine(blocky("llama", tie_word_embeddings=False), "nvfp4_dense")
    state = peft.get_peft_model_state_dict(policy)
    with pytest.raises(ValueError, match="pass peft_config=policy"):
        plain.update_weights(state, peft_config=policy.peft_config["default"])


def test_every_weight_replaces_a_packed_policy_and_its_adapters():
    # A packed gpt-oss has its experts' biases in another order.
    policy, other = train(packed_policy("gpt_oss")), blocky("gpt_oss")
    engine, expected = rollout.Engine(policy, "mxfp4"), logits(policy)
    engine.update_weights(other.named_parameters())
    assert_samples_as(engine, mx.quantize_model(other, "mxfp4"))
    assert torch.equal(logits(policy), expected)
    with pytest.raises(ValueError, match="lack"):  # The norms are still the other model's.
        engine.update_weights(factors(policy))
    engine.update_weights(policy.named_parameters())
    engine.update_weights(factors(train(policy)))
    assert_samples_as(engine, policy)


def test_trainable_tokens_over_packed_weights_are_refused():
    with pytest.raises(ValueError, match=r"trainable_token_indices.*modules_to_save"):
        rollout.Engine(packed_policy(trainable_token_indices=[5]), "mxfp4")


def test_shared_weights_are_never_overwritten_or_freed():
    base, other = blocky("llama"), blocky("llama")
    engine = rollout.Engine(base, "mxfp4")
    policy = train(adapted(mx.quantize_model(copy.deepcopy(base), "mxfp4")))
    before = logits(policy)
    engine.update_weights(factors(policy), peft_config=policy)
    assert addresses(engine.model) == addresses(policy)
    engine.update_weights(other.named_parameters())
    assert_same_weights(engine.model, mx.quantize_model(other, "mxfp4"))
    engine.release()
    assert torch.equal(logits(policy), before)
    with pytest.raises(ValueError, match="lack"):  # The norms and embeddings were freed too.
        engine.update_weights(factors(policy), peft_config=policy)
    engine.update_weights(policy.named_parameters(), peft_config=policy)
    assert_samples_as(engine, policy)


def test_the_policys_active_adapters_count():
    policy = train(packed_policy())
    policy.add_adapter("other", peft.LoraConfig(**ATTENTION, init_lora_weights=False))
    engine, seen = rollout.Engine(policy.eval(), "mxfp4"), set()
    for active in (["other"], ["default", "other"], ["default"]):
        policy.base_model.set_adapter(active)
        engine.update_weights(factors(policy))
        assert_samples_as(engine, policy)
        seen.add(logits(policy).sum().item())
    with policy.disable_adapter():
        engine.update_weights(factors(policy))
        assert_samples_as(engine, policy)
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda sent, name: sent.pop(name), "lack"),
        (lambda sent, name: sent.update({name: sent[name][1:]}), "shape"),
        (lambda sent, name: sent.update({name: sent[name] * torch.nan}), "NaN"),
        (lambda sent, name: sent.update({name.replace("q_", "k_"): sent[name]}), "no place"),
    ],
)
def test_a_bad_adapter_stops_sampling_until_a_good_one_comes(spoil, message):
    policy = packed_policy()
    engine, sent = rollout.Engine(policy, "mxfp4"), factors(train(policy))
    spoil(sent, next(iter(sent)))
    with pytest.raises(ValueError, match=message):
        engine.update_weights(sent)
    with pytest.raises(RuntimeError, match="mixture"):
        engine.generate([[5]])
    engine.update_weights(factors(policy))
    assert_samples_as(engine, policy)


def test_adapters_alone_are_refused_where_they_are_not_enough():
    policy = packed_policy()
    engine = rollout.Engine(policy, "mxfp4")
    policy.model.model.norm.weight.requires_grad_()
    with pytest.raises(ValueError, match=r"lack model\.norm\.weight"):
        engine.update_weights(factors(policy))

    floats = adapted(blocky("llama"))
    with pytest.raises(ValueError, match="count twice"):
        rollout.Engine(floats).update_weights(factors(floats))

    engine, config = rollout.Engine(base := blocky("llama")), floats.peft_config["default"]
    with pytest.raises(ValueError, match="lack"):
        engine.update_weights(list(base.named_parameters())[:3])
    with pytest.raises(ValueError, match="adapters alone"):
        engine.update_weights(factors(floats), peft_config=config)


@pytest.mark.parametrize(
    ("is_packed", "send"),
    [
        (False, torch.nn.Module.named_parameters),
        (False, torch.nn.Module.state_dict),
        (True, torch.nn.Module.named_parameters),
        (True, torch.nn.Module.state_dict),
        (True, peft.get_peft_model_state_dict),
    ],
)
def test_a_trained_router_keeps_its_own_bias(is_packed, send):
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    sizes = {"moe_intermediate_size": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
    base = tiny("deepseek_v3", first_k_dense_replace=1, **experts, **sizes)
    recipe = mx.Recipe(experts="mxfp8")
    base = mx.quantize_model(base, recipe) if is_packed else base
    twin = copy.deepcopy(base)
    policy = adapted(base, target_modules=["o_proj"], modules_to_save=["gate"])
    engine = rollout.Engine(policy, recipe)
    bias = torch.tensor([9.0, -9.0, 9.0, -9.0])
    base.model.layers[1].mlp.gate.modules_to_save["default"].e_score_correction_bias.copy_(bias)
    engine.update_weights(send(policy))

    twin = twin if is_packed else mx.quantize_model(twin, recipe)
    stale = logits(twin)
    twin.model.layers[1].mlp.gate.e_score_correction_bias.copy_(bias)
    assert not torch.allclose(logits(twin), stale, atol=1e-3)
    torch.testing.assert_close(logits(engine.model), logits(twin))
