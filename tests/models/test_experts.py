"""Experts of every layout and gate, against stock transformers with the same rounded weights."""

import copy
import functools
import io
import math

import peft
import pytest
import torch
import torch.distributed as dist
import zoo
from expert_models import build, rounded, twin
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import microscale as mx
from microscale import rollout
from microscale.models.layers import find_gate, in_packed_order, is_experts
from microscale.models.modules import GroupedExperts, PackedExperts
from microscale.models.packing import Packer
from microscale.models.plan import make_plan
from microscale.numerics.gates import Gate

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers", "ignore:.*stay unquantized")
RECIPE = mx.Recipe(experts="mxfp6")


def assert_same_logits(model, expected):
    torch.testing.assert_close(zoo.logits(model), zoo.logits(expected), rtol=0, atol=1e-4)


def experts_of(model):
    return [m for m in model.modules() if is_experts(m) or isinstance(m, PackedExperts)]


def with_class(kind, **changes):
    model = build("mixtral", **changes)
    for experts in experts_of(model):
        experts.__class__ = kind
    return model


class ScaledGate(MixtralExperts):
    """Its gate has a parameter of the real width."""

    def _apply_gate(self, gate_up):
        return super()._apply_gate(gate_up) * self.scale

    def forward(self, x, ids, weights):
        h = self._apply_gate(torch.einsum("th,tknh->tkn", x, self.gate_up_proj[ids]))
        return torch.einsum("tkf,tkhf,tk->th", h, self.down_proj[ids], weights)


def scaled_gate():
    model = with_class(ScaledGate)
    for experts in experts_of(model):
        experts.scale = nn.Parameter(torch.linspace(0.5, 2, experts.intermediate_dim))
    return model


def interleaved():
    """gpt-oss has biases and interleaved rows. With a tensor for alpha, `moe` cannot run it."""
    model = build("gpt_oss")
    for experts in experts_of(model):
        del experts.alpha
        experts.register_buffer("alpha", torch.tensor(1.5))
    return model


OWN_GATE = {
    "relu": lambda: build("mixtral", hidden_act="relu"),
    "scaled": scaled_gate,
    "interleaved": interleaved,
    **{
        name: functools.partial(build, name) for name in ("ergo", "inkling2_text", "dbrx", "jetmoe")
    },
}
MODELS = OWN_GATE | {name: functools.partial(build, name) for name in ("llama4_text", "nemotron_h")}


@pytest.mark.parametrize(
    ("architecture", "gates"),
    [
        ("gemma4_text", {Gate("gelu_tanh")}),
        ("nemotron_h", {Gate("relu2")}),
        ("llama4_text", {Gate("silu")}),
        ("beam", {Gate("silu")}),  # It computes in float32, whatever it is given.
        ("deepseek_v4", {Gate("clamp_then_silu", limit=0.75)}),
        ("minimax_m3_vl_text", {Gate("clamped_swiglu", 1.702, 0.75)}),
        ("bailing_hybrid", {Gate("silu_then_clamp", limit=limit) for limit in (0.75, 1.0)}),
    ],
)
def test_gates_are_found_without_weights(architecture, gates):
    with torch.device("meta"):
        model = zoo.model_class(architecture)(zoo.config(architecture))
    assert set(map(find_gate, experts_of(model))) == gates


@pytest.mark.parametrize(("alpha", "limit"), [(1.23456789, math.pi), (1.0, 3e4), (1.702, 0.05)])
def test_a_gates_constants_are_measured(alpha, limit):
    experts = experts_of(build("gpt_oss"))[0]
    experts.alpha, experts.limit = alpha, limit
    gate = find_gate(experts)
    assert (gate.alpha, gate.limit) == pytest.approx((alpha, limit), rel=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match_transformers(name):
    model, ids = MODELS[name](), torch.arange(3, 15).view(2, 6)
    expected, state = twin(model), torch.get_rng_state()
    mx.quantize_model(model, RECIPE)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(isinstance(module, PackedExperts) for module in experts_of(model))
    assert ("around the model's own gate" in mx.summary(model)) == (name in OWN_GATE)
    assert_same_logits(model, expected)
    for each in (model, expected):
        each(ids, use_cache=False).logits.square().mean().backward()
    for key, parameter in model.named_parameters():
        wanted = expected.get_parameter(key).grad
        if key.endswith("gate_up_proj_bias"):
            wanted = torch.cat([wanted[:, ::2], wanted[:, 1::2]], 1)
        torch.testing.assert_close(parameter.grad, wanted, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["ergo", "llama4_text", "jetmoe", "gemma4_text", "deepseek_v4"])
def test_copies_pickles_and_casts(name):
    model = mx.quantize_model(build(name), "mxfp8_moe")
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    other = mx.quantize_model(build(name, seed=1), "mxfp8_moe")
    other.load_state_dict(model.state_dict())
    expected = zoo.logits(model)
    for same in (copy.deepcopy(model), torch.load(file, weights_only=False), other):
        assert torch.equal(zoo.logits(same), expected)
    error = zoo.logits(other.to(torch.bfloat16)) - expected
    assert 0 < error.abs().median() < 0.1 * expected.abs().median()


@pytest.mark.parametrize("format", [None, "mxfp8"])
def test_own_gate_with_skipped_choices_and_rounded_activations(format):
    model = build("mixtral", hidden_act="sigmoid")
    plain = experts_of(twin(model))[0]
    packed = experts_of(mx.quantize_model(model, RECIPE, activation_format=format))[0]
    x, ids = torch.randn(4, zoo.HIDDEN), torch.tensor([[5, -1], [-1, -1], [0, 5], [2, 2]])
    weights = torch.rand(4, 2).masked_fill(ids < 0, math.nan)
    expected = torch.zeros_like(x)
    narrow = functools.partial(rounded, format=format) if format else torch.clone
    with torch.no_grad():
        for token, slot in (ids >= 0).nonzero():
            e = ids[token, slot]
            g, up = (plain.gate_up_proj[e] @ narrow(x[token])).chunk(2)
            y = plain.down_proj[e] @ narrow(plain.act_fn(g) * up)
            expected[token] += weights[token, slot] * y
    torch.testing.assert_close(packed(x, ids, weights), expected, rtol=0, atol=1e-5)
    if format is None:
        compiled = torch.compile(packed, backend="eager", fullgraph=True)
        assert torch.equal(compiled(x, ids, weights), packed(x, ids, weights))
    assert packed(x[:0], ids[:0], weights[:0]).shape == (0, zoo.HIDDEN)
    for wrong in (-2, zoo.EXPERTS):
        with pytest.raises(ValueError, match="expert_ids"):
            packed(x, torch.full_like(ids, wrong), weights)


@pytest.mark.parametrize(
    "change",
    [
        lambda forward, x, ids, weights: forward(x, ids, weights) * 1.001,
        lambda forward, x, ids, weights: forward(x, ids, weights).clamp(-1e3, 1e3),
        lambda forward, x, ids, weights: forward(x, ids, weights / weights.sum(1, True)),
        lambda forward, x, ids, weights: forward(x, ids.flip(1), weights),
        lambda forward, x, ids, weights: forward(x * weights[:, :1], ids, weights.sign()),
    ],
)
def test_a_forward_that_does_more_is_refused(change):
    class Odd(MixtralExperts):
        def forward(self, *inputs):
            return change(super().forward, *inputs)

    with pytest.raises(ValueError, match="because Odd does more than"):
        mx.quantize_model(with_class(Odd), RECIPE)


@pytest.mark.parametrize("name", ["llama4_text", "dbrx", "jetmoe"])
def test_a_patched_layout_is_refused(name, monkeypatch):
    model = build(name)
    kind = type(experts_of(model)[0])
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *inputs: stock(*inputs) + 1)
    with pytest.raises(ValueError, match=f"because {kind.__name__} does more than"):
        mx.quantize_model(model, RECIPE)


@pytest.mark.parametrize("activation", ["relu", "gelu_pytorch_tanh"])
def test_the_decoder_computes_the_models_gate(activation):
    model = mx.quantize_model(build("mixtral", hidden_act=activation), "mxfp4_moe")
    assert ("native" in mx.summary(model).splitlines()[-1]) == (activation != "relu")
    out = mx.generate(model, [[5, 6, 7]], 4, stop_token_ids=[])
    with torch.no_grad():
        logits = model(torch.tensor([[5, 6, 7, *out.token_ids[0]]])).logits[0, 2:-1]
    assert out.logprobs[0] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("packed", ["gate_up_proj", "down_proj"])
def test_one_stack_may_stay_in_floats(packed, tmp_path):
    model = twin(build("gpt_oss"))
    expected, packer = copy.deepcopy(model), Packer(model, None)
    for weight, format in make_plan(model, RECIPE):
        if weight.names[0].endswith(packed):
            values = model.get_parameter(name := weight.names[0]).detach()
            packer.add(weight, mx.quantize(in_packed_order(model, name, values), format))
    packer.install({})
    mx.save(model, tmp_path)
    for each in (model, mx.load(tmp_path)):
        assert all(isinstance(module, GroupedExperts) for module in experts_of(each))
        assert_same_logits(each, expected)


def one_by_one(model):
    """The state dict with a matrix [N, K] for each expert, as quantizing tools store it."""
    state = {}
    for name, values in model.state_dict().items():
        module, _, attribute = name.rpartition(".")
        if not module.endswith(".experts"):
            state[name] = values
            continue
        stack = values.mT if model.config.model_type == "llama4_text" else values
        parts = ["gate_proj", "up_proj"] if attribute == "gate_up_proj" else [attribute]
        for e, matrix in enumerate(stack):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                state[f"{module}.{e}.{part}.weight"] = rows.contiguous()
    return state


@pytest.mark.parametrize("name", ["llama4_text", "nemotron_h"])
def test_experts_one_by_one(name, tmp_path):
    model, recipe = build(name), mx.Recipe(experts="mxfp4")
    expected, state = twin(model, "mxfp4"), one_by_one(model)
    model.config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors")
    assert_same_logits(mx.load(tmp_path), model)

    mx.save(mx.load(tmp_path, recipe), tmp_path / "packed")
    assert_same_logits(mx.load(tmp_path / "packed"), expected)
    saved = load_file(tmp_path / "packed" / "model.safetensors")
    sent = dict(rollout.quantize_weights(model.named_parameters(), model.config, recipe))
    for key in (key for key in state if ".experts." in key):
        published = key.replace("model.", "backbone.") if name == "nemotron_h" else key
        codes = mx.quantize(state[key], "mxfp4").codes
        assert torch.equal(saved[f"{published}_packed"], codes)
        assert torch.equal(sent[f"{published}_packed"], codes)

    engine = rollout.Engine(build(name, seed=1), recipe)
    engine.update_weights(state)
    assert_same_logits(engine.model, expected)
    engine = rollout.Engine(build(name, seed=1), mx.Recipe(None, overrides={"*o_proj": "mxfp4"}))
    engine.update_weights(state)
    for ours, theirs in zip(experts_of(engine.model), experts_of(model), strict=True):
        assert torch.equal(ours.down_proj, theirs.down_proj)


@pytest.mark.parametrize("name", ["llama4_text", "dbrx", "jetmoe"])
def test_rollout_reports_the_routers_choices(name):
    policy = build(name)
    engine = rollout.Engine(build(name, seed=1), RECIPE)
    engine.update_weights(policy.named_parameters())
    expected, logits = twin(policy), {}
    routers = [module for key, module in expected.named_modules() if key.endswith(".router")]
    for router in routers:
        router.register_forward_hook(
            lambda module, _, y: logits.update({module: y[-1] if isinstance(y, tuple) else y})
        )
    expected(torch.tensor([[5, 6, 7]]))
    found = engine.generate([[5, 6, 7]], 1).routed_experts[0]
    wanted = torch.stack([logits[router].topk(2).indices for router in routers], 1)
    assert torch.as_tensor(found).tolist() == wanted.tolist()


def test_a_layer_that_runs_twice_reports_both_choices():
    loop = {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_num_passes": 2}
    model, calls = build("inkling2_loop_text", n_layers_per_attn_res_block=1, **loop), []
    mx.quantize_model(model, RECIPE)
    for experts in experts_of(model):
        experts.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[1]))
    found = mx.generate(model, [[5, 6, 7]], 1, routed_experts=True).routed_experts[0]
    assert len(calls) > len(experts_of(model))
    assert torch.as_tensor(found).tolist() == torch.stack(calls, 1).tolist()


@pytest.mark.parametrize("name", ["llama4_text", "dbrx", "jetmoe", "ergo"])
def test_straight_through_rounds_as_packing_does(name):
    model = build(name)
    expected = twin(model)
    with rollout.straight_through(model, RECIPE):
        assert_same_logits(model, expected)


@pytest.mark.parametrize("name", ["llama4_text", "ergo"])
def test_lora_on_transposed_experts_is_merged(name):
    targets = ["experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    engine, policy = rollout.Engine(build(name), RECIPE), peft.get_peft_model(build(name), config)
    engine.update_weights(policy.state_dict(), peft_config=policy)
    assert_same_logits(engine.model, twin(policy.merge_and_unload()))


def test_llama_4_runs_only_the_chosen_experts():
    model, rows = mx.quantize_model(build("llama4_text"), RECIPE), []
    experts_of(model)[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    model(torch.tensor([[5, 6, 7]]))
    assert rows == [3 * model.config.num_experts_per_tok]


def test_expert_parallelism(on_ranks, tmp_path):
    names = ("ergo", "nemotron_h", "llama4_text", "gemma4_text")
    for name in (*names, "dbrx"):
        build(name).save_pretrained(tmp_path / name)
    prompts = [[[5, 6, 7]], [list(range(9, 20))]]

    def run(rank):
        for name, format in [*((name, None) for name in names), ("ergo", "mxint8")]:
            whole, part = (
                mx.load(tmp_path / name, "mxfp6", activation_format=format, expert_parallel=group)
                for group in (None, dist.group.WORLD)
            )
            ours, alone = (
                mx.generate(model, prompts[rank], 1 + rank, stop_token_ids=[])
                for model in (part, whole)
            )
            assert ours.token_ids == alone.token_ids
            atol = 0.05 if format else 1e-4
            torch.testing.assert_close(ours.logprobs, alone.logprobs, rtol=0, atol=atol)
        with pytest.raises(ValueError, match="cannot split the DbrxExpertGLU"):
            mx.load(tmp_path / "dbrx", "mxfp6", expert_parallel=dist.group.WORLD)
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        with pytest.raises(ValueError, match="without experts_device and expert_parallel"):
            peft.get_peft_model(part, config)

    on_ranks(2, run)
