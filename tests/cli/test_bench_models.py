"""The benchmarks that generate: their random models, and the work that they give an engine."""

import json

import pytest
import torch
import transformers
from gguf_variants import family
from tiny_models import blocky

import microscale as mx
from microscale.bench.arrivals import replay
from microscale.bench.configs import read_config, with_layers
from microscale.bench.generate import with_adapter
from microscale.bench.servers import Script, ScriptedEngine, serve
from microscale.bench.subject import Options, open_subject
from microscale.models.engine.runner import PagedRunner

LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
NARROW = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 512, "head_dim": 32}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 16}


@pytest.fixture
def config(tmp_path):
    transformers.GptOssConfig(**NARROW, num_hidden_layers=24).save_pretrained(tmp_path)
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("name", "layers", "expected"),
    [
        ("gpt_oss", 4, {"layer_types": [SLIDING, FULL] * 2}),
        ("qwen3_5_moe", 4, {"layer_types": [LINEAR] * 3 + [FULL]}),
        ("gemma4", 4, {"layer_types": [SLIDING] * 3 + [FULL]}),
        ("glm4_moe_lite", 4, {"mlp_layer_types": ["sparse"] * 4}),  # 1 of 47 is dense.
        ("deepseek_v3", 20, {"first_k_dense_replace": 1}),  # 3 of 61 are.
    ],
)
def test_cutting_keeps_the_shares_of_the_kinds_of_layer(name, layers, expected):
    whole = read_config(name)
    cut = with_layers(whole, layers)
    assert (cut.num_hidden_layers, cut.hidden_size) == (layers, whole.hidden_size)
    assert {key: getattr(cut, key) for key in expected} == expected
    if name == "gemma4":
        assert [cut.per_layer_config[i].head_dim for i in range(4)] == [256, 256, 256, 512]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate --config no_such_model", "neither a file nor a model_type"),
        ("generate --config gpt2", "microscale writes GGUF for"),
        ("generate --config gpt_oss --layers 99", "from 1 to the model's 36"),
        ("generate --config gemma4 --layers 8", "a multiple of 6"),
        ("generate --config qwen3_5_moe --layers 1", "a multiple of 4"),
        ("generate --config gpt_oss --recipe mxfp8", "llama.cpp has no blocks"),
        ("generate --config gpt_oss --model x", "not both"),
        ("generate --layers 2", "give --config"),
        ("generate --rows decode,slow", "'slow'"),
        ("mixed --rows decode", "--rows is for generate"),
    ],
)
def test_bad_options_are_refused(command, arguments, message):
    status, _, error = command("bench", *arguments.split())
    assert status and message in error


@torch.no_grad()
def test_a_deep_random_model_keeps_its_activations_and_spreads_its_tokens(config):
    with open_subject(Options(config=str(config))) as subject:
        model, ids = mx.load(subject.name), subject.script(0, 192, 0).prompt
    chosen = []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    output = model(torch.tensor([ids]), output_hidden_states=True)
    assert all(0.5 < states.std() < 2 for states in (*output.hidden_states, output.logits))
    loads = torch.stack([ids.flatten().bincount(minlength=16) for ids in chosen])
    assert len(loads) == 24 and loads.min() > 0 and loads.max() < 2.5 * loads.float().mean()


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "glm4_moe_lite", "gemma4_text"])
def test_generate_takes_each_familys_config(command, tmp_path, name):
    family(name).config.save_pretrained(tmp_path)
    options = ("--config", tmp_path, "--rows", "long", "--llama-cpp", "none", "--quick", "--json")
    status, out, error = command("bench", "generate", *options)
    assert status == 0, error
    (table,) = json.loads(out)["tables"]
    assert [row["job"] for row in table["rows"]] == ["decoding after 32"]
    assert "The weights are random" in table["notes"][0]


def test_a_kept_file_is_reused_only_for_the_same_model(config, tmp_path):
    def written(layers, *recipes):
        options = Options(config=str(config), layers=layers, keep=tmp_path, recipes=recipes)
        with open_subject(options) as subject:
            return subject.name, (tmp_path / subject.name).stat().st_mtime_ns

    first = written(2)
    assert written(2) == first
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 32}))
    assert len({first[0], written(2)[0], written(4)[0], written(2, "mxfp6_moe")[0]}) == 4


def test_every_scripted_token_is_computed_and_no_prefix_is_reused(config, monkeypatch):
    with open_subject(Options(config=str(config), layers=2)) as subject:
        scripts = [subject.script(index, 70, 3) for index in range(3)]
    fed, run = [], PagedRunner.run

    def recording(runner, batch):
        fed.extend(token for s, rows in batch for token in s.tokens[s.done : s.done + rows])
        return run(runner, batch)

    monkeypatch.setattr(PagedRunner, "run", recording)
    engine = ScriptedEngine(blocky("mixtral", vocab_size=512, max_position_embeddings=128))
    for script in scripts:
        serve(engine, [script])
    assert fed == [token for prompt, answer in scripts for token in prompt + answer[:-1]]


def test_replay_waits_for_a_request_and_stops_at_its_deadline():
    model, schedule = blocky("mixtral"), [(0.2, Script([1, 2], [3, 4, 5]))]
    timing = replay(ScriptedEngine(model), schedule)
    assert timing.tokens == 3 and timing.seconds > 0.2 and 0 < timing.idle <= 0.2
    assert replay(ScriptedEngine(model), schedule, deadline=0.1).tokens == 0


def test_the_adapter_leaves_the_plain_model_as_it_was():
    model = mx.quantize_model(blocky("mixtral"), "mxfp4_moe")
    before = mx.generate(model, [[1, 2, 3]], 1).logprobs
    assert mx.generate(with_adapter(model), [[1, 2, 3]], 1).logprobs != before
    assert mx.generate(model, [[1, 2, 3]], 1).logprobs == before


def test_arrivals(command, config):
    options = ("--config", config, "--layers", "2", "--quick", "--json")
    status, out, _ = command("bench", "arrivals", *options)
    (table,) = json.loads(out)["tables"]
    tokens = {round(row["tokens_per_s"] * row["seconds"]) for row in table["rows"]}
    assert status == 0 and len(tokens) == 1 and f"answers {min(tokens)}." in table["notes"][-2]


def test_mixed(command, config):
    options = ("--config", config, "--layers", "2", "--quick", "--json")
    status, out, _ = command("bench", "mixed", *options)
    long, short, both = json.loads(out)["tables"][0]["rows"]
    assert status == 0
    assert both["time_over_parts"] == both["seconds"] / (long["seconds"] + short["seconds"])
