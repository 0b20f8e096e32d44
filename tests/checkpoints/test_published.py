"""Loading the layouts that others publish."""

import pytest
from published import write_deepseek, write_gpt_oss, write_nvfp4
from tiny_models import assert_same_logits, assert_same_weights, values_of

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")


def check(root, formats):
    """It computes as its plain twin, stays packed, and is the same after we save it."""
    model = mx.load(root / "published")
    assert_same_logits(model, mx.load(root / "plain"))
    assert set(values_of(model)[1].values()) == formats
    mx.save(model, root / "again")
    assert_same_weights(mx.load(root / "again"), model)
    return model


def test_gpt_oss(tmp_path):
    write_gpt_oss(tmp_path)
    check(tmp_path, {"mxfp4"})


@pytest.mark.parametrize("layout", ["modelopt", "modelopt beside", "compressed-tensors"])
def test_nvfp4_experts_keep_a_global_scale_each(tmp_path, layout):
    write_nvfp4(tmp_path, layout)
    with pytest.warns(match="scales for activations"):
        model = check(tmp_path, {"nvfp4"})
    assert len(model.model.layers[0].mlp.experts.gate_up_proj.tensor.global_scale.unique()) == 8


@pytest.mark.parametrize(("inner", "formats"), [(128, set()), (40, {"fp8_g128"})])
def test_deepseek_block_fp8(tmp_path, inner, formats):
    write_deepseek(tmp_path, inner)
    check(tmp_path, {"fp8_b128"} | formats)
