"""Every MoE architecture in the installed transformers: a sample, or all with --all-models."""

import re
from pathlib import Path

import pytest
import transformers
import zoo
import zoo_table
from transformers.models.auto.configuration_auto import model_type_to_module_name
from zoo_checks import RECIPE, REFUSED, check

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about unpacked convolutions

# One for each kind of experts, gate, layer and tower.
SAMPLE = {
    *("deepseek_v4", "gemma4", "glm_moe_dsa", "gpt_oss", "kimi_k25", "llama4", "minimax_m3_vl"),
    *("nemotron_h", "qwen3_5_moe", "dbrx", *REFUSED),
}
# The families that most people run, which the share of passes must never leave out.
REQUIRED = SAMPLE - REFUSED.keys() | {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "gemma4_text", "glm4_moe", "glm4_moe_lite"),
    *("glm4v_moe", "glm5_next", "granitemoe", "hy_v4", "jamba", "jetmoe", "kimi_linear"),
    *("llama4_text", "longcat_flash", "minimax", "minimax_m2", "minimax_m3_vl_text", "mistral4"),
    *("mixtral", "nemotron_h_omni", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"),
    *("qwen3_vl_moe", "step3p7", "zaya"),
}
# These have experts, but are no decoder-only language models, so the share does not count them.
OTHER_KINDS = {"nllb-moe", "switch_transformers", "openai_privacy_filter", "vitpose_backbone"}

# Settings that add modules or change the flow of tokens, and that the defaults leave off.
VARIANTS = {
    "latent experts": ("nemotron_h", {"moe_latent_size": 64}),
    "inputs for each layer": ("gemma4_text", {"hidden_size_per_layer_input": 32}),
    "shared KV": (
        "gemma4_text",
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    ),
    "audio tower": ("gemma4", {"audio_config": {"output_proj_dims": zoo.HIDDEN}}),
    "tied head beside a tower": ("qwen3_5_moe", {"tie_word_embeddings": True}),
    "n-gram embeddings": (
        "qwen4_moe_text",
        {"ple_layer_ids": [1], "ngram_vocab_size_base": 64, "split_ngram_parts": 2},
    ),
}


def pytest_generate_tests(metafunc):
    is_all = metafunc.config.getoption("all_models")
    if "variant_name" in metafunc.fixturenames:
        metafunc.parametrize("variant_name", list(VARIANTS)[: None if is_all else 1])
    if "model_type" in metafunc.fixturenames:
        metafunc.parametrize("model_type", zoo.architectures() if is_all else sorted(SAMPLE))


def test_an_architecture_passes_or_is_refused_as_the_docs_say(model_type, tmp_path):
    row, table = check(model_type, tmp_path), zoo_table.published()
    assert table is None or row in table, "run `make models-table`"


def test_a_variant_passes(variant_name, tmp_path):
    model_type, changes = VARIANTS[variant_name]
    check(model_type, tmp_path, **changes)


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next", "hy_v4", "minimax_m3_vl_text"])
def test_the_tiny_models_reach_their_clamps(name):
    clamped, free = zoo.build(name), zoo.build(name, swiglu_limit=100.0)
    assert (zoo.logits(clamped) - zoo.logits(free)).abs().max() > 0.1


def test_few_are_refused():
    found = set(zoo.architectures())
    assert found >= REQUIRED | REFUSED.keys()
    assert len(REFUSED) <= 0.05 * len(found)


def test_the_table_lists_what_is_found():
    if table := zoo_table.published():
        assert table[0] == zoo_table.heading()
        assert [row.split("`")[1] for row in table[4:]] == zoo.architectures()


def test_no_model_with_experts_is_overlooked():
    """The zoo searches the configs. This searches the models' code instead."""
    folder = Path(transformers.models.__file__).parent
    experts = re.compile(r"^class \w*(Experts?|Mo[eE]|MOE)(Block|Layer)?\(", re.MULTILINE)
    files = folder.glob("*/modeling_*.py")
    with_experts = {file.parent.name for file in files if experts.search(file.read_text("utf-8"))}
    covered = {zoo.model_class(name).__module__.split(".")[2] for name in zoo.architectures()}
    assert with_experts - covered == {*map(model_type_to_module_name, OTHER_KINDS)}


@pytest.mark.parametrize("name", sorted(OTHER_KINDS | REFUSED.keys()))
def test_a_refusal_comes_before_any_download(name, hub, tmp_path):
    folder = hub.folders["someone/model", "main"] = tmp_path / "model"
    config = zoo.config(name) if name in REFUSED else transformers.AutoConfig.for_model(name)
    config.save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"weights")
    words = REFUSED[name][0] if name in REFUSED else f"{name}.*causal language model"
    with pytest.raises(ValueError, match=words):
        mx.load("someone/model", RECIPE)
    assert not any(path.endswith(".safetensors") for path in hub.requests)
