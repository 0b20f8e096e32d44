import contextlib
import copy
import gc
import re
import threading
import weakref

import expert_models
import peft
import pytest
import torch
from tiny_models import (
    ARCHITECTURES,
    MOE,
    assert_same_logits,
    assert_same_weights,
    blocky,
    logits,
    tiny,
    twin,
)
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import microscale as mx
from microscale import rollout
from microscale.formats import FORMATS
from microscale.models.engine import reuse
from microscale.models.modules import PackedWeight

pytestmark = pytest.mark.filterwarnings("error:.*dither")


@torch.no_grad()
def stepped(model):
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    return model


def freshly_quantized(policy, recipe):
    return mx.quantize_model(copy.deepcopy(policy), recipe)


def assert_is_fresh(engine, policy, recipe):
    fresh = freshly_quantized(policy, recipe)
    assert_same_weights(engine.model, fresh)
    assert torch.equal(logits(engine.model), logits(fresh))
    prompts = [[5, 6, 7], [8]]
    sampled = engine.generate(prompts, 3, 1.0, [], seed=1, routed_experts=False)
    assert sampled == mx.generate(fresh, prompts, 3, 1.0, [], seed=1)


def one_by_one(model):
    """As verl's FSDP trainer sends experts."""
    for name, weight in model.named_parameters():
        stem, _, last = name.rpartition(".")
        names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(last)
        if names is None:
            yield name, weight
            continue
        for index, expert in enumerate(weight):
            for own, matrix in zip(names, expert.chunk(len(names)), strict=True):
                yield f"{stem}.{index}.{own}.weight", matrix


def through_one_buffer(named):
    buffer = torch.empty(1 << 20)
    for name, values in named:
        yield name, buffer[: values.numel()].view(values.shape).copy_(values.detach())
        buffer.fill_(torch.nan)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_sync_gives_a_freshly_quantized_model(architecture):
    policy, recipe = tiny(architecture), "mxfp4_moe" if architecture in MOE else "mxfp8"
    engine = rollout.Engine(policy, recipe)
    assert_is_fresh(engine, policy, recipe)
    for version in (1, 2):
        before = logits(engine.model)
        assert engine.update_weights(stepped(policy).named_parameters()) == version
        assert not torch.equal(before, logits(engine.model))
        assert_is_fresh(engine, policy, recipe)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_from_experts_that_come_one_by_one(format):
    policy = blocky("qwen3_moe", moe_intermediate_size=128)
    engine = rollout.Engine(policy, format)
    engine.update_weights(through_one_buffer(one_by_one(stepped(policy))))
    assert_is_fresh(engine, policy, format)


def test_a_sync_is_in_place_on_every_backend(backend):
    policy = tiny("olmoe", num_hidden_layers=1, num_experts=2)
    engine = rollout.Engine(policy, "mxfp8")

    def addresses():
        return [
            tensor.data_ptr() for tensor in (*engine.model.buffers(), *engine.model.parameters())
        ]

    before = addresses()
    engine.update_weights(stepped(policy).state_dict())
    assert addresses() == before
    assert_same_weights(engine.model, freshly_quantized(policy, "mxfp8"))


@pytest.mark.filterwarnings("ignore:stock transformers")
def test_the_engine_shares_no_memory_with_the_policy_or_a_folder(tmp_path):
    policy = tiny("granitemoe")
    mx.save(freshly_quantized(policy, "mxfp6"), tmp_path)
    engines = [rollout.Engine(source, "mxfp6") for source in (policy, tmp_path)]
    original = copy.deepcopy(policy)
    stepped(policy)
    for engine in engines:
        assert_is_fresh(engine, original, "mxfp6")
        engine.update_weights(policy.named_parameters())
    assert_same_weights(mx.load(tmp_path), freshly_quantized(original, "mxfp6"))


@pytest.mark.parametrize(
    ("target", "recipe"),
    [("vllm", "mxfp8"), ("sglang", "fp8_b128"), ("vllm", "mxfp4"), ("sglang", "mxfp4")],
)
def test_weights_that_are_quantized_already(target, recipe):
    policy = blocky("mixtral", intermediate_size=128)
    engine = rollout.Engine(policy, recipe)
    named = stepped(policy).named_parameters()
    engine.update_weights(rollout.quantize_weights(named, policy.config, recipe, target))
    assert_is_fresh(engine, policy, recipe)

    fresh = freshly_quantized(stepped(policy), recipe)
    packed = {n: m.tensor for n, m in fresh.named_modules() if isinstance(m, PackedWeight)}
    engine.update_weights(dict(fresh.named_parameters()) | packed)
    assert_is_fresh(engine, policy, recipe)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "o_proj"], "alpha_pattern": {"o_proj": 3}},
        {"target_modules": ["v_proj"], "use_rslora": True, "modules_to_save": ["lm_head"]},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
)
@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss"])
def test_adapters_are_merged_as_peft_merges_them(architecture, settings):
    policy = peft.get_peft_model(tiny(architecture), peft.LoraConfig(r=4, lora_alpha=9, **settings))
    recipe = mx.Recipe(experts="mxint8", linear="mxint8")
    engine = rollout.Engine(policy, recipe)
    before = logits(engine.model)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    engine.update_weights(through_one_buffer(policy.named_parameters()))
    # The matmul's order of summation may move a rare weight by one step.
    expected = logits(twin(policy.merge_and_unload(), "mxint8", "mxint8"))
    assert (logits(engine.model) - expected).abs().max() < 0.02 < (before - expected).abs().mean()


@pytest.mark.parametrize("state", ["active", "merged", "disabled"])
def test_the_policy_says_which_adapters_count(state):
    base, settings = tiny("qwen3"), {"target_modules": ["v_proj"], "init_lora_weights": False}
    engine = rollout.Engine(copy.deepcopy(base), "mxint8")
    policy = peft.get_peft_model(base, peft.LoraConfig(modules_to_save=["lm_head"], **settings))
    policy.add_adapter("idle", peft.LoraConfig(**settings))
    torch.nn.init.normal_(base.lm_head.modules_to_save["default"].weight, std=0.15)
    if state == "merged":
        policy.merge_adapter()
    with policy.disable_adapter() if state == "disabled" else contextlib.nullcontext():
        engine.update_weights(through_one_buffer(policy.named_parameters()), peft_config=policy)
        assert (logits(engine.model) - logits(policy)).abs().mean() < 0.1


def test_an_adapter_that_is_misnamed_or_rescaled():
    config = peft.LoraConfig(target_modules=["v_proj"])
    policy = peft.get_peft_model(tiny("llama"), config)
    engine = rollout.Engine(policy)
    with pytest.raises(ValueError, match="lack the adapter 'defualt'"):
        engine.update_weights(policy.named_parameters(), peft_config={"defualt": config})
    policy.model.model.layers[1].self_attn.v_proj.set_scale("default", 0.25)
    with pytest.raises(ValueError, match="rescaled"):
        engine.update_weights(policy.named_parameters())


def test_stored_buffers_follow_the_policy(tmp_path):
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    sizes = {"moe_intermediate_size": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
    policy = tiny("deepseek_v3", first_k_dense_replace=1, **experts, **sizes)
    policy.save_pretrained(tmp_path)
    engine, before = rollout.Engine(policy), logits(rollout.Engine(policy).model)
    policy.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    engine.update_weights(policy.named_parameters())
    assert torch.equal(logits(engine.model), logits(rollout.Engine(policy).model))
    assert not torch.equal(logits(engine.model), before)
    with pytest.warns(match="lack buffers such as .*e_score_correction_bias"):
        rollout.Engine(tmp_path).update_weights(policy.named_parameters())
    expected = logits(engine.model)
    config = peft.LoraConfig(target_modules=[], target_parameters=["gate.weight"])
    assert torch.equal(logits(rollout.Engine(peft.get_peft_model(policy, config)).model), expected)


def test_a_tied_head_that_differs_only_in_its_global_scale():
    weights = (policy := tiny("llama")).state_dict()
    weights["lm_head.weight"] = 2 * weights["lm_head.weight"]
    with pytest.raises(ValueError, match="but they differ"):
        rollout.Engine(policy, mx.Recipe(embeddings="nvfp4")).update_weights(weights)


def test_an_adapter_that_is_no_plain_sum_is_refused():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    with pytest.raises(ValueError, match=r"q_proj.*merge it first"):
        rollout.Engine(peft.get_peft_model(tiny("llama"), config))


Q, NORM, STACK = (
    "model.layers.1.self_attn.q_proj.weight",
    "model.norm.weight",
    "model.layers.1.mlp.experts.down_proj",
)


def with_nan(tensor):
    return tensor.flatten().index_fill(0, torch.tensor(77), torch.nan).view_as(tensor)


@pytest.mark.parametrize("name", [Q, NORM, STACK])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda weights, name: weights.pop(name),
        lambda weights, name: weights.update({name: with_nan(weights[name])}),
        lambda weights, name: weights.update({name: weights[name][1:]}),
        lambda weights, name: weights.update({name: weights[name].long()}),
        lambda weights, name: weights.update({name + "s": weights[name]}),
    ],
    ids=["missing", "nan", "shape", "dtype", "unknown"],
)
def test_a_bad_update_names_the_tensor_and_stops_sampling(name, spoil):
    policy = tiny("qwen3_moe")
    engine = rollout.Engine(policy)
    weights = stepped(policy).state_dict()
    spoil(weights, name)
    with pytest.raises((ValueError, TypeError), match=re.escape(name)):
        engine.update_weights(weights)
    with pytest.raises(RuntimeError, match="mixture"):
        engine.generate([[1]])
    assert engine.version == 0
    assert engine.update_weights(policy.named_parameters()) == 1
    assert_is_fresh(engine, policy, "mxfp8")


def test_one_missing_expert_an_interrupt_and_untied_weights():
    policy = tiny("granitemoe")
    engine = rollout.Engine(policy)
    weights = dict(one_by_one(policy))
    lost = next(name for name in weights if ".7.up_proj" in name)
    with pytest.raises(ValueError, match=r"lack \S+\.7\.up_proj"):
        engine.update_weights({name: weights[name] for name in weights if name != lost})
    with pytest.raises(ValueError, match="ties"):
        engine.update_weights(weights | {"lm_head.weight": 2 * policy.lm_head.weight})
    engine.update_weights(weights)

    def interrupted():
        yield from list(weights.items())[:3]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.update_weights(interrupted())
    with pytest.raises(RuntimeError, match="mixture"):
        engine.generate([[1]])


def test_sampling_waits_for_an_update_in_another_thread():
    policy = tiny("llama")
    engine, results = rollout.Engine(policy), []
    sampler = threading.Thread(target=lambda: results.append(engine.generate([[5, 6]], 3)))

    def weights():
        for index, pair in enumerate(stepped(policy).named_parameters()):
            if index == 5:
                sampler.start()
                sampler.join(0.1)
            yield pair

    engine.update_weights(weights())
    sampler.join()
    assert results == [mx.generate(freshly_quantized(policy, "mxfp8"), [[5, 6]], 3)]


def test_a_hundred_syncs_keep_no_more_tensors():
    policy = tiny("olmoe", num_hidden_layers=1)
    engine = rollout.Engine(policy)

    def live_tensors(syncs):
        for _ in range(syncs):
            engine.update_weights(policy.named_parameters())
        gc.collect()
        return sum(type(thing) in (torch.Tensor, torch.nn.Parameter) for thing in gc.get_objects())

    assert live_tensors(2) == live_tensors(100)


def test_routed_experts_and_the_hardware_line(capsys):
    engine = rollout.Engine(tiny("mixtral"))
    assert "cpu has no MX instructions, and runs software kernels" in capsys.readouterr().err
    assert engine.generate([[5, 6, 7]], 4, stop_token_ids=[]).routed_experts[0].shape == (6, 2, 2)


@pytest.mark.parametrize("device", ["cuda:99", "npu", "meta"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises((ValueError, RuntimeError), match=device.partition(":")[0]):
        rollout.Engine(tiny("llama"), device=device)


@pytest.mark.parametrize("architecture", ["gpt_oss", "llama"])
def test_released_weights_are_freed_and_come_back(architecture):
    policy, recipe = tiny(architecture), "mxfp4_moe" if architecture == "gpt_oss" else "nvfp4"
    engine = rollout.Engine(policy, recipe)
    engine.generate([[5, 6, 7]], 2)
    tensors = (*engine.model.parameters(), *engine.model.buffers())
    memory = [(StorageWeakRef(t.untyped_storage()), t.nbytes) for t in tensors]
    del tensors
    model = engine.model
    engine.release()
    kept = sum(size for storage, size in memory if not storage.expired())
    assert kept < 1000 and sum(size for _, size in memory) > 50_000  # RoPE's frequencies stay.
    with pytest.raises(RuntimeError, match="released"):
        engine.generate([[5]])
    for use in (lambda: model(torch.tensor([[5]])), lambda: mx.generate(model, [[5]], 1)):
        with pytest.raises(RuntimeError, match="released"):
            use()
    for _ in range(2):  # The second update overwrites what the first allocated.
        engine.update_weights(through_one_buffer(stepped(policy).named_parameters()))
        assert_is_fresh(engine, policy, recipe)


def test_releasing_the_kv_cache_keeps_the_weights():
    policy = tiny("llama", max_position_embeddings=1024)
    engine = rollout.Engine(policy)
    engine.generate([[5] * 600], 1)
    kept = weakref.ref(reuse._kept[engine.model][1])
    engine.release(weights=False)
    gc.collect()
    assert kept() is None
    assert_is_fresh(engine, policy, "mxfp8")


def test_dither_keeps_a_tiny_update_from_moving_the_ties():
    policy = blocky("llama").bfloat16().float()
    nudged = {name: weight * (1 + 1e-5) for name, weight in policy.named_parameters()}

    def moved(**options):
        engine, seen = rollout.Engine(policy, **options), []
        for weights in (policy.named_parameters(), nudged):
            engine.update_weights(weights)
            seen.append(mx.dequantize(engine.model.get_submodule(Q).tensor))
        return (seen[0] != seen[1]).float().mean()

    with pytest.warns(match="dither"):
        assert moved() > 0.02
    assert moved(dither=True) < 0.002


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0, "top_k": 3},
        {"temperature": 0.7},
        {"temperature": 0.7, "top_k": 1},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.6},
        {"temperature": 0.7, "min_p": 0.2},
        {"temperature": 5.0, "top_p": 0.9},  # This keeps over a thousand tokens.
        {"temperature": 0.7, "top_p": 0.3, "logit_bias": {9: 5.0}},
    ],
    ids=str,
)
def test_logprobs_modes_against_transformers_warpers(options):
    engine = rollout.Engine(blocky("llama", vocab_size=2000))
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    plain = engine.generate([[5, 6]], 6, stop_token_ids=[], seed=0, **options)
    ids = torch.tensor([[5, 6, *plain.token_ids[0]]])
    raw = engine.model(ids).logits[0, 1:-1].double()
    processed = raw.clone()
    processed[:, 9] += options.get("logit_bias", {9: 0})[9]
    if options["temperature"]:
        processed /= options["temperature"]
        for name in [name for name in warpers if name in options]:
            processed = warpers[name](options[name])(None, processed)
    for mode, scores in (("raw_logprobs", raw), ("processed_logprobs", processed)):
        out = engine.generate([[5, 6]], 6, stop_token_ids=[], seed=0, logprobs_mode=mode, **options)
        expected = scores.log_softmax(-1).gather(1, ids[0, 2:, None]).flatten()
        assert out.token_ids == plain.token_ids
        assert out.logprobs[0] == pytest.approx(expected.tolist(), abs=1e-4)


def test_logprobs_modes_that_are_refused():
    engine = rollout.Engine(tiny("llama"))
    for options in (
        {"logprobs_mode": "raw_logits"},
        {"logprobs_mode": "raw_logprobs", "top_logprobs": 2},
    ):
        with pytest.raises(ValueError, match="logprobs_mode"):
            engine.generate([[5]], **options)


def test_dtensors_of_fsdp2(on_ranks):
    def work(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        whole = blocky("qwen3_moe")
        engine = rollout.Engine(whole)
        policy, mesh = copy.deepcopy(stepped(whole)), init_device_mesh("cpu", (2,))
        for module in (*policy.model.layers, policy):
            fully_shard(module, mesh=mesh)
        assert all(hasattr(parameter, "to_local") for parameter in policy.parameters())
        engine.update_weights(policy.named_parameters())
        assert_is_fresh(engine, whole, "mxfp8")
        sent, expected = (
            {k: v.view(torch.uint8) for k, v in rollout.quantize_weights(named, whole.config)}
            for named in (policy.named_parameters(), whole.named_parameters())
        )
        torch.testing.assert_close(sent, expected, rtol=0, atol=0)

    on_ranks(2, work)


def test_an_engine_requantizes_only_when_asked(tmp_path):
    policy = tiny("mixtral")
    mx.save(mx.quantize_model(copy.deepcopy(policy), "fp8_g128"), tmp_path)
    with pytest.raises(ValueError, match="requantize=True"):
        rollout.Engine(tmp_path, "mxfp4")
    engine = rollout.Engine(tmp_path, "mxfp4", requantize=True)
    assert_same_logits(engine.model, twin(twin(policy, "fp8_g128", "fp8_g128"), "mxfp4", "mxfp4"))


def test_an_adapter_that_fits_two_stacks_is_refused():
    policy = expert_models.build("nemotron_h", moe_intermediate_size=64, moe_latent_size=64)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="fits several"):
        rollout.Engine(peft.get_peft_model(policy, config))
