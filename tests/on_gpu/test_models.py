"""Whole models on a real GPU, against transformers' float32 forward pass or the CPU's kernels."""

import copy
import json

import peft
import pytest
import torch
import zoo
from engine.test_families import FAMILIES, TEXT, TOLERANCE, packed, rounded
from engines import assert_decodes_like
from simulated_runs import assert_generates_like
from tiny_models import assert_same_weights, saved_gpt_oss
from transformers.modeling_outputs import CausalLMOutput

import microscale as mx
from microscale import rollout

GPU = "cuda"
pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "error:.*without a CUDA graph", "error:.*decoder"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_gpt_oss(tmp_path_factory.mktemp("floats"))


@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_batches(family):
    def expected(ids):
        return CausalLMOutput(logits=rounded(family)(ids).logits.to(GPU))

    model = packed(family).to(GPU)
    assert "decoder: lean" in mx.summary(model) and "CUDA graphs" in mx.summary(model)
    prompts = [TEXT[first : first + length] for first, length in enumerate([1, 7, 15, 32, 255])]
    assert_decodes_like(model, expected, prompts, 4, TOLERANCE, step_tokens=45)


@pytest.mark.parametrize(
    "options",
    [
        {"top_logprobs": 3, "prompt_logprobs": True, "routed_experts": True},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 2.0}},
        {"temperature": 0.9, "seed": 1, "top_k": 5, "top_p": 0.8, "min_p": 0.05},
        {"kv_cache_format": "mxint8", "tolerance": 0.05},
    ],
    ids=lambda options: next(iter(options)),
)
def test_sampling_options(options):
    model = packed("qwen3_moe")
    assert_generates_like(copy.deepcopy(model).to(GPU), model, **options)


@pytest.mark.parametrize("method", ["nearest", "search", "gptq", "best"])
def test_quantizing_and_saving(method, folder, tmp_path):
    options = {} if method == "nearest" else {"calibration": list(range(3, 131))}
    model = mx.load(folder, "mxfp4_moe", GPU, method=method, **options)
    mx.save(model, tmp_path / "packed")
    on_cpu = mx.load(tmp_path / "packed")
    assert_generates_like(mx.load(tmp_path / "packed", device=GPU), on_cpu)
    assert_same_weights(model.cpu(), on_cpu)


def test_experts_on_the_cpu(folder):
    model = mx.load(folder, "mxfp4_moe", GPU, experts_device="cpu")
    assert_generates_like(model, mx.load(folder, "mxfp4_moe"))


def test_lora_gradients(tmp_path):
    zoo.build("qwen3_moe").save_pretrained(tmp_path)
    gradients = []
    for device in (GPU, "cpu"):
        base = mx.load(tmp_path, "mxfp4_moe")
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(base, config).to(device)
        model(torch.arange(3, 25, device=device).view(2, 11)).logits.square().mean().backward()
        gradients.append({n: p.grad.cpu() for n, p in model.named_parameters() if p.requires_grad})
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_rollout_follows_its_policy():
    policy = zoo.build("qwen3_moe").to(GPU)
    engine = rollout.Engine(policy, "mxfp8", GPU)
    for _ in range(2):
        found = engine.generate([[5, 6, 7], [9]], 4, temperature=0)
        expected = rollout.Engine(policy, "mxfp8", "cpu").generate(
            [[5, 6, 7], [9]], 4, temperature=0
        )
        assert found.token_ids == expected.token_ids
        torch.testing.assert_close(found.logprobs, expected.logprobs, rtol=0, atol=1e-3)
        with torch.no_grad():
            for weight in policy.parameters():
                weight += torch.randn_like(weight) / 20
        engine.release()
        engine.update_weights(policy.named_parameters())


def test_run(folder, command):
    run = ("run", folder, "w5 w6", "--recipe", "mxfp4_moe", "--activation-format", "none")
    found, expected = (command(*run, "--max-new-tokens", 8, "--device", d) for d in (GPU, "cpu"))
    assert found[:2] == expected[:2] and found[0] == 0, found


def test_compare(folder, command, tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{i}" for i in range(3, 70)))
    compare = ("compare", folder, "mxfp4_moe", "--text", tmp_path / "text", "--json", "--device")
    (found,), (expected,) = (json.loads(command(*compare, d)[1]) for d in (GPU, "cpu"))
    assert found["kl"] == pytest.approx(expected["kl"], rel=1e-3)
