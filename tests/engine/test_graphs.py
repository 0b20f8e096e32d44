"""When CUDA graphs are captured, kept and dropped, with a stand-in that replays them."""

import copy
import threading
import weakref

import peft
import pytest
import torch
import zoo
from engines import answers, checked_engine, sampled
from recorded_graphs import Cuda
from tiny_models import tiny

import microscale as mx
from microscale import rollout
from microscale.models.engine import graphs, reuse, runner, states
from microscale.models.engine.sdpa import without_cudnn

TEXT = list(range(3, 130))
SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 256}


@pytest.fixture
def cuda(monkeypatch):
    with mx.use_backend("reference"):
        yield Cuda(monkeypatch)


def decoded(model, prompts=([5, 6], [7, 8, 9])):
    return mx.generate(model, list(prompts), 3, stop_token_ids=[])


def assert_same_without_graphs(model, result, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "replays_graphs", lambda program: False)
        patch.setattr(reuse, "_kept", {})  # This call would otherwise free the model's graphs.
        expected = decoded(model, **options)
    assert result.token_ids == expected.token_ids
    torch.testing.assert_close(result.logprobs, expected.logprobs, rtol=0, atol=1e-4)


MODELS = {
    "dense": lambda: tiny("llama", **SMALL),
    "window": lambda: tiny("mistral", sliding_window=20, **SMALL),
    "recurrent, with calls": lambda: zoo.build("qwen3_next"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_padding_and_growing_pools_change_no_logit(kind, cuda, monkeypatch):
    monkeypatch.setattr(states, "_GRAPH_PAGES", 0)
    model = MODELS[kind]()
    engine = checked_engine(model, model, 1e-3)
    answers(engine, sampled([[5, 6], TEXT[:30], TEXT[50:62]], [3, 5, 4]))
    assert cuda.replays > len(cuda.captures) > 0
    moves = engine.runner.states.moves
    answers(engine, sampled([TEXT[i : i + 33] for i in range(1, 60, 12)], [3] * 5))
    assert engine.runner.states.moves > moves
    answers(engine, sampled([[4], [8], [9]], [2] * 3))  # This bucket's first graph is stale.


def test_a_stale_graph_would_be_noticed(cuda, monkeypatch):
    monkeypatch.setattr(graphs.Graphs, "follow", lambda self, moves: None)
    monkeypatch.setattr(states, "_GRAPH_PAGES", 0)
    engine = checked_engine(model := MODELS["dense"](), model)
    answers(engine, sampled([[5, 6]], [2]))
    engine.runner.states.pools[0] = engine.runner.states.pools[0].clone()
    with pytest.raises(AssertionError, match="freed memory"):
        answers(engine, sampled([[7, 8]], [2]))


def test_each_bucket_is_captured_once_into_one_pool(cuda):
    model = MODELS["dense"]()
    for count in (3, 1, 4, 2, 3, 1):
        prompts = [TEXT[i : i + 3] for i in range(count, 2 * count)]
        assert_same_without_graphs(model, decoded(model, prompts), prompts=prompts)
    assert len(cuda.captures) == 3 and len(set(map(id, cuda.captures))) == 1


def v_proj(model):
    return model.model.layers[0].self_attn.v_proj


def negated(model):
    return mx.quantize(-mx.dequantize(v_proj(model).weight.tensor), "mxfp8")


def add_adapter(model):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model)


CHANGES = {  # Each has whether it changes what a graph holds.
    "floats in place": (lambda model: model.model.norm.weight.data.mul_(2), False),
    "codes in place": (lambda model: v_proj(model).weight.overwrite(negated(model)), False),
    "frequencies": (lambda model: model.model.rotary_emb.inv_freq.mul_(0.5), False),
    "new floats": (lambda model: setattr(model.model.norm.weight, "data", torch.rand(96)), True),
    "new codes": (lambda model: v_proj(model).weight.replace(negated(model)), True),
    "a setting": (lambda model: setattr(model.model.norm, "variance_epsilon", 1.0), True),
    "an adapter": (add_adapter, True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_graphs_outlive_a_call_until_what_they_hold_changes(name, cuda):
    (change, is_stale), prompts = CHANGES[name], [TEXT[:70]]  # Its prefix is kept too.
    model = mx.quantize_model(MODELS["dense"](), "mxfp8")
    before = decoded(model, prompts)
    change(model)
    after = decoded(model, prompts)
    assert len(cuda.captures) == 1 + is_stale and after.logprobs != before.logprobs
    assert_same_without_graphs(copy.deepcopy(model), after, prompts=prompts)


def test_graphs_stop_at_a_call_that_cannot_be_captured(cuda):
    model, rows = tiny("mixtral", **SMALL), []
    experts = type(model.model.layers[0].mlp.experts)

    class Counting(experts):
        def forward(self, x, *routing):
            rows.append(len(x))
            return super().forward(x, *routing)

    model.model.layers[0].mlp.experts.__class__ = Counting
    prompts = [[5, 6], [7, 8], [9, 10]]
    for _ in range(2):
        rows.clear()
        result = mx.generate(model, prompts, 3, stop_token_ids=[], routed_experts=True)
        assert rows == [3, 3, 3] and len(cuda.captures) == 2
    assert_same_without_graphs(model, result, prompts=prompts)
    whole = mx.generate(model, [prompts[2] + result.token_ids[2][:2]], 1, routed_experts=True)
    assert torch.equal(result.routed_experts[2], whole.routed_experts[0])


def test_an_engines_update_and_release_drop_its_graphs(cuda):
    engine = rollout.Engine(MODELS["dense"](), "mxfp8")
    engine.generate([[5, 6]], 2, stop_token_ids=[])
    for count, release in enumerate((False, True), 1):
        (graph,) = cuda.captures[-1].graphs
        engine.release() if release else None
        engine.update_weights(MODELS["dense"]().named_parameters())
        assert graph() is None
        assert_same_without_graphs(engine.model, decoded(engine.model))
        assert len(cuda.captures) == count + 1


def test_kept_graphs_hold_no_weight_and_only_some_of_the_budget(cuda, monkeypatch):
    monkeypatch.setattr(reuse, "IDLE_BYTES", 0)
    model = MODELS["dense"]()
    mx.generate(model, [[5, 6]], 2, stop_token_ids=[], kv_cache_bytes=1 << 20)
    assert reuse._kept[model].states.nbytes <= 1 << 17 and cuda.captures[0].graphs[0]() is None
    decoded(model)
    weight = weakref.ref(v_proj(model).weight.untyped_storage())
    v_proj(model).weight.data = torch.zeros(0)
    assert weight() is None and cuda.captures[1].graphs[0]() is not None


def test_graphs_are_freed_once_the_model_runs_without_them(cuda, monkeypatch):
    decoded(model := MODELS["dense"]())
    assert model in reuse._kept
    monkeypatch.setattr(runner, "replays_graphs", lambda program: False)
    decoded(model)
    assert model not in reuse._kept


def test_a_failed_capture_restores_the_stream_and_is_not_tried_again(cuda):
    model, cuda.fails = MODELS["dense"](), True
    with pytest.warns(UserWarning, match="without a CUDA graph, which failed: operation not"):
        result = decoded(model)
    decoded(model, [[5]])
    assert cuda.current is cuda.default and (len(cuda.captures), cuda.replays) == (1, 0)
    assert_same_without_graphs(model, result)


def test_cudnn_is_off_until_the_last_thread_leaves():
    is_on, device = torch.backends.cuda.cudnn_sdp_enabled, torch.device("cuda")
    has_entered, may_leave = threading.Event(), threading.Event()

    def hold():
        with without_cudnn(device):
            has_entered.set()
            may_leave.wait(10)

    thread = threading.Thread(target=hold)
    with without_cudnn(device):
        thread.start()
        has_entered.wait(10)
    assert not is_on()
    may_leave.set()
    thread.join()
    assert is_on()
    only_cudnn = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)
    with only_cudnn, without_cudnn(device):
        assert is_on()
