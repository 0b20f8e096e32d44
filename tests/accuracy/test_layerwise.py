"""Running a layer at a time gives what stock transformers gives, whatever the layers hand on."""

import contextlib
import dataclasses
import gc
import threading
import weakref

import pytest
import torch
import zoo

import microscale as mx
from microscale.accuracy import methods, passes
from microscale.accuracy.backward import fisher_sample
from microscale.accuracy.layerwise import Layerwise
from microscale.accuracy.passes import Passes
from microscale.accuracy.sensitivity import visit_sensitivities
from microscale.checkpoints import checkpoint_of, no_progress, no_stages

SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
}
LOOP = {
    "num_hidden_layers": 4,
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_num_passes": 2,
}
MODELS = {
    "top-k indices": ("glm_moe_dsa", {}),
    "router state": ("zaya", {}),
    "shared KV and per-layer inputs": ("gemma4_text", SHARED_KV),
    "hash routing and hyper-connections": ("deepseek_v4", {}),
    "two attentions in a layer": ("longcat_flash", {"num_layers": 2}),
    "a loop, and work between layers": ("inkling2_loop_text", LOOP),
    "a vision tower": ("qwen3_vl_moe", {}),
}
every_model = pytest.mark.parametrize(("model_type", "changes"), MODELS.values(), ids=MODELS)


@torch.no_grad()
def layerwise_logits(model, ids):
    runner = Layerwise(checkpoint_of(model), "cpu")
    with contextlib.closing(Passes(runner, ids.split(2))) as forward:
        while (index := forward.layer) is not None:
            runner.load(index)
            forward.advance()
        return runner.logits(torch.cat(forward.states), ids)


@every_model
def test_logits_and_sensitivities_against_the_whole_model(model_type, changes):
    model, ids = zoo.build(model_type, **changes), torch.randint(3, 200, (5, 20))
    logits = model(input_ids=ids, use_cache=False).logits
    torch.testing.assert_close(layerwise_logits(model, ids), logits, rtol=1e-4, atol=1e-4)

    logits.backward(fisher_sample(logits, torch.Generator().manual_seed(0)))
    source, found = checkpoint_of(model), {}
    names = [name for name, w in source.packable.items() if ".layers." in name and not w.in_tower]

    def visit(name, values, cost):
        found[name] = float(values.norm()), float(cost.sum())

    visit_sensitivities(source, names, ids, "cpu", visit, no_progress)
    for name in names:
        weight = model.get_parameter(name)
        fisher = 0 if weight.grad is None else weight.grad.square().sum() / ids.numel()
        expected = float(weight.detach().norm()), float(fisher / 2)
        assert found[name] == pytest.approx(expected, rel=1e-3, abs=1e-9), name


def test_a_window_that_depends_on_its_batch_runs_alone():
    """Doge's router mixes up the tokens of a batch."""
    model = zoo.build("doge", max_position_embeddings=32)
    assert mx.compare(model, [model], torch.randint(3, 200, (96,)))[0].kl < 1e-6


@pytest.mark.parametrize("job", ["gptq", "sensitivity"])
def test_memory_holds_one_layer_and_no_tower(job):
    source = checkpoint_of(zoo.build("qwen3_vl_moe", num_hidden_layers=4))
    alive, peak, reads = weakref.WeakKeyDictionary(), [0], []

    def counted(name, stored):
        def read(*part):
            values = stored.read(*part).clone()
            reads.append(name)
            if name.endswith("gate_up_proj"):
                alive[values.untyped_storage()] = name
                peak[0] = max(peak[0], len(set(alive.values())))
            return values

        return dataclasses.replace(stored, read=read)

    tensors = {name: counted(name, stored) for name, stored in source.tensors.items()}
    source, ids = dataclasses.replace(source, tensors=tensors), torch.randint(3, 200, (1, 256))
    names = [name for name, weight in source.packable.items() if weight.kind == "experts"]
    if job == "gptq":
        result = methods.quantize_by_method(
            source, mx.Recipe("mxfp4"), "gptq", ids, None, "cpu", no_stages
        )
        for name in names:
            result.tensors[name].read()
    else:
        visit_sensitivities(source, names, ids, "cpu", lambda *_: None, no_progress)
    assert peak == [1] and not any("visual" in name for name in reads)


def changing(monkeypatch, module, after):
    """Makes the module's class return after(self, result), in the skeleton too."""
    forward = type(module).forward
    monkeypatch.setattr(
        type(module), "forward", lambda self, *a, **k: after(self, forward(self, *a, **k))
    )


def test_state_that_is_handed_on_outside_the_arguments_is_refused(monkeypatch):
    model, shared = zoo.build("mixtral"), {}

    def add_first_layers(layer, result):
        if layer.self_attn.layer_idx == 0:
            shared["first"] = result
        return result + shared["first"]

    changing(monkeypatch, model.model.layers[0], add_first_layers)
    zoo.logits(model)
    with pytest.raises(ValueError, match="cannot run the model one layer at a time"):
        mx.compare(model, ["mxfp4"], torch.randint(3, 200, (512,)))


def test_a_head_that_needs_more_than_the_hidden_states_is_refused(monkeypatch):
    model = zoo.build("mixtral")

    def add_state(_, output):
        output["hidden_states"] = (output.last_hidden_state,)
        return output

    def use_state(_, output):
        output.logits *= 2 if output.hidden_states else 1
        return output

    changing(monkeypatch, model.model, add_state)
    changing(monkeypatch, model, use_state)
    with pytest.raises(ValueError, match="its logits need more than its last hidden states"):
        mx.compare(model, ["mxfp4"], torch.randint(3, 200, (256,)))


@pytest.mark.filterwarnings("ignore:a packed weight")
def test_a_weight_that_is_used_out_of_turn_gives_no_number(monkeypatch):
    model = zoo.build("mixtral")

    def project(decoder, output):
        output.last_hidden_state @= decoder.layers[0].self_attn.q_proj.weight
        return output

    changing(monkeypatch, model.model, project)
    with pytest.raises(ValueError, match="NaN"):
        mx.compare(model, ["mxfp4"], torch.randint(3, 200, (256,)))


def test_no_thread_outlives_its_calibration(monkeypatch):
    monkeypatch.setattr(passes, "BATCH_TOKENS", 16)
    model, ids = zoo.build("mixtral", max_position_embeddings=16), torch.randint(3, 200, (32,))
    torch.set_num_threads(2)
    before = set(threading.enumerate())
    arguments = (checkpoint_of(model), mx.Recipe("mxfp4"), "gptq", ids, None, "cpu", no_stages)
    abandoned = methods.quantize_by_method(*arguments)
    assert set(threading.enumerate()) > before
    del abandoned
    gc.collect()
    with torch.inference_mode():
        mx.quantize_model(model, mx.Recipe("mxfp4"), method="search", calibration=ids)
    assert set(threading.enumerate()) <= before

    counts = [torch.get_num_threads()]
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start(), thread.join()
    assert counts == [2, 2]
