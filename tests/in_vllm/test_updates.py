"""Weight updates in real vLLM, against `rollout.Engine` after the same updates."""

import peft
import pytest
import torch
from running import PROMPTS, assert_agrees, error_against, started, vllm_model
from tiny_models import blocky
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

import microscale as mx
from microscale import rollout
from microscale.tensor import storage

MIXED = mx.Recipe("mxfp6", "mxint8", "mxint8", overrides={"*.k_proj": None, "*.v_proj": "nvfp4"})


def reload(llm, weights):
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})


def memory(llm):
    """Returns every tensor that the plug-in keeps on the device."""
    methods = [getattr(layer, "quant_method", None) for layer in vllm_model(llm).modules()]
    weights = [shard.weight for method in methods for shard in getattr(method, "_shards", ())]
    parts = [part for w in weights for part in ([w] if torch.is_tensor(w) else storage(w)[2:5])]
    parts += [getattr(m, name, None) for m in methods for name in ("_order", "_gate_up_bias")]
    return [part for part in parts if part is not None]


def addresses(llm):
    return [part.data_ptr() for part in memory(llm)]


def assert_samples_as(llm, engine):
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
    replies = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], params, use_tqdm=False)
    expected = engine.generate(PROMPTS, 4, stop_token_ids=[])
    for reply, ids, logprobs in zip(replies, expected.token_ids, expected.logprobs, strict=True):
        assert list(reply.outputs[0].token_ids) == ids
        steps = zip(reply.outputs[0].logprobs, ids, strict=True)
        found = [step[token].logprob for step, token in steps]
        assert found == pytest.approx(logprobs, abs=1e-4)
    assert_agrees(llm, engine.model)


@pytest.mark.parametrize(
    ("architecture", "recipe", "mode", "sent"),
    [
        ("llama", "nvfp4", "direct", ["floats", "quantized"]),
        ("qwen3_moe", "mxfp8", "direct", ["floats", "floats", "quantized", "quantized"]),
        ("granitemoe", "mxfp4", "layerwise", ["quantized", "floats"]),
        ("gpt_oss", MIXED, "layerwise", ["floats", "floats"]),
    ],
)
def test_updates_in_place(architecture, recipe, mode, sent, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    mx.save(mx.quantize_model(blocky(architecture, head_dim=32), recipe), tmp_path)
    engine = rollout.Engine(tmp_path, recipe)
    policies = [blocky(architecture, head_dim=32) for _ in sent]  # vLLM resets the seed.
    with started(tmp_path) as llm:
        before = addresses(llm)
        for kind, policy in zip(sent, policies, strict=True):
            weights = policy.state_dict().items()
            if kind == "quantized":
                weights = list(rollout.quantize_weights(weights, policy.config, recipe))
            engine.update_weights(weights)
            assert error_against(llm, engine.model) > 0.1
            for part in memory(llm):  # On a GPU, vLLM's deepest sleep discards all this.
                part.zero_()
            reload(llm, weights)
            assert_samples_as(llm, engine)
        assert before and addresses(llm) == before


def test_buckets_mistakes_and_new_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")  # vLLM checks less in this mode.
    first, second, third = (blocky("qwen3_moe", head_dim=32) for _ in range(3))
    first.save_pretrained(tmp_path / "first")
    third.save_pretrained(tmp_path / "third")
    weights = list(second.state_dict().items())
    with started(tmp_path / "first", {"recipe": "nvfp4"}) as llm:
        with pytest.raises(ValueError, match=r"lack .*o_proj"):
            reload(llm, [pair for pair in weights if "1.self_attn.o_proj" not in pair[0]])
        with pytest.raises(ValueError, match="NaN"):
            reload(llm, [(name, values * torch.nan) for name, values in weights[1:]])

        # A sender reuses its buffer as soon as each call returns.
        model = vllm_model(llm)
        start_reload(model)
        for name, values in reversed(weights):
            model.load_weights([(name, buffer := values.clone())])
            buffer.fill_(torch.nan)
        finish_reload(model, llm.model_config, torch.device("cpu"))
        assert_agrees(llm, mx.quantize_model(second, "nvfp4"))

        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "third")})
        assert_agrees(llm, mx.quantize_model(third, "nvfp4"))


def test_vllms_own_lora_over_packed_weights(tmp_path):
    mx.save(mx.quantize_model(blocky("qwen3", head_dim=32), "mxfp4"), tmp_path / "base")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    policy = peft.get_peft_model(mx.load(tmp_path / "base"), config)
    policy.save_pretrained(tmp_path / "adapter")
    with started(tmp_path / "base", enable_lora=True, lora_dtype="bfloat16") as llm:
        adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        assert error_against(llm, policy) > 1
        # vLLM has only 16-bit adapters.
        assert error_against(llm, policy, lora_request=adapter) < 0.03
