"""Our folders and weight streams in vLLM without the plug-in, by its own loaders and decoders."""

import pytest
from running import assert_agrees, started
from stock import replace_kernels
from tiny_models import blocky

import microscale as mx


@pytest.mark.parametrize("recipe", ["mxfp4", "mxfp8", "nvfp4", "mxfp4_moe"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "granitemoe"])
def test_saved_folders(architecture, recipe, tmp_path, monkeypatch):
    if architecture == "llama":
        recipe = recipe.replace("mxfp4_moe", "mxint8_dense")
    mx.save(mx.quantize_model(blocky(architecture, head_dim=32), recipe), tmp_path)
    replace_kernels(monkeypatch)
    with started(tmp_path, quantization=None) as llm:
        assert llm.model_config.quantization == "compressed-tensors"
        assert_agrees(llm, mx.load(tmp_path))
