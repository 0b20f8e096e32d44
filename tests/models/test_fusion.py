"""Fused linear layers share one NVFP4 global scale, by every route to a packed model."""

import copy
import dataclasses
import random
import weakref

import oracle
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file
from tiny_models import assert_same_weights, blocky, logits, tiny, values_of
from torch import nn

import microscale as mx
from microscale import rollout
from microscale.checkpoints.saving import checkpoint_of
from microscale.checkpoints.transforms import quantized
from microscale.models.modules import PackedWeight

pytestmark = pytest.mark.filterwarnings("ignore:(vLLM|stock transformers)")

QKV = [f"model.layers.1.self_attn.{name}_proj.weight" for name in "qkv"]
GATE_UP = [f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up")]


@torch.no_grad()
def uneven(model):
    """Gives each matrix another amax, by a factor that is no power of two."""
    for parameter in model.parameters():
        parameter *= 0.4 + torch.rand(())
    return model


def packed(model):
    modules = model.named_modules(remove_duplicate=False)
    return {name: m.tensor for name, m in modules if isinstance(m, PackedWeight)}


def fresh(model, recipe="nvfp4", **options):
    return mx.quantize_model(copy.deepcopy(model), recipe, **options)


def assert_rounded_as_one(original, result, names, rule=None):
    matrices = [original.get_parameter(name).detach() for name in names]
    with mx.use_backend("reference"):
        whole = mx.quantize(torch.cat(matrices), "nvfp4", rule)
    parts = [packed(result)[name] for name in names]
    assert all(q.global_scale == whole.global_scale for q in parts)
    assert torch.equal(torch.cat([q.codes for q in parts]), whole.codes)
    assert torch.equal(torch.cat([q.scales for q in parts]), whole.scales)


def layers(*paths):
    model = nn.Module()
    for index, path in enumerate(paths):
        parent, _, _ = path.rpartition(".")
        if parent and not hasattr(model, parent):
            model.add_module(parent, nn.Module())
        model.set_submodule(path, nn.Linear(40, 8 + index))
    return uneven(model)


@pytest.mark.parametrize(
    "group",
    [
        "q_proj k_proj v_proj",
        "k_proj v_proj",
        "query key value",
        "wq wk wv",
        "mlp.gate_proj mlp.up_proj",
        "w1 w3",
        "q_a_proj kv_a_proj_with_mqa",
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "q_proj k_proj v_proj b_proj g_a_proj forget_gate.f_a_proj",
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.gate_proj",
    ],
)
def test_a_group_is_rounded_as_one_matrix(group):
    model = layers(*group.split(), "o_proj", "other.k_proj", "xq_proj")
    result = fresh(model)
    assert_rounded_as_one(model, result, [f"{path}.weight" for path in group.split()])
    for alone in ("o_proj", "other.k_proj", "xq_proj"):
        assert_rounded_as_one(model, result, [f"{alone}.weight"])


@pytest.mark.parametrize("rule", ["amax", "search"])
def test_a_group_of_mixed_dtypes_with_zeros(backend, rule):
    model = layers("q_proj", "k_proj", "v_proj")
    model.q_proj.bfloat16(), model.k_proj.weight.data.zero_()
    model.v_proj.weight.data[0, 0] = -1.2345678
    result = fresh(model, mx.Recipe(linear="nvfp4", scale_rule=rule))
    assert_rounded_as_one(model, result, [f"{name}_proj.weight" for name in "qkv"], rule)


def test_a_matrix_in_another_format_stays_out_of_its_group():
    model = uneven(tiny("llama"))
    model.get_parameter(QKV[2]).data *= 100
    result = fresh(model, mx.Recipe(linear="nvfp4", overrides={"*.v_proj": "mxfp8"}))
    assert_rounded_as_one(model, result, QKV[:2])


def test_a_tied_weight_joins_both_its_groups():
    model = layers("a.w1", "a.w3", "b.w1", "b.w3")
    model.b.w3.weight = model.a.w3.weight
    assert_rounded_as_one(model, fresh(model), ["a.w1.weight", "a.w3.weight", "b.w1.weight"])


@pytest.mark.parametrize("method", ["nearest", "search", "gptq"])
def test_a_saved_group_decodes_under_one_global_scale(tmp_path, method):
    """As vLLM reads it: the matrices are concatenated, and the largest stored scale serves all."""
    model = uneven(blocky("llama"))
    model.save_pretrained(tmp_path / "original")
    options = {} if method == "nearest" else {"calibration": torch.randint(3, 30, (256,))}
    result = fresh(model, method=method, **options)
    assert_same_weights(mx.load(tmp_path / "original", "nvfp4", method=method, **options), result)
    mx.save(result, tmp_path / "packed")
    stored = load_file(tmp_path / "packed" / "model.safetensors")
    compressor = BaseCompressor.get_value_from_registry("nvfp4-pack-quantized")
    for group in (QKV, GATE_UP):
        parts = {
            f"weight{suffix}": torch.cat([stored[name + suffix] for name in group])
            for suffix in ("_packed", "_scale", "_global_scale")
        }
        parts["weight_global_scale"] = parts["weight_global_scale"].max()[None]
        theirs = compressor.decompress(parts, preset_name_to_scheme("NVFP4A16", ["Linear"]))
        ours = torch.cat([values_of(result)[0][name] for name in group])
        torch.testing.assert_close(theirs["weight"].float(), ours, rtol=2**-7, atol=0)
        amax = max(model.get_parameter(name).detach().double().abs().max() for name in group)
        expected = float(amax) / 6 / (448 if method == "nearest" else 256)
        assert packed(result)[group[0]].global_scale.item() == pytest.approx(expected, rel=1e-7)


def test_streaming_holds_one_tensor_in_any_order():
    model = uneven(tiny("llama"))
    source, held = checkpoint_of(model), weakref.WeakValueDictionary()

    def watched(values):
        assert not held
        storage = held[0] = values.numpy().copy()
        return torch.from_numpy(storage)

    tensors = {name: stored.mapped(watched) for name, stored in source.tensors.items()}
    result = fresh(model)
    assert_rounded_as_one(model, result, QKV)
    for order in (QKV, QKV[::-1], QKV[1:2] * 2):
        lazy = quantized(
            dataclasses.replace(source, tensors=tensors), mx.Recipe(None, "nvfp4"), "cpu"
        )
        for name in order:
            oracle.assert_same_bytes(lazy.tensors[name].read(), packed(result)[name])


def shuffled_through_one_buffer(model):
    buffer, named = torch.empty(1 << 18), list(model.state_dict().items())
    for name, values in random.Random(0).sample(named, len(named)):
        yield name, buffer[: values.numel()].view(values.shape).copy_(values)
        buffer.fill_(torch.nan)


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe"])
def test_the_engine_and_the_stream_take_a_group_in_any_order(architecture):
    policy = uneven(blocky(architecture))
    engine = rollout.Engine(policy, "nvfp4")
    assert_rounded_as_one(policy, engine.model, QKV)
    with pytest.raises(ValueError, match="lack"):  # and this must leave nothing for the next call
        engine.update_weights({QKV[0]: 50 * policy.get_parameter(QKV[0])})
    engine.update_weights(shuffled_through_one_buffer(uneven(policy)))
    assert_same_weights(engine.model, fresh(policy))

    named = shuffled_through_one_buffer(policy)
    sent = {k: v.clone() for k, v in rollout.quantize_weights(named, policy.config, "nvfp4")}
    for name, q in packed(engine.model).items():
        if name.endswith(".weight"):
            assert torch.equal(sent[f"{name}_packed"], q.codes)
            assert torch.equal(sent[f"{name}_scale"].view(torch.uint8), q.scales)
            assert sent[f"{name}_global_scale"] == 1 / q.global_scale


def test_a_matrix_that_comes_quantized_is_kept():
    policy = uneven(blocky("llama"))
    engine, own = rollout.Engine(policy, "nvfp4"), mx.quantize(torch.randn(64, 128), "nvfp4")
    weights = policy.state_dict() | {QKV[2]: own}
    engine.update_weights(weights)
    oracle.assert_same_bytes(packed(engine.model)[QKV[2]], own)
    assert_rounded_as_one(policy, engine.model, QKV[:2])
    with pytest.raises(ValueError, match="must share one global scale"):
        list(rollout.quantize_weights(weights, policy.config, "nvfp4"))


def test_a_bucket_must_hold_a_whole_group():
    policy = blocky("llama")
    bucket = {name: policy.get_parameter(name) for name in QKV[:2]}
    with pytest.raises(ValueError, match="send a layer's matrices in one call"):
        list(rollout.quantize_weights(bucket, policy.config, "nvfp4", partial=True))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_value_is_blamed_on_its_own_matrix(value):
    policy = tiny("llama")
    engine = rollout.Engine(policy, "nvfp4")
    policy.get_parameter(QKV[1]).data[3, 3] = value
    for route in (lambda: fresh(policy), lambda: engine.update_weights(policy.state_dict())):
        with pytest.raises(ValueError, match=f"^{QKV[1]} holds a NaN"):
            route()


def test_straight_through_follows_the_group_as_it_trains():
    policy = tiny("llama")
    with rollout.straight_through(policy, "nvfp4"):
        logits(policy)
        trained = logits(uneven(policy))
    result = fresh(policy)
    assert_rounded_as_one(policy, result, QKV)
    torch.testing.assert_close(trained, logits(result), rtol=0, atol=1e-4)


def test_straight_through_where_fsdp2_shards_each_layer_apart(on_ranks):
    def work(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        policy, mesh = uneven(tiny("qwen2")), init_device_mesh("cpu", (2,))
        expected = logits(fresh(policy))
        with rollout.straight_through(policy, "nvfp4"):
            for module in (*(m for m in policy.modules() if isinstance(m, nn.Linear)), policy):
                fully_shard(module, mesh=mesh)
            torch.testing.assert_close(logits(policy), expected, rtol=0, atol=1e-4)

    on_ranks(2, work)
