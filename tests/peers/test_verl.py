"""The plug-in, driven by verl's own workers, managers and client. Only Ray's transport is not."""

import asyncio
import copy
import os
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from peers.verl_harness import compose, start, without_ray
from tiny_models import blocky, trained_tokenizer
from transformers import Qwen3MoeForCausalLM

# isort: split
import verl
from verl.trainer.ppo.rollout_corr_helper import (
    compute_offpolicy_metrics,
    compute_rollout_correction_weights,
)
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.utils import ensure_async_iterator

import microscale as mx
from microscale import rollout
from microscale.rollout.verl import wants_dither

OURS = ("rollout.name=microscale", "rollout.quantization=mxfp8")
EXACT = ("rollout.dtype=float32", "rollout.response_length=6")
ONE_WORKER = "rollout.tensor_model_parallel_size=1"
GREEDY = {"temperature": 0, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}
PROMPTS = [[5, 6, 7], [9], [5, 6, 7], [9]]


@pytest.fixture(autouse=True)
def transport():
    with without_ray():
        yield


@pytest.fixture
def policy(tmp_path):
    return saved(blocky("qwen3_moe", tie_word_embeddings=True), tmp_path)


@pytest.fixture
def launch(policy, tmp_path):
    def launched(*overrides):
        run = start(compose(tmp_path, *OURS, *EXACT, ONE_WORKER, *overrides))
        run.checkpoints.update_weights(0)
        return run

    return launched


def saved(model, folder):
    model.save_pretrained(folder)
    trained_tokenizer().save_pretrained(folder)
    return model


@torch.no_grad()
def step(model):
    """Acts on each value alone, so that shards and a whole model take the same step."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.mul_(0.75).add_(2**-7)


def train(run):
    run.on_workers(lambda worker: step(worker.actor.engine.module))


def request(run, prompt, **params):
    params = GREEDY | {"ignore_eos": True} | params
    return run.client.generate(os.urandom(8).hex(), prompt_ids=prompt, sampling_params=params)


def ask(run, prompts=PROMPTS, **params):
    async def together():
        return await asyncio.gather(*(request(run, prompt, **params) for prompt in prompts))

    return asyncio.run(together())


@torch.no_grad()
def scores(model, prompt, reply):
    return model(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1].float()


def chosen(logits, reply):
    return logits.log_softmax(-1)[range(len(logits)), reply.token_ids].tolist()


def assert_samples_from(run, model, version, tolerance=1e-4):
    for prompt, reply in zip(PROMPTS, ask(run, max_tokens=5), strict=True):
        expected = chosen(scores(model, prompt, reply), reply)
        assert len(expected) == 5 and reply.log_probs == pytest.approx(expected, abs=tolerance)
        assert (reply.stop_reason, reply.extra_fields["global_steps"]) == ("completed", version)


def quantized(model):
    return mx.quantize_model(copy.deepcopy(model), "mxfp8")


def held_bytes(worker):
    model = worker.rollout.engine._model
    return sum(t.untyped_storage().nbytes() for t in (*model.parameters(), *model.buffers()))


def record_batches(worker):
    engine, worker.batches = worker.rollout.engine, []
    generate = engine.generate
    engine.generate = lambda prompts, **options: (
        worker.batches.append(prompts) or generate(prompts, **options)
    )


@pytest.mark.parametrize(
    "overrides", [(), ("actor.strategy=fsdp2", *EXACT)], ids=["default", "fsdp2"]
)
def test_training_on_two_ranks(overrides, policy, tmp_path):
    """verl's default is FSDP1 in float32, and a bfloat16 replica of two workers.

    Each is a new process, in which verl must find the plug-in by its entry point.
    """
    run = start(compose(tmp_path, *OURS, *overrides))
    shard = run.on_workers(
        lambda worker: sum(
            getattr(p, "to_local", p.detach)().numel()
            for p in worker.actor.engine.module.parameters()
        )
    )
    assert len(shard) == 2 and max(shard) < 0.51 * policy.num_parameters()
    run.on_workers(record_batches)
    for version in (1, 2):
        assert max(run.on_workers(held_bytes)) < 1000
        with pytest.raises(RuntimeError, match="released"):
            ask(run, [[5]])
        train(run), step(policy)
        run.checkpoints.update_weights(version)
        assert min(run.on_workers(held_bytes)) > 400_000
        assert_samples_from(run, quantized(policy), version, 1e-4 if overrides else 0.05)
        assert all(run.on_workers(lambda worker: worker.batches))
        run.checkpoints.sleep_replicas()
        run.checkpoints.wake_up_replicas()
    run.checkpoints.update_weights(3)
    # The two workers do not repeat each other's samples.
    samples = ask(run, [[5]] * 8, temperature=1.0, max_tokens=6)
    assert len({tuple(reply.token_ids) for reply in samples}) == 8


def test_batches_routing_and_limits(launch, policy):
    run = launch("rollout.max_num_seqs=3", "rollout.enable_rollout_routing_replay=True")
    run.on_workers(record_batches)
    limits = [6, 6, 2, 6] * 2

    async def together():
        await run.checkpoints.abort_replicas()  # Every request then waits before the first batch.
        pairs = zip(PROMPTS * 2, limits, strict=True)
        replies = asyncio.gather(*(request(run, p, max_tokens=n) for p, n in pairs))
        await asyncio.sleep(0.1)
        await run.checkpoints.resume_generation_replicas()
        return await replies

    fresh = quantized(policy)
    for prompt, limit, reply in zip(PROMPTS * 2, limits, asyncio.run(together()), strict=True):
        expected = mx.generate(fresh, [prompt], limit, 0.0, [], routed_experts=True)
        assert reply.token_ids == expected.token_ids[0]
        assert reply.routed_experts.tolist() == expected.routed_experts[0].tolist()
    (sizes,) = run.on_workers(lambda worker: list(map(len, worker.batches)))
    assert (sum(sizes), max(sizes)) == (8, 3)


def test_without_free_cache_engine_the_weights_stay(launch, policy):
    run = launch("rollout.free_cache_engine=False")
    run.checkpoints.sleep_replicas()
    assert_samples_from(run, quantized(policy), 0)


@pytest.mark.parametrize("mode", [None, "raw_logprobs"])
def test_logprobs_mode(mode, launch, policy):
    run = launch(*[f"rollout.logprobs_mode={mode}"] * bool(mode))
    (reply,) = ask(run, [[5, 6]], temperature=0.5, top_k=4)
    logits = scores(quantized(policy), [5, 6], reply)
    if mode is None:
        logits = logits.masked_fill(logits < logits.topk(4).values[:, -1:], -torch.inf) / 0.5
    assert len(logits) == 6 and reply.log_probs == pytest.approx(chosen(logits, reply), abs=1e-4)


def test_fused_kernels_patch_the_trainer_but_not_the_sampler(launch, policy, monkeypatch):
    stock = Qwen3MoeForCausalLM.forward
    monkeypatch.setattr(Qwen3MoeForCausalLM, "forward", stock)  # This undoes verl's patch at exit.
    expected = mx.generate(quantized(policy), PROMPTS, 6, 0.0, [])
    run = launch("model.use_fused_kernels=True")
    for reply, ids, logprobs in zip(ask(run), expected.token_ids, expected.logprobs, strict=True):
        assert reply.token_ids == ids and reply.log_probs == pytest.approx(logprobs, abs=1e-4)
    (summary,) = run.on_workers(lambda worker: str(mx.summary(worker.rollout.engine.model)))
    assert summary.endswith("lean, native")
    assert Qwen3MoeForCausalLM.forward.__module__.startswith("verl.")


@pytest.mark.parametrize(
    "overrides",
    [(), ("actor.strategy=fsdp2", "rollout.load_format=safetensors")],
    ids=["base sent", "base loaded"],
)
def test_adapters_alone_are_synced(overrides, tmp_path):
    saved(blocky("llama"), tmp_path)
    lora = ("model.lora_rank=4", "model.lora_alpha=12")
    run = start(compose(tmp_path, *OURS, *EXACT, ONE_WORKER, *lora, *overrides))
    with pytest.raises(RuntimeError, match="adapters have not come"):
        ask(run, [[5]])
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    twin = peft.get_peft_model(mx.load(tmp_path, "mxfp8"), config)
    for version in (1, 2):
        train(run)
        run.checkpoints.update_weights(version)
        (factors,) = run.on_workers(
            lambda worker: dict(worker.actor.engine.get_per_tensor_param(base_sync_done=True)[0])
        )
        peft.set_peft_model_state_dict(twin, factors)
        assert_samples_from(run, twin, version)
        with twin.disable_adapter(), pytest.raises(AssertionError):
            assert_samples_from(run, twin, version)
        run.checkpoints.sleep_replicas()


def test_dither_follows_the_checkpoint(policy, tmp_path, recwarn):
    def wanted(*overrides):
        config = compose(tmp_path, *OURS, *overrides).actor_rollout_ref
        return wants_dither(omega_conf_to_dataclass(config.rollout), config.model)

    setting = "+rollout.engine_kwargs.microscale"
    assert not wanted() and wanted(f"{setting}.dither=True")
    with pytest.raises(ValueError, match="takes only"):
        wanted(f"{setting}.diter=True")
    saved(policy.bfloat16(), tmp_path)
    for overrides, has_ties in (((), False), ((f"{setting}.dither=False",), True)):
        start(compose(tmp_path, *OURS, ONE_WORKER, *overrides)).checkpoints.update_weights(0)
        assert any("call rollout.dither" in str(w.message) for w in recwarn) == has_ties


def test_aborting_and_resuming(launch):
    run = launch()

    async def steps():
        await run.checkpoints.abort_replicas()
        early = asyncio.create_task(request(run, [5]))
        assert not (await asyncio.wait([early], timeout=0.2))[0]
        await run.checkpoints.abort_replicas()
        assert (await early).stop_reason == "aborted"
        late = asyncio.create_task(request(run, [5]))
        await run.checkpoints.resume_generation_replicas()
        assert (await late).stop_reason == "completed"
        await run.checkpoints.abort_replicas(reject_request=True)
        assert (await request(run, [5])).stop_reason == "aborted"

    asyncio.run(steps())


def test_weights_from_another_process_come_as_an_async_stream(launch, policy):
    """The engines that send such a stream need accelerators, so this relays the trainer's own."""
    run = launch()
    train(run), step(policy)

    def relay(worker):
        pairs = ensure_async_iterator(worker.actor.engine.get_per_tensor_param()[0])
        update = worker.rollout.update_weights(pairs, global_steps=7, wire_format="named_tensors")
        with ThreadPoolExecutor() as pool:  # The worker's own loop is busy with this call.
            pool.submit(asyncio.run, update).result()

    run.on_workers(relay)
    assert_samples_from(run, quantized(policy), 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.quantization=null"], "quantization"),
        (["rollout.logprobs_mode=raw_logits"], "logprobs_mode"),
        (["model.lora.rank=4"], r"lora\.merge"),
        (["model.lora_rank=4", "rollout.checkpoint_engine.backend=nccl"], r"lora\.merge"),
    ],
)
def test_settings_that_are_refused(overrides, message, launch):
    with pytest.raises(ValueError, match=message):
        launch(*overrides)


def test_a_bad_request_fails_alone(launch):
    run = launch()

    async def together():
        bad = request(run, [10**6]), request(run, [5], repetition_penalty=1.1)
        return await asyncio.gather(request(run, [5]), *bad, return_exceptions=True)

    good, *bad = asyncio.run(together())
    assert good.token_ids and [type(error) for error in bad] == [ValueError] * 2


@pytest.mark.parametrize("version", ["0.8.2", "0.10.0"])
def test_another_version_of_verl_is_refused(version, launch, tmp_path, monkeypatch):
    monkeypatch.setattr(verl, "__version__", version)
    with pytest.raises(RuntimeError, match=rf"verl is {version}, but .* needs 0\.9"):
        launch()
    with pytest.raises(RuntimeError, match="verl is"):  # Here the replicas have their own workers.
        LLMServerManager.create(config=compose(tmp_path, *OURS, "rollout.nnodes=1"))


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_metrics_and_weights_are_verls(level):
    train = -3 * torch.rand(6, 9)
    sampled, mask = train + 0.5 * torch.randn(6, 9), (torch.arange(9) < torch.arange(2, 8)[:, None])
    sampled[:2] += torch.tensor([[2.0], [-2.0]])
    weights, expected = compute_rollout_correction_weights(
        train - sampled, mask.float(), level, 2.0
    )
    torch.testing.assert_close(
        rollout.importance_weights(train, sampled, mask, level=level), weights
    )
    if level == "token":
        expected |= compute_offpolicy_metrics(train, sampled, mask.float())
        figures = rollout.mismatch(train, sampled, mask)
        assert {name for name in expected if name.startswith("rollout_is_")} <= figures.keys()
        assert figures["rollout_is_seq_fraction_high"] and figures["rollout_is_seq_fraction_low"]
        assert figures == pytest.approx({name: expected[name] for name in figures}, rel=1e-4)
