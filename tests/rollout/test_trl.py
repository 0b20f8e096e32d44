import inspect
import json
import runpy
from pathlib import Path

import peft
import pytest
import torch
import trl
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from datasets import Dataset
from tiny_models import assert_same_weights, blocky, logits, trained_tokenizer
from trl import GRPOConfig

import microscale as mx
from microscale import rollout
from microscale.rollout.trl import GRPOTrainer


def trainer(folder, architecture="llama", settings=None, packed=None, **options):
    torch.manual_seed(0)
    defaults = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 5}
    defaults |= {"max_steps": 3, "learning_rate": 1e-3, "logging_steps": 1, "save_strategy": "no"}
    config = GRPOConfig(folder, use_cpu=True, bf16=False, **defaults | (settings or {}))
    return GRPOTrainer(
        mx.quantize_model(blocky(architecture), packed) if packed else blocky(architecture),
        lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
        config,
        Dataset.from_dict({"prompt": ["def a", "return", "if not", "12345"] * 2}),
        processing_class=trained_tokenizer(),
        **options,
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    ("method", "leading"),
    [
        ("_generate_single_turn", ["prompt_ids", "images"]),
        ("_compute_loss", ["model", "inputs"]),
        ("_get_per_token_logps_and_entropies", []),
    ],
)
def test_the_private_methods_that_we_override_have_not_moved(method, leading):
    source = inspect.getsource(trl.GRPOTrainer)
    assert f"self.{method}" in source, f"TRL no longer calls {method}; update rollout/trl.py"
    assert "self._metrics[" in source, "TRL no longer logs through _metrics; update rollout/trl.py"
    names = list(inspect.signature(getattr(trl.GRPOTrainer, method)).parameters)
    assert names[1 : 1 + len(leading)] == leading, f"TRL has changed the arguments of {method}"


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_each_step_samples_from_that_steps_weights(architecture, tmp_path):
    settings = {"temperature": 0.8, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
    run = trainer(tmp_path, architecture, settings, quantization="mxfp4", straight_through=True)
    run.train()
    assert run.engine.version == len(logged(run, "rollout/sync_seconds")) == 3
    assert max(logged(run, "rollout/k3_kl")) < 1e-8 < min(logged(run, "grad_norm"))
    assert not any(module._forward_pre_hooks for module in run.model.modules())


def test_the_correction_weights_the_gradient(tmp_path):
    def first_gradient(**settings):
        settings |= {"max_steps": 1, "vllm_importance_sampling_mode": "token_truncate"}
        run = trainer(tmp_path, settings=settings, quantization="mxfp4")
        run.train()
        assert logged(run, "rollout/k3_kl")[0] > 1e-3
        return logged(run, "grad_norm")[0]

    # Every ratio is above this bound, so every token's weight is the bound itself.
    with pytest.warns(match="discards most of the gradient"):
        corrected = first_gradient(vllm_importance_sampling_clip_max=0.01)
    plain = first_gradient(vllm_importance_sampling_correction=False)
    assert corrected == pytest.approx(0.01 * plain, rel=1e-3)


def test_adapters_reach_the_sampler(tmp_path):
    run = trainer(tmp_path, peft_config=peft.LoraConfig(r=2, target_modules=["v_proj"]))
    start = rollout.Engine(run.model).model
    run.train()
    with pytest.raises(AssertionError):
        assert_same_weights(run.engine.model, start)


def test_adapters_over_packed_weights_sample_as_they_train(tmp_path):
    options = {"packed": "mxfp4", "peft_config": peft.LoraConfig(r=2, target_modules=["v_proj"])}
    with pytest.raises(ValueError, match="the recipe that the policy was loaded with"):
        trainer(tmp_path, **options)
    run = trainer(tmp_path, "qwen3_moe", {"learning_rate": 0.05}, quantization="mxfp4", **options)
    run.train()
    assert len(logged(run, "rollout/k3_kl")) == 3 and max(logged(run, "rollout/k3_kl")) < 1e-9
    with run.model.disable_adapter():
        assert (logits(run.engine.model) - logits(run.model.eval())).abs().max() > 0.1


@pytest.mark.parametrize("sharding", ["FSDP1", "ZeRO-3"])
def test_flat_shards_are_refused(sharding, tmp_path, monkeypatch):
    """accelerate sets these plug-ins only on accelerators, so they are added afterwards."""
    construct = trl.GRPOTrainer.__init__

    def sharded(self, *arguments, **options):
        construct(self, *arguments, **options)
        if sharding == "FSDP1":
            name, plugin = "fsdp_plugin", FullyShardedDataParallelPlugin(fsdp_version=1)
        else:
            name, plugin = "deepspeed_plugin", DeepSpeedPlugin(zero_stage=3)
        held = property(lambda state: plugin)
        monkeypatch.setattr(type(self.accelerator.state), name, held, raising=False)

    monkeypatch.setattr(trl.GRPOTrainer, "__init__", sharded)
    with pytest.raises(ValueError, match=f"cannot gather {sharding}"):
        trainer(tmp_path)


def test_a_setting_that_the_sampler_would_ignore_is_refused(tmp_path):
    with pytest.raises(ValueError, match="repetition_penalty"):
        trainer(tmp_path, settings={"repetition_penalty": 1.2})


def test_the_example(tmp_path, capsys):
    blocky("llama").save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    example = runpy.run_path(Path(__file__).parents[2] / "examples/grpo.py")
    assert example["right_sum"]([" 12.", "1 + 11 = 12", "none"], [12] * 3) == [1, 0, 0]
    assert example["number_alone"]([" 12.\nNext", " It is 12"]) == [1, 0]
    example["main"](steps=2, model=str(tmp_path), log=tmp_path / "log.json")
    assert "mean reward" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "log.json").read_text())) == 2
