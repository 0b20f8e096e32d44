"""Folders that AMD's Quark exports, against its own loader and dequantizer."""

import pytest
import torch
import zoo
from published import assert_near_logits, load_and_save, twin_with
from quark.torch import (
    LLMTemplate,
    ModelQuantizer,
    export_safetensors,
    import_model_from_safetensors,
)
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.utils.llm.model_preparation import preprocess_for_quantization

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_linear_experts(model_type):
    model = zoo.build(model_type)
    preprocess_for_quantization(model)
    return model


@pytest.mark.parametrize(
    ("model_type", "scheme", "options", "formats"),
    [
        ("qwen3_moe", "mxfp4", {}, {"mxfp4"}),
        ("qwen3_moe", "mxfp6_e2m3", {}, {"mxfp6_e2m3"}),
        ("qwen3_moe", "mxfp6_e3m2", {}, {"mxfp6_e3m2"}),
        ("qwen3_moe", "nvfp4", {}, {"nvfp4"}),
        ("qwen3_moe", "fp8", {"kv_cache_scheme": "fp8"}, {"fp8_b128", "fp8_g128"}),
        ("qwen3_moe", "mxfp4", {"layer_config": {"*attn*": "ptpc_fp8"}}, {"mxfp4", "fp8_g128"}),
        ("gpt_oss", "mxfp4_fp8", {}, {"mxfp4"}),
    ],
)
def test_each_scheme(tmp_path, model_type, scheme, options, formats):
    folder, model = tmp_path / "exported", with_linear_experts(model_type)
    quantizer = ModelQuantizer(LLMTemplate.get(model_type).get_config(scheme, **options))
    prompts = torch.utils.data.DataLoader(torch.arange(3, 100)[None])
    model = quantizer.freeze(quantizer.quantize_model(model, prompts))
    export_safetensors(model, folder)

    theirs = import_model_from_safetensors(with_linear_experts(model_type), str(folder))
    layers = [module for module in theirs.modules() if isinstance(module, QParamsLinear)]
    twin = twin_with(zoo.build(model_type), [own._get_qweight(own.weight) for own in layers])
    with pytest.warns(match="activations"):
        assert_near_logits(load_and_save(folder, formats), zoo.logits(twin))
