"""The plug-in on two ranks over gloo, and behind `vllm serve`."""

import os
import subprocess
import sys
import time

import httpx
import openai
import pytest
import torch
from running import free_port
from tiny_models import blocky, trained_tokenizer
from two_ranks import CASES, on_this_rank

import microscale as mx


def test_tensor_and_expert_parallelism(tmp_path):
    for index, (architecture, recipe, _) in enumerate(CASES):
        mx.save(mx.quantize_model(blocky(architecture, head_dim=32), recipe), tmp_path / f"{index}")
    mx.save(
        mx.quantize_model(blocky("granitemoe", intermediate_size=96), "mxfp4"), tmp_path / "odd"
    )
    ports = [free_port() for _ in range(len(CASES) + 1)]
    torch.multiprocessing.spawn(on_this_rank, (tmp_path, ports), nprocs=2)


def test_vllm_serve_on_two_pipeline_stages(tmp_path):
    blocky("qwen3_moe", head_dim=32).save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    blocky("qwen3_moe", head_dim=32).save_pretrained(new := tmp_path / "new")
    trained_tokenizer().save_pretrained(new)
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path]
    command += ["--quantization", "microscale"]
    command += ["--additional-config", '{"microscale": {"recipe": "mxfp4_moe"}}']
    command += [
        "--host=127.0.0.1",
        f"--port={port}",
        "--pipeline-parallel-size=2",
        "--dtype=float32",
    ]
    command += ["--distributed-executor-backend=mp", "--enforce-eager", "--max-model-len=48"]
    command += ["--kv-cache-memory-bytes=16777216", "--gpu-memory-utilization=0.01"]
    command += ["--worker-extension-cls=two_ranks.Stage", "--no-enable-prefix-caching"]
    settings = {"TORCHDYNAMO_DISABLE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    server = subprocess.Popen(command, env=os.environ | settings)
    try:
        wait_until_ready(server, f"http://127.0.0.1:{port}/health")
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        chat = [{"role": "user", "content": "import json"}]
        request = {"messages": chat, "max_tokens": 6, "temperature": 0, "logprobs": True}
        (before,) = client.chat.completions.create(model=str(tmp_path), **request).choices
        call = {"method": "reload_own_weights", "args": [str(new)]}
        url = f"http://127.0.0.1:{port}/collective_rpc"
        httpx.post(url, json=call, timeout=120).raise_for_status()
        (after,) = client.chat.completions.create(model=str(tmp_path), **request).choices
    finally:
        server.terminate()
        server.wait(120)
    for choice, folder in ((before, tmp_path), (after, new)):
        expected = mx.generate(mx.load(folder, "mxfp4_moe"), [chat], 6)
        # vLLM holds back the bytes of a character that is not finished.
        assert choice.message.content.rstrip("\ufffd") == expected.texts[0].rstrip("\ufffd")
        found = [token.logprob for token in choice.logprobs.content]
        assert found == pytest.approx(expected.logprobs[0], abs=1e-4)


def wait_until_ready(server, url):
    deadline = time.monotonic() + 900
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return httpx.get(url).raise_for_status()
        except httpx.TransportError:
            time.sleep(0.5)
    raise AssertionError("the server did not start")
