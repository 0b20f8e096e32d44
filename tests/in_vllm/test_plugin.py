"""`--quantization microscale` in real vLLM, against `mx.load` of the same folder."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import vllm
from running import assert_agrees, error_against, started, vllm_model
from tiny_models import blocky, tiny

import microscale as mx

RECIPES = ["mxfp4", "mxfp6", "mxfp8", "nvfp4", "mxfp4_moe"]
# vLLM runs Llama through its Transformers backend, and the others by code of its own.
ARCHITECTURES = ["llama", "qwen3_moe", "granitemoe", "gpt_oss"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_saved_folders(architecture, recipe, tmp_path):
    if architecture == "llama":  # It has no experts, and `_dense` packs the same layers.
        recipe = recipe.replace("_moe", "_dense")
    mx.save(mx.quantize_model(blocky(architecture, head_dim=32), recipe), tmp_path)
    with started(tmp_path) as llm:
        assert_agrees(llm, mx.load(tmp_path))


MIXED = {"*.0.*q_proj": "mxfp6_e3m2", "*.k_proj": None, "*.1.mlp.experts": None, "*.o_proj": None}
UNUSUAL = {
    "several formats in a fused layer": (
        "qwen2_moe",
        mx.Recipe("fp4_g32", "nvfp4", overrides=MIXED),
    ),
    "the published layout of gpt-oss": ("gpt_oss", mx.Recipe(experts="mxfp4")),
    "experts in the Transformers backend": ("olmoe", mx.Recipe("int4_g32", "fp8_b128", "mxfp4")),
    "widths that end inside a block": ("mixtral", mx.Recipe("fp8_b128", "mxfp8_e5m2", "nvfp4")),
}


@pytest.mark.parametrize(("architecture", "recipe"), UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_folders(architecture, recipe, tmp_path):
    is_odd = architecture == "mixtral"
    model = tiny(architecture, vocab_size=451, head_dim=32) if is_odd else blocky(architecture)
    model = blocky(architecture, head_dim=32) if architecture == "gpt_oss" else model
    mx.save(mx.quantize_model(model, recipe), tmp_path)
    with started(tmp_path) as llm:
        assert_agrees(llm, mx.load(tmp_path))


def test_a_float_model_is_quantized_on_load_and_held_once(tmp_path):
    blocky("granitemoe").save_pretrained(tmp_path)
    with started(tmp_path, {"recipe": "mxfp4_moe"}) as llm:
        assert_agrees(llm, mx.load(tmp_path, "mxfp4_moe"))
        assert error_against(llm, mx.load(tmp_path)) > 0.1
        model = vllm_model(llm)
        matrices = [name for name, param in model.named_parameters() if param.ndim > 1]
        assert matrices and all(name.endswith("moe.gate.weight") for name in matrices)
        assert model.lm_head.quant_method is model.model.embed_tokens.quant_method


def test_the_default_recipe_and_rounded_activations(tmp_path):
    blocky("qwen3_moe", head_dim=32, num_hidden_layers=1).save_pretrained(tmp_path)
    with started(tmp_path, {"activation_format": "mxfp4"}) as llm:
        assert_agrees(llm, mx.load(tmp_path, "mxfp8", activation_format="mxfp4"))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"recipe": "mxfp5"}, {}, "neither a TOML file nor a name"),
        ({"recipes": "mxfp4"}, {}, "takes the names recipe"),
        ({"recipe": "mxfp6"}, {}, "quantized already"),
        ({}, {"load_format": "pt"}, "needs a --load-format of"),
        ({}, {"cpu_offload_gb": 1}, "does not offload weights"),
        ({}, {"enable_lora": True}, "take no adapter.*--lora-target-modules"),
    ],
)
def test_mistakes(settings, options, message, tmp_path):
    mx.save(mx.quantize_model(blocky("granitemoe"), "mxfp4"), tmp_path)
    with pytest.raises(ValueError, match=message), started(tmp_path, settings, **options):
        pass


def test_another_release_of_vllm_is_refused(tmp_path, monkeypatch):
    blocky("granitemoe").save_pretrained(tmp_path)
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(ValueError, match=r"supports vLLM 0\.36, but"), started(tmp_path):
        pass


def test_registering_imports_nothing_else_of_ours():
    code = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "print(*sorted(name for name in sys.modules if name.startswith('microscale')))"
    )
    found = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    assert found.split() == ["microscale", "microscale.vllm", "microscale.vllm.config"]


def test_a_compiled_model_follows_weights_that_need_other_kernels(tmp_path):
    """The graph is traced on tame dummy weights, and must not keep their choice of kernel."""
    policy = blocky("qwen3_moe", head_dim=32, num_hidden_layers=1)
    with torch.no_grad():
        policy.model.layers[0].self_attn.v_proj.weight *= 2.0**100
        policy.model.layers[0].self_attn.o_proj.weight *= 2.0**-100
    policy.config.architectures = [type(policy).__name__]
    policy.config.save_pretrained(tmp_path)
    compiled = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}
    with started(tmp_path, {"recipe": "mxfp4_moe"}, load_format="dummy", **compiled) as llm:
        assert error_against(llm, policy) > 0.1
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": policy.named_parameters()})
        assert_agrees(llm, mx.quantize_model(policy, "mxfp4_moe"))


def test_the_gpu_kernels_in_tritons_interpreter(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "build/triton-newest")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    first, second = (blocky("gpt_oss", head_dim=32, num_hidden_layers=1) for _ in "ab")
    first.save_pretrained(tmp_path)
    expected = mx.quantize_model(copy.deepcopy(second), "nvfp4_moe")

    def on_the_cpu(ids):
        with mx.use_backend("cpu"):
            return expected(ids)

    with mx.use_backend("triton"), started(tmp_path, {"recipe": "nvfp4_moe"}) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": second.state_dict()})
        assert_agrees(llm, on_the_cpu)
