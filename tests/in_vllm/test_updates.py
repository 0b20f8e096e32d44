"""Weight updates in real vLLM, against `rollout.Engine` after the same updates."""

import copy
import itertools
import re

import peft
import pytest
import torch
from running import PROMPTS, assert_agrees, error_against, started, vllm_model
from tiny_models import blocky
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading

import microscale as mx
from microscale import rollout
from microscale.tensor import storage

MIXED = mx.Recipe("mxfp6", "mxint8", "mxint8", overrides={"*.k_proj": None, "*.v_proj": "nvfp4"})


def reload(llm, weights):
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})


def reload_folder(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def without(weights, part):
    return {name: values for name, values in dict(weights).items() if part not in name}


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

        for policy in policies:  # Some trainers call nothing but this.
            vllm_model(llm).load_weights(policy.named_parameters())
            engine.update_weights(policy.named_parameters())
            assert_agrees(llm, engine.model)
        if architecture == "gpt_oss":
            for part in ("sinks", "router.weight", "k_proj.bias", "gate_up_proj_bias", "norm"):
                with pytest.raises(ValueError, match=f"lack .*{part}"):
                    reload(llm, without(policy.state_dict(), part))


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

        reload_folder(llm, tmp_path / "third")
        assert_agrees(llm, mx.quantize_model(third, "nvfp4"))

        for message, changes in [
            ("has shape", {"moe_intermediate_size": 128}),
            ("has shape", {"moe_intermediate_size": 32}),
            ("has shape", {"num_attention_heads": 8, "num_key_value_heads": 4}),
            ("has no place", {"num_hidden_layers": 3}),
            ("lacks model.layers.1", {"num_hidden_layers": 1}),
        ]:
            blocky("qwen3_moe", head_dim=32, **changes).save_pretrained(tmp_path / "other")
            with pytest.raises(ValueError, match=f"{message}.*restart vLLM"):
                reload_folder(llm, tmp_path / "other")
        mx.save(mx.quantize_model(first, "mxfp8"), tmp_path / "mxfp8")
        with pytest.raises(ValueError, match="restart it to change formats"):
            reload_folder(llm, tmp_path / "mxfp8")
        assert_agrees(llm, third)  # Nothing has been written.


@pytest.mark.parametrize(("mode", "embeddings"), [("direct", None), ("layerwise", "mxint8")])
def test_a_whole_update_mends_any_that_failed(mode, embeddings, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    # vLLM fuses packed gate and up matrices, and float q, k and v matrices with their biases.
    recipe = mx.Recipe(None, "nvfp4", embeddings, overrides={"*.self_attn.[qkv]_proj": None})
    policies = [blocky("qwen2", head_dim=32, tie_word_embeddings=True) for _ in "ab"]
    old, new = (policy.state_dict() for policy in policies)
    policies[1].save_pretrained(tmp_path / "new")
    before, after = (mx.quantize_model(copy.deepcopy(policy), recipe) for policy in policies)
    mx.save(before, tmp_path / "old")
    some = {name: values for name, values in old.items() if re.search("[qo]_proj|gate_", name)}
    with started(tmp_path / "old") as llm:
        model = vllm_model(llm)

        def refused(weights, message):
            with pytest.raises((ValueError, RuntimeError), match=message):
                reload(llm, weights)

        def abandoned():
            start_reload(model)
            model.load_weights(some)

        def in_buckets():
            start_reload(model)
            for name, values in new.items():
                model.load_weights([(name, buffer := values.clone())])
                buffer.fill_(torch.nan)
            finish_reload(model, llm.model_config, torch.device("cpu"))

        failures = [
            lambda: refused(without(old, "model.norm"), r"model\.norm\.weight"),
            lambda: refused(without(old, "v_proj.bias"), r"lack .*v_proj\.bias"),
            lambda: refused(some | {"unknown": torch.zeros(1)}, "no place"),
            lambda: refused(old | {"lm_head.weight": old["lm_head.weight"].flip(0)}, "they differ"),
            abandoned,
            lambda: model.load_weights(some),
        ]
        repairs = [
            lambda: reload(llm, iter(new.items())),
            lambda: reload_folder(llm, tmp_path / "new"),
            lambda: model.load_weights(new),
            in_buckets,
        ]
        for fail, repair in itertools.product(failures, repairs):
            reload(llm, old)
            fail()
            repair()
            assert_agrees(llm, after)
        refused([], "lack|did not load")

        # verl calls only `load_weights` and the hooks, so vLLM checks nothing.
        model.load_weights(without(old, "model.norm"))
        with pytest.warns(UserWarning, match=r"mixture .* lacks model\.norm\.weight"):
            error_against(llm, before)
        with pytest.raises(ValueError, match=r"lack model\.norm\.weight"):
            process_weights_after_loading(model, llm.model_config, torch.device("cpu"))
        model.load_weights(without(old, "embed_tokens"))
        process_weights_after_loading(model, llm.model_config, torch.device("cpu"))
        assert_agrees(llm, before)


def test_dummy_weights_in_float16(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    policy = blocky("glm4_moe", head_dim=32)  # Its routing bias is a buffer.
    policy.save_pretrained(tmp_path)
    weights, bias = policy.state_dict(), "model.layers.1.mlp.gate.e_score_correction_bias"
    weights[bias].normal_()
    with started(tmp_path, load_format="dummy", dtype="float16") as llm:
        with pytest.raises(ValueError, match=r"lack .*mlp\.gate\.weight"):
            reload(llm, without(weights, "mlp.gate.weight"))
        huge = {"model.norm.weight": weights["model.norm.weight"] * 1e6}
        with pytest.raises(ValueError, match=r"model\.norm\.weight, as float16"):
            reload(llm, weights | huge)
        with (
            pytest.warns(UserWarning, match="lack buffers"),
            pytest.raises(ValueError, match=r"e_score_correction_bias.*only dummy values"),
        ):
            reload(llm, policy.named_parameters())
        with pytest.warns(UserWarning, match="mixture .*e_score_correction_bias"):
            vllm_model(llm).load_weights(policy.named_parameters())
            llm.generate([{"prompt_token_ids": [5]}], SamplingParams(max_tokens=1))
        reload(llm, weights)
        assert torch.equal(vllm_model(llm).state_dict()[bias].half(), weights[bias].half())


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
