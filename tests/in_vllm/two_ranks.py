"""What each of two ranks runs. Processes that are spawned cannot import a test's own module."""

import os

import pytest
import torch
from running import assert_agrees, started
from tiny_models import blocky

import microscale as mx

TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
CASES = [
    ("llama", "nvfp4_dense", TENSOR),
    ("qwen3_moe", "mxfp6_moe", TENSOR),
    ("qwen3_moe", "nvfp4", EXPERT),
    ("granitemoe", "mxfp8", EXPERT),
    ("gpt_oss", "mxfp4_moe", TENSOR),
    ("gpt_oss", "mxfp4_moe", EXPERT),
]


def on_this_rank(rank, root, ports):
    """Starting two processes takes longer than all the cases, so one pair runs them all."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}

    def joined(folder, options):
        os.environ["MASTER_PORT"] = str(ports.pop())
        return started(folder, distributed_executor_backend="external_launcher", **options)

    for index, (architecture, recipe, options) in enumerate(CASES):
        print("case:", architecture, recipe, options, flush=True)
        torch.manual_seed(100 + index)
        policy = blocky(architecture, head_dim=32)
        with joined(root / f"{index}", options) as llm:
            assert_agrees(llm, mx.load(root / f"{index}"))
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": policy.state_dict()})
            assert_agrees(llm, mx.quantize_model(policy, recipe))
    message = "cut the 96 columns .* into parts of 48, but mxfp4 has blocks of 32.*expert-parallel"
    with pytest.raises(ValueError, match=message), joined(root / "odd", TENSOR):
        pass


class Stage:
    """Extends the worker of each of two pipeline stages."""

    def reload_own_weights(self, folder):
        weights, rank = mx.load(folder).state_dict(), self.rank

        def reload(*left_out):
            own = {k: v for k, v in weights.items() if not any(part in k for part in left_out)}
            self.reload_weights(weights_iterator=own)

        others = [["layers.1.", "model.norm", "lm_head"], ["layers.0."]][rank]
        with pytest.raises(RuntimeError, match=rf"layers\.{rank}\.input_layernorm"):
            reload(*others, "input_layernorm")
        reload(*others)
