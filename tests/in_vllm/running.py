"""Starts real vLLM in this process, and compares what it computes with a transformers model."""

import contextlib
import socket
from unittest import mock

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

PROMPTS = [list(range(3, 14)), [447, 5, 300, 9, 0, 77]]
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 1 << 24,
    "max_model_len": 48,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    "gpu_memory_utilization": 0.01,
}


@contextlib.contextmanager
def started(folder, settings=None, **options):
    """`settings` are the plug-in's, and `options` vLLM's."""
    additional = {"microscale": settings} if settings else {}
    options = SMALL | {"quantization": "microscale", "additional_config": additional} | options
    # vLLM would otherwise compile its log-probabilities, and spend most of a start in `gc`.
    stance = "force_eager" if options["enforce_eager"] else "default"
    with torch.compiler.set_stance(stance), mock.patch("gc.collect"):
        try:
            llm = LLM(str(folder), **options)
            try:
                yield llm
            finally:
                llm.llm_engine.engine_core.shutdown()
        finally:
            destroy_model_parallel()
            destroy_distributed_environment()


def vllm_model(llm):
    return llm.apply_model(lambda model: model)[0]


def error_against(llm, model, **options):
    """The largest error in any token's log-probability, over prefill and four steps of decode."""
    params = SamplingParams(
        temperature=0, max_tokens=4, ignore_eos=True, logprobs=-1, prompt_logprobs=-1
    )
    errors = []
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    for reply in llm.generate(prompts, params, use_tqdm=False, **options):
        steps = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        found = torch.tensor([[step[token].logprob for token in sorted(step)] for step in steps])
        ids = torch.tensor([[*reply.prompt_token_ids, *reply.outputs[0].token_ids]])
        with torch.no_grad():
            expected = model(ids).logits[0, :-1].float().log_softmax(-1)
        errors.append((found - expected).abs().max())
    return torch.stack(errors).max().item()


def assert_agrees(llm, model):
    assert error_against(llm, model) == pytest.approx(0, abs=1e-4)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
