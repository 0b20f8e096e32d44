"""experts_device="cpu" beside the simulated device, against the whole model on the CPU."""

import copy
import gc
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulated_device as sim
import torch
import zoo
from simulated_device import SIM
from simulated_runs import assert_generates_like
from tiny_models import assert_same_weights, blocky, saved_gpt_oss, tiny, trained_tokenizer

import microscale as mx
from microscale import rollout
from microscale.models import transfers
from microscale.models.engine.requests import Request
from microscale.models.host_experts import host_experts
from microscale.numerics.gates import GATES, Gate
from microscale.server import lifecycle

pytestmark = pytest.mark.filterwarnings("ignore:.*stay unquantized")

IDS = torch.arange(3, 25).view(2, 11)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_gpt_oss(tmp_path_factory.mktemp("floats"))


def pair(path, recipe="mxfp4_moe", **options):
    return mx.load(path, recipe, SIM, experts_device="cpu", **options), mx.load(
        path, recipe, **options
    )


def tensors(module):
    return {*module.parameters(), *module.buffers()}


def assert_placed(model):
    on_host = {tensor for layer in host_experts(model) for tensor in tensors(layer)}
    assert {tensor.device.type for tensor in on_host} == {"cpu"}
    assert {tensor.device for tensor in tensors(model) - on_host} == {SIM} == {model.device}


@torch.no_grad()
def assert_same_logits(model, on_cpu, tolerance=1e-3):
    found = model(IDS.to(SIM)).logits.cpu()
    torch.testing.assert_close(found, on_cpu(IDS).logits, rtol=0, atol=tolerance)


def count_ours(log):
    return sum(transfer.caller.startswith("microscale.") for transfer in log)


def assert_round_trips(log, layers):
    own = [t for t in log if "transfers" in t.caller and "sampling" not in t.caller]
    assert [(t.is_read_back, t.is_pinned) for t in own] == [(True, True), (False, True)] * layers


def test_decoding_makes_one_pinned_transfer_each_way_in_a_layer(folder, decoding_steps):
    model, on_cpu = pair(folder)
    assert_generates_like(model, on_cpu)
    buffers = set(sim.pinned)
    assert_generates_like(model, on_cpu, temperature=1.0, seed=0, routed_experts=True)
    streamed = [piece.token_id for piece in mx.stream(model, [5, 6], 3)]
    assert [streamed] == mx.generate(on_cpu, [[5, 6]], 3).token_ids
    assert set(sim.pinned) == buffers and len(decoding_steps) == 8
    for step in decoding_steps:
        assert_round_trips(step, layers=2)


def test_the_models_own_forward(folder):
    model, on_cpu = pair(folder)
    ids = IDS.to(SIM)
    with sim.transfers() as log, torch.no_grad():
        model(ids)
    assert_round_trips(log, layers=2)
    assert count_ours(log) == 4
    assert_same_logits(model, on_cpu)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert model.generate(ids, **options).tolist() == on_cpu.generate(IDS, **options).tolist()


def test_summary(folder):
    *_, headline, decoder = mx.summary(pair(folder)[0]).splitlines()
    assert "experts on the CPU (" in headline and "the rest on sim:0; kernels: cpu" in headline
    assert decoder.endswith("mlp.experts runs its own forward, because its experts are on the CPU")


@pytest.mark.parametrize("source", ["floats", "calibrated", "packed", "model.gguf"])
def test_experts_never_reach_the_device(source, tmp_path):
    blocky("qwen3_moe", num_hidden_layers=1).save_pretrained(path := tmp_path / "floats")
    recipe, options = "mxfp4_moe", {}
    if source == "calibrated":
        options = {"method": "search", "calibration": list(range(3, 131))}
    elif source != "floats":
        mx.save(mx.load(path, recipe), tmp_path / source, tokenizer=trained_tokenizer())
        path, recipe = tmp_path / source, None
    with sim.transfers() as log:
        model, on_cpu = pair(path, recipe, **options)
    assert_placed(model)
    uploaded = sum(transfer.nbytes for transfer in log if not transfer.is_read_back)
    # RoPE's buffers are computed on the device. They are too small to hide an expert's tensor.
    computed = sum(t.nbytes for t in tensors(model) if t.device == SIM) - uploaded
    assert 0 <= computed < min(t.nbytes for t in tensors(host_experts(model)[0]))
    assert_generates_like(model, on_cpu)


# In turn: a norm after each expert, a block with an adapter, no gate, and a shared expert.
@pytest.mark.parametrize("family", ["ergo", "llama4_text", "nemotron_h", "deepseek_v3"])
def test_other_kinds_of_experts(family, tmp_path):
    zoo.build(family).save_pretrained(tmp_path)
    model, on_cpu = pair(tmp_path)
    assert_placed(model.to(SIM))
    assert_same_logits(model, on_cpu)
    assert_generates_like(model, on_cpu, steps=2)


@pytest.mark.parametrize("activation_format", [None, "mxint8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_layer_gives_the_cpus_bits_with_every_gate(folder, activation_format, dtype):
    model, on_cpu = pair(folder, dtype=dtype, activation_format=activation_format)
    layer, expected = (own.model.layers[0].mlp.experts for own in (model, on_cpu))
    for gate in [gate for gate in map(Gate, GATES) if gate.is_gated]:
        layer.gate = expected.gate = gate
        for rows in (0, 1, 5):
            routed = torch.randn(96, rows).to(dtype).T, torch.randint(-1, 12, (rows, 3)).int()
            routed += (torch.rand(rows, 6)[:, ::2],)
            assert torch.equal(layer(*(part.to(SIM) for part in routed)).cpu(), expected(*routed))


def test_the_engine_rounds_activations(folder):
    model, on_cpu = pair(folder, mx.Recipe(experts="mxfp4"), activation_format="mxint8")
    assert_generates_like(model, on_cpu, tolerance=0.02)


def test_a_buffer_is_not_reused_while_another_stream_reads_it(monkeypatch):
    def on_two_streams():
        x, streams = torch.arange(4.0, device=SIM), [sim.Stream(), sim.Stream()]
        for count, stream in enumerate(streams):
            with sim.on_stream(stream):
                transfers.round_trip(torch.neg, x + count)
        for stream in streams:
            stream.synchronize()

    on_two_streams()
    monkeypatch.setattr(sim.Event, "synchronize", lambda event: None)
    with pytest.raises(sim.SimulationError, match="in flight"):
        on_two_streams()
    sim.faults.clear()


def test_threads_have_their_own_buffers():
    def interrupted(x):
        with ThreadPoolExecutor(1) as other:
            other.submit(transfers.round_trip, torch.neg, torch.ones(4, device=SIM)).result()
        return 2 * x

    x = torch.arange(4.0, device=SIM)
    assert transfers.round_trip(interrupted, x).tolist() == [0, 2, 4, 6]


def test_buffers_grow_and_then_stop_being_pinned(monkeypatch):
    monkeypatch.setattr(transfers, "_MOST_PINNED_BYTES", 4 << 20)
    for count, is_pinned in ((1 << 19) + 1, True), ((1 << 20) + 1, False):
        x = torch.arange(float(count), device=SIM)
        with sim.transfers() as log, torch.inference_mode():
            y = transfers.round_trip(torch.neg, x)
        assert torch.equal(y, -x) and [t.is_pinned for t in log] == [is_pinned] * 2
    assert transfers.round_trip(torch.neg, x[1:2]).tolist() == [-1]


def test_moving_casting_copying_and_saving(folder, tmp_path):
    model, on_cpu = pair(folder)
    mx.save(model, tmp_path / "saved")
    assert_same_weights(mx.load(tmp_path / "saved"), on_cpu)
    model.load_state_dict(on_cpu.state_dict())
    for own in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model.cpu())).to(SIM)):
        assert_placed(own.to(SIM))
        assert_same_logits(own, on_cpu)
    assert_generates_like(model.cpu(), on_cpu)
    with sim.transfers() as log:
        assert_placed(model.to(SIM, torch.bfloat16).half())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert sum(t.nbytes for t in log) < sum(t.nbytes for t in tensors(host_experts(model)[0]))
    assert_same_logits(model, on_cpu.bfloat16().half(), tolerance=0.1)


def test_lora_trains_through_the_experts(folder):
    import peft

    gradients = []
    for base in pair(folder):
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        torch.manual_seed(0)
        model, ids = peft.get_peft_model(base, config), IDS.to(base.device)
        base.model.layers[0].mlp.experts.down_proj_bias.requires_grad_()
        with sim.transfers() as log:
            logits = model(ids).logits
        assert count_ours(log) == 4 * (base.device == SIM)
        logits.square().mean().backward()
        gradients.append({n: p.grad.cpu() for n, p in model.named_parameters() if p.requires_grad})
        gradients[-1]["tokens"] = torch.tensor(mx.generate(model, [[5, 6]], 3).token_ids)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_what_is_refused(folder, tmp_path):
    def load(path=folder, recipe="mxfp4_moe", **options):
        return mx.load(path, recipe, SIM, **{"experts_device": "cpu"} | options)

    for value in ("sim", "disk", 0):
        with pytest.raises(ValueError, match="must be 'cpu'"):
            load(experts_device=value)
    for recipe in (None, mx.Recipe(experts="mxfp4", overrides={"*.layers.1.*": None})):
        with pytest.raises(ValueError, match=r"needs packed experts, but .* is float32"):
            load(recipe=recipe)
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no routed experts"):
        load(tmp_path, "mxfp4")
    with pytest.raises(ValueError, match="would put the policy's experts on sim"):
        rollout.Engine(load(), "mxfp4_moe")
    assert rollout.Engine(load(), "mxfp4_moe", "cpu").generate([[5]], 2).token_ids


def test_it_changes_nothing_on_the_cpu(folder):
    assert not host_experts(mx.load(folder, "mxfp4_moe", experts_device=torch.device("cpu")))
    assert not host_experts(mx.load(folder, experts_device="cpu"))


def test_run(folder, command):
    run = ("run", folder, "w5 w6", "--recipe", "mxfp4_moe", "--max-new-tokens", 4)
    offloaded = (*run, "--device", "sim", "--experts-device", "cpu")
    status, _, errors = command(*offloaded)
    assert status == 0 and "experts on the CPU" in errors
    assert "exact activations, mxint8 activations" in errors and "The experts' act" in errors
    exact = ("--activation-format", "none")
    on_cpu = command(*run, *exact, "--device", "cpu:0")[1]
    assert command(*offloaded, *exact)[1] == on_cpu
    status, _, errors = command(*offloaded, "--expert-parallel")
    assert status and "leave out --experts-device" in errors


def test_compare(folder, command, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(3, 70)))
    compare = ("compare", folder, "mxfp4_moe", "--text", tmp_path / "text", "--json")
    (found,), (expected,) = (
        json.loads(command(*compare, *more)[1])
        for more in (("--device", "sim", "--experts-device", "cpu"), ())
    )
    assert found["kl"] == pytest.approx(expected["kl"], rel=1e-3)


def test_serve(folder, command, monkeypatch):
    said = []

    def answer(service, listener, api_key):
        (engine,) = service.worker._engines
        said.append([token.id for _, token in engine.stream([Request([5, 6], 3)])])

    monkeypatch.setattr(lifecycle, "run_server", answer)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda: None)
    serve = ("serve", folder, "--recipe", "mxfp4_moe", "--activation-format", "none", "--port", 0)
    status, _, errors = command(*serve, "--device", "sim", "--experts-device", "cpu")
    assert status == 0 and "experts on the CPU" in errors
    on_cpu = mx.load(folder, "mxfp4_moe")
    assert said == mx.generate(on_cpu, [[5, 6]], 3, stop_token_ids=[]).token_ids
