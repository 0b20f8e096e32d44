"""The benchmarks' llama.cpp: it runs the random file, and its batching computes the right thing."""

import json

import pytest
import torch
import transformers

import microscale as mx
from microscale.bench import generate
from microscale.bench.llama_server import LlamaModel, LlamaServer, settings_to_try
from microscale.bench.subject import Options, open_subject


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 512, "head_dim": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    transformers.GptOssConfig(**sizes, num_hidden_layers=2).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("setting", settings_to_try("best", sequences=2), ids=str)
@torch.no_grad()
def test_refilled_slots_choose_the_tokens_that_we_do(config, setting):
    with open_subject(Options(config=config)) as subject:
        model, peer = mx.load(subject.name), LlamaModel(subject.gguf_file())
        lengths = [(9, 3), (20, 6), (5, 4), (12, 2)]
        scripts = [subject.script(index, *pair) for index, pair in enumerate(lengths)]
    server, sampled = LlamaServer(peer, setting, slots=2, length=32), []
    for script in scripts:
        server.submit(script)
    while server.is_busy:
        server.advance()
        sampled += server.sampled
    rows = [iter(model(torch.tensor([p + a])).logits[0, len(p) - 1 : -1]) for p, a in scripts]
    # In each pass, the requests that are decoding come before one that has just taken a slot.
    order = [0, 1, 0, 1, 0, 1, 1, 2, 2, 1, 2, 1, 2, 3, 3]
    for index, token in zip(order, sampled, strict=True):
        logits = next(rows[index])
        assert logits[token] > logits.max() - 0.1


@pytest.mark.parametrize("fits", [True, False])
def test_generate_has_both_engines_in_every_row(command, config, monkeypatch, fits):
    monkeypatch.setattr(generate, "default_budget", lambda _: 10**9 * fits)
    status, out, _ = command("bench", "generate", "--config", config, "--quick", "--json")
    (table,) = json.loads(out)["tables"]
    ours = [row for row in table["rows"] if row["engine"] == "microscale"]
    assert status == 0 and len(ours) == 3 and ("ran in turn" in str(table["notes"])) != fits
    for row in ours:
        peers = [r for r in table["rows"] if r["job"] == row["job"] and r is not row]
        assert row["over_llama_cpp"] == row["tokens_per_s"] / max(r["tokens_per_s"] for r in peers)
