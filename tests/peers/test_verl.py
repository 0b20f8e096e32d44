"""The plug-in against verl's own classes, configuration and registries. Ray is never started:
plain objects stand in for its actors' handles."""

import asyncio
import copy
import functools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import torch
import verl
from omegaconf import OmegaConf
from tiny_models import blocky, trained_tokenizer
from verl.trainer.ppo.rollout_corr_helper import (
    compute_offpolicy_metrics,
    compute_rollout_correction_weights,
)
from verl.workers.config import HFModelConfig
from verl.workers.rollout.base import BaseRollout, get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class

import microscale as mx
from microscale import rollout

GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}


class Handle:
    """`handle.method.remote(...)`, in this process."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.actor, name))


class Worker:
    def __init__(self):
        self.batches = []

    async def __ray_call__(self, function, prompts, *arguments, **options):
        self.batches.append(prompts)
        return function(self, prompts, *arguments, **options)


def rollout_config(*overrides):
    path = Path(verl.__file__).parent / "trainer/config/_generated_ppo_trainer.yaml"
    settings = ["name=microscale", "quantization=mxfp8", "dtype=float32", "response_length=6"]
    given = [f"actor_rollout_ref.rollout.{setting}" for setting in (*settings, *overrides)]
    return OmegaConf.merge(OmegaConf.load(path), OmegaConf.from_dotlist(given))


@pytest.fixture
def launch(tmp_path, monkeypatch):
    blocky("qwen3_moe").save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    real_remote = ray.remote
    # verl says "cuda" even where there is none.
    monkeypatch.setattr("microscale.rollout.verl.adapter.get_device_name", lambda: "cpu")

    def remote(actor):
        def options(**options):
            real_remote(actor).options(**options)  # Ray checks the class and these, and no more
            return SimpleNamespace(remote=lambda *arguments: Handle(actor(*arguments)))

        return SimpleNamespace(options=options)

    async def launched(*overrides, **model_settings):
        config = rollout_config(*overrides).actor_rollout_ref.rollout
        model = HFModelConfig(path=str(tmp_path), **model_settings)
        adapter = get_rollout_class(config.name, config.mode)(config, model, device_mesh=None)
        replica = get_rollout_replica_class(config.name)(0, config, model)
        with monkeypatch.context() as patch:
            patch.setattr(ray, "remote", remote)
            await replica.init_hybrid(SimpleNamespace(workers=[Handle(Worker()) for _ in "ab"]))
        return adapter, replica

    yield launched
    assert not ray.is_initialized()


def ask(replica, prompt, **params):
    return replica.server_handle.generate.remote(
        request_id="r", prompt_ids=prompt, sampling_params=GREEDY | params, image_data=None
    )


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def test_importing_verl_finds_the_plug_in():
    code = "import verl.workers.rollout.base as b; print(b.get_rollout_class('microscale'))"
    assert "microscale.rollout.verl" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )


@in_a_loop
async def test_the_private_names_that_we_set_have_not_moved(launch):
    _, replica = await launch()
    remedy = "verl has renamed a private attribute; update rollout/verl/__init__.py"
    assert replica.server_handle is replica.servers[0], remedy
    assert str(replica.server_address).startswith("microscale-"), remedy


@in_a_loop
async def test_a_step_of_training(launch):
    adapter, replica = await launch("enable_rollout_routing_replay=True")
    assert isinstance(adapter, BaseRollout) and adapter.is_leader_rank

    async def from_another_process(named):
        for pair in named:
            yield pair

    prompts, limits = [[5, 6, 7], [9], [5, 6, 7], [9]], [6, 6, 2, 6]
    for step, carry in enumerate((iter, from_another_process), 1):
        policy = blocky("qwen3_moe")
        await replica.sleep()
        await adapter.resume(tags=["weights"])
        await adapter.update_weights(carry(policy.named_parameters()), global_steps=step)
        await replica.wake_up()
        replies = await asyncio.gather(
            *(ask(replica, p, max_tokens=n) for p, n in zip(prompts, limits, strict=True))
        )
        fresh = mx.quantize_model(copy.deepcopy(policy), "mxfp8")
        for prompt, limit, reply in zip(prompts, limits, replies, strict=True):
            expected = mx.generate(fresh, [prompt], limit, routed_experts=True)
            assert reply.token_ids == expected.token_ids[0]
            assert reply.log_probs == pytest.approx(expected.logprobs[0], abs=1e-4)
            assert reply.routed_experts.tolist() == expected.routed_experts[0].tolist()
            assert (reply.stop_reason, reply.extra_fields["global_steps"]) == ("completed", step)
    assert [worker.actor.batches[-1] for worker in replica.workers] == [[[5, 6, 7]] * 2, [[9]] * 2]


@in_a_loop
async def test_workers_do_not_repeat_each_others_samples(launch):
    _, replica = await launch()
    requests = (ask(replica, [5], temperature=1.0, ignore_eos=True) for _ in range(8))
    samples = {tuple(reply.token_ids) for reply in await asyncio.gather(*requests)}
    assert len(samples) == 8 and {len(sample) for sample in samples} == {6}


@in_a_loop
async def test_aborting_and_resuming(launch):
    _, replica = await launch()
    early = asyncio.create_task(ask(replica, [5]))
    await asyncio.sleep(0)
    await replica.abort_all_requests()
    assert (await early).stop_reason == "aborted"
    late = asyncio.create_task(ask(replica, [5]))
    assert not (await asyncio.wait([late], timeout=0.1))[0]
    await replica.resume_generation()
    assert (await late).stop_reason == "completed"
    await replica.abort_all_requests(reject_request=True)
    assert (await ask(replica, [5])).stop_reason == "aborted"


@in_a_loop
async def test_what_is_refused(launch):
    with pytest.raises(ValueError, match="quantization"):
        await launch("quantization=null")
    with pytest.raises(ValueError, match=r"lora\.merge"):
        await launch(lora_rank=8)
    adapter, replica = await launch()
    requests = ask(replica, [5]), ask(replica, [10**6]), ask(replica, [5], repetition_penalty=1.1)
    good, *bad = await asyncio.gather(*requests, return_exceptions=True)
    assert good.token_ids and [type(error) for error in bad] == [ValueError] * 2
    with pytest.raises(ValueError, match="delta_flush"):
        await adapter.update_weights([], wire_format="delta_flush")
    with pytest.raises(ValueError, match="lack"):
        await adapter.update_weights([])
    with pytest.raises(RuntimeError, match="mixture"):
        await ask(replica, [5])


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_metrics_and_weights_are_verls(level):
    train = -3 * torch.rand(6, 9)
    sampled, mask = train + 0.5 * torch.randn(6, 9), (torch.arange(9) < torch.arange(2, 8)[:, None])
    weights, expected = compute_rollout_correction_weights(
        train - sampled, mask.float(), level, 2.0
    )
    torch.testing.assert_close(
        rollout.importance_weights(train, sampled, mask, level=level), weights
    )
    if level == "token":
        expected |= compute_offpolicy_metrics(train, sampled, mask.float())
        figures = rollout.mismatch(train, sampled, mask)
        assert figures == pytest.approx({name: expected[name] for name in figures}, rel=1e-4)
