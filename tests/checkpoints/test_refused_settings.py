"""Quantization settings that microscale cannot follow are refused from config.json alone."""

import json

import pytest
import zoo

import microscale as mx

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float", "strategy": "block"}
FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
MXFP4 = {"mode": "mxfp4", "bits": 4, "group_size": 32}


def compressed(weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def quark(weight=FP4, **more):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, **more}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method 'gptq'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "cannot apply"),
        (compressed({"num_bits": 3}), "num_bits 3"),
        (modelopt("INT4_AWQ"), "INT4_AWQ"),
        (compressed(INT4 | {"symmetric": False}), "symmetric False"),
        (compressed(INT4 | {"actorder": "group"}), "actorder 'group'"),
        (compressed(INT4 | {"group_size": 16}), "group_size 16"),
        (compressed(FP8 | {"block_structure": [64, 64]}), r"block_structure \[64, 64\]"),
        (modelopt("NVFP4_AWQ"), "quant_algo 'NVFP4_AWQ'"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        (modelopt("NVFP4", group_size=32), "group_size 32"),
        (modelopt("MIXED_PRECISION"), "no quantized_layers"),
        (
            modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "W4A16_AWQ"}}),
            "'W4A16_AWQ' in lm_head",
        ),
        (quark(FP4 | {"dtype": "uint4"}), "dtype uint4"),
        (quark(FP4 | {"ch_axis": 0}), "ch_axis 0"),
        (quark({"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}), "ch_axis 1"),
        (quark(layer_quant_config={"*": {"weight": {"dtype": "int8"}}}), "dtype int8"),
        (quark(export={"weight_format": "fake_quantized"}), "weight_format 'fake_quantized'"),
        (quark(algo_config=[{"name": "rotation", "r4": True}]), "'rotation' with r4"),
        (quark(algo_config=[{"name": "svdquant"}]), "'svdquant' in its algo_config"),
        ({"mode": "affine", "bits": 4, "group_size": 64}, "mode 'affine'"),
        (MXFP4 | {"lm_head": MXFP4 | {"group_size": 64}}, "group_size 64 in lm_head"),
        (MXFP4, "model_type 'phimoe'"),
    ],
)
def test_the_setting_is_named(tmp_path, settings, message):
    config = zoo.config("phimoe").to_dict() | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        mx.load(tmp_path)
