"""`rollout.name=vllm rollout.quantization=mxfp8`, by verl's own workers, managers and client."""

import asyncio
import copy

import pytest
import torch
from peers.verl_harness import compose, start, without_ray
from tiny_models import blocky, trained_tokenizer

import microscale as mx

# The last three are what vLLM needs here, to run without its compiled extension.
SETTINGS = [
    "rollout.name=vllm",
    "rollout.dtype=float32",
    "rollout.tensor_model_parallel_size=1",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
    "rollout.enforce_eager=True",
    "rollout.gpu_memory_utilization=0.01",
    "+rollout.engine_kwargs.vllm.kv_cache_memory_bytes=16777216",
]
PROMPT = [5, 6, 7]


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    policy = blocky("qwen3_moe", head_dim=32, tie_word_embeddings=True)
    assert policy.get_memory_footprint() > 1 << 20  # An update takes more than one bucket.
    policy.save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    with without_ray():
        yield policy


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        parameter.mul_(0.75).add_(2**-7)


def test_steps_of_training(policy, tmp_path):
    run = start(compose(tmp_path, *SETTINGS, "rollout.quantization=mxfp8"))
    try:
        for version in (1, 2):
            run.on_workers(lambda worker: step(worker.actor.engine.module)), step(policy)
            run.checkpoints.update_weights(version)
            params = {"temperature": 1.0, "logprobs": True, "max_tokens": 5, "ignore_eos": True}
            reply = asyncio.run(
                run.client.generate("id", prompt_ids=PROMPT, sampling_params=params)
            )

            sampler = mx.quantize_model(copy.deepcopy(policy), "mxfp8")
            with torch.no_grad():
                logits = sampler(torch.tensor([PROMPT + reply.token_ids])).logits[0, 2:-1]
            # verl masks the tokens that the tokenizer lacks.
            expected = logits[:, : len(trained_tokenizer())].log_softmax(-1)
            expected = expected[range(5), reply.token_ids].tolist()
            assert reply.log_probs == pytest.approx(expected, abs=1e-4)
            assert reply.extra_fields["global_steps"] == version
            run.checkpoints.sleep_replicas()
    finally:
        (server,) = run.servers.server_handles
        server.__ray_call__.remote(lambda actor: actor.engine.shutdown()).future.result()


def test_adapters_alone_are_refused_before_vllm_starts(policy, tmp_path):
    lora = ["model.lora_rank=8", "model.target_modules=[q_proj]"]
    with pytest.raises(ValueError, match=r"lora\.merge=True"):
        start(compose(tmp_path, *SETTINGS, "rollout.quantization=mxfp8", *lora))


def test_an_unknown_recipe_is_refused_before_vllm_starts(policy, tmp_path):
    with pytest.raises(ValueError, match="'mxfp9' is neither"):
        start(compose(tmp_path, *SETTINGS, "rollout.quantization=mxfp9"))
