"""Models whose routers are unusual, or whose code reads a layer's weight without calling it."""

import copy
import warnings

import pytest
import torch
import transformers
from tiny_models import assert_same_logits, tiny, values_of
from torch import nn

import microscale as mx
from microscale import rollout
from microscale.models import layers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about unpacked convolutions

SETTINGS = {
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "bloom": {"pretraining_tp": 2, "slow_but_exact": True},
    "zaya": {"num_experts": 4, "moe_intermediate_size": 32, "router_hidden_size": 16},
    "longcat_flash": {
        "num_layers": 1,
        "n_routed_experts": 4,
        "zero_expert_num": 3,
        "moe_topk": 2,
        "ffn_hidden_size": 80,
        "expert_ffn_hidden_size": 32,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "v_head_dim": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "head_dim": 8,
    },
}
ROUTERS = {"zaya": ".mlp.gate.", "longcat_flash": ".router.", "dbrx": ".router."}


def build(architecture):
    if architecture != "dbrx":
        return tiny(architecture, **SETTINGS[architecture])
    config = transformers.DbrxConfig(
        d_model=64,
        n_heads=4,
        n_layers=2,
        vocab_size=131,
        attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        ffn_config={"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def rounded(model, formats):
    model = copy.deepcopy(model)
    for name, format in formats.items():
        weight = model.get_parameter(name)
        if ".experts.mlp." in name:  # DBRX joins its experts' matrices, and transposes w2.
            weight = weight.view(4, 32, 64).mT if name.endswith("w2") else weight
        weight.copy_(mx.dequantize(mx.quantize(weight, format)))
    return model


@pytest.mark.parametrize("architecture", [*SETTINGS, "dbrx"])
def test_logits_match_transformers_and_routers_stay_floats(architecture, tmp_path):
    original = build(architecture)
    original.save_pretrained(tmp_path)
    model = mx.load(tmp_path, "mxfp6")
    formats = values_of(model)[1]
    expected = rounded(original, formats)
    assert_same_logits(model, expected)
    if architecture in ROUTERS:
        assert any(ROUTERS[architecture] in name for name, _ in model.named_parameters())
        assert not any(ROUTERS[architecture] in name for name in formats)
    prompt, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), expected.generate(prompt, **options))


def test_a_matmul_by_the_weight_stays_packed_and_passes_gradients():
    original, ids = build("jamba"), torch.arange(3, 12)[None]
    model = mx.quantize_model(copy.deepcopy(original), "mxfp4_moe")
    formats = values_of(model)[1]
    assert "model.layers.0.mamba.dt_proj.weight" in formats
    expected = rounded(original, formats)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a packed weight")
        for each in (model, expected):
            each(ids, labels=ids).loss.backward()
    for name, parameter in model.named_parameters():
        wanted = expected.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("architecture", ROUTERS)
def test_a_checkpoint_with_packed_routers_keeps_its_values(architecture, tmp_path, monkeypatch):
    original = build(architecture)
    with monkeypatch.context() as patch:
        patch.setattr(layers, "_find_routers", lambda model: set())
        model = mx.quantize_model(copy.deepcopy(original), "mxfp6")
        mx.save(model, tmp_path)
    formats = values_of(model)[1]
    assert any(ROUTERS[architecture] in name for name in formats)
    assert_same_logits(mx.load(tmp_path), rounded(original, formats))
    with pytest.warns(match="routers that are stored packed"):
        assert_same_logits(rollout.Engine(tmp_path, "mxfp6").model, rounded(original, formats))


def test_an_override_may_leave_a_router_alone_but_not_pack_it():
    mx.quantize_model(build("zaya"), mx.Recipe("mxfp4", overrides={"*.mlp.gate.*": None}))
    with pytest.raises(ValueError, match="routers are never quantized"):
        mx.quantize_model(build("zaya"), mx.Recipe("mxfp4", overrides={"*.mlp.gate.*": "mxfp8"}))


def test_what_else_stands_beside_experts_is_packed():
    model = build("zaya")
    block = model.model.layers[0].mlp
    block.latent = nn.Linear(96, 32)
    block.shared = nn.Sequential(nn.Linear(96, 32), nn.Linear(32, 96))
    names = values_of(mx.quantize_model(model, "mxfp4"))[1]
    assert sum(".latent." in name or ".shared." in name for name in names) == 3


@pytest.fixture
def weight():
    return mx.quantize_model(nn.Sequential(nn.Linear(32, 8)), "nvfp4")[0].weight


@pytest.mark.parametrize(
    ("read", "expands"),
    [
        (lambda w, x: w @ x[0], False),
        (lambda w, x: torch.matmul(w, x.mT[None]), False),
        (lambda w, x: nn.functional.linear(x, weight=w.type(torch.float32)), False),
        (lambda w, x: x @ w[2:7].t() + w[-1, :][:5], False),
        (lambda w, x: x @ w[[1, 5]].T, False),
        (lambda w, x: x @ w.T, True),
        (lambda w, x: torch.einsum("tk,nk->tn", x, w), True),
        (lambda w, x: torch.cat([w, x]).mul_(2), True),
        (lambda w, x: x[0].clone().add_(w[0]), False),
    ],
)
def test_reads_of_a_packed_weight(weight, read, expands):
    x = torch.randn(3, 32)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        result = read(weight, x)
    assert type(result) is torch.Tensor and bool(heard) == expands
    torch.testing.assert_close(result, read(mx.dequantize(weight.tensor), x))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: nn.init.normal_(w),
        lambda w: w[0].zero_(),
        lambda w: w.detach().T[0].data.mul_(2),
        lambda w: w.view(-1).__setitem__(0, 1.0),
        lambda w: torch.add(torch.ones(8, 32), 1, out=w),
        lambda w: setattr(w, "data", torch.ones(8, 32)),
        lambda w: setattr(w, "requires_grad", True),
    ],
)
def test_writes_to_a_packed_weight_are_refused(weight, write):
    with pytest.raises(RuntimeError, match="packed weight is frozen"):
        write(weight)


def test_casting_a_weight_leaves_the_models_own_alone(weight):
    assert weight.bfloat16()[0].dtype == weight.to(torch.bfloat16).dtype == torch.bfloat16
    assert weight.dtype == torch.float32


def test_a_router_that_is_stored_packed_is_not_rounded_to_bfloat16(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layers, "_find_routers", lambda model: set())
        model = mx.quantize_model(build("zaya").bfloat16(), "nvfp4")
        mx.save(model, tmp_path)
    (values, formats), (loaded, loaded_formats) = values_of(model), values_of(mx.load(tmp_path))
    assert formats == loaded_formats
    assert all(torch.equal(values[name], loaded[name]) for name in formats)


def test_a_state_dict_with_packed_routers(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layers, "_find_routers", lambda model: set())
        old = mx.quantize_model(build("zaya"), "nvfp4")
    new = mx.quantize_model(build("zaya"), "nvfp4")
    new.load_state_dict(old.state_dict())
    torch.testing.assert_close(values_of(new)[0], values_of(old)[0], rtol=0, atol=0)


def test_phi3_prefills_again_when_longrope_switches():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [3.0] * 12}
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 64}
    model, prompt = tiny("phi3", rope_parameters=rope, **lengths), torch.randint(3, 130, (1, 60))
    theirs = model.generate(prompt, max_new_tokens=10, do_sample=False, eos_token_id=None)
    ours = mx.generate(model, prompt.tolist() * 2, 10, stop_token_ids=[])
    assert ours.token_ids == theirs[:, 60:].tolist() * 2
