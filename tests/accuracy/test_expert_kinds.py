"""Calibration lowers the error of every kind of experts module, on text that it has not seen."""

import copy

import pytest
import torch
import zoo

import microscale as mx
from microscale.accuracy import text

EXPERTS = mx.Recipe("mxfp4")
LOOP = {
    "num_hidden_layers": 3,
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 2,
}
KINDS = {
    "tanh-GELU": ("gemma4_text", EXPERTS, {}),
    "clamped SiLU": ("deepseek_v4", EXPERTS, {}),
    "ungated relu²": ("nemotron_h", EXPERTS, {}),
    "a gate that the kernels lack": ("mixtral", EXPERTS, {"hidden_act": "mish"}),
    "a norm after down": ("ergo", EXPERTS, {}),
    "routing weights on the input": ("llama4_text", EXPERTS, {}),
    "three stacks": ("dbrx", EXPERTS, {}),
    "one stack": ("jetmoe", EXPERTS, {}),
    "zero-computation experts": ("longcat_flash", EXPERTS, {}),
    "a skip expert": ("zaya", EXPERTS, {}),
    "layers in a loop": ("inkling2_loop_text", EXPERTS, LOOP),
    "a grouped linear layer": ("deepseek_v4", mx.Recipe(overrides={"*.o_a_proj": "nvfp4"}), {}),
}


@pytest.mark.parametrize(("model_type", "recipe", "changes"), KINDS.values(), ids=KINDS)
@pytest.mark.usefixtures("given_text_only")
@torch.no_grad()
def test_calibration_beats_rounding_to_nearest(model_type, recipe, changes, monkeypatch):
    monkeypatch.setattr(text, "WINDOW", 16)
    model = zoo.build(model_type, **changes)
    # Few distinct tokens give the inputs some structure to learn.
    seen, unseen = torch.randint(3, 12, (768,)), torch.randint(3, 12, (16, 16))
    expected = model(input_ids=unseen, use_cache=False).logits

    def error(**options):
        packed = mx.quantize_model(copy.deepcopy(model), recipe, **options)
        found = packed(input_ids=unseen, use_cache=False).logits
        return (found - expected).square().mean(-1).median()  # A rerouted token is an outlier.

    limit = 0.85 if changes is LOOP else 0.65  # A looped layer is calibrated on its first pass.
    gptq, best = (error(method=method, calibration=seen) for method in ("gptq", "best"))
    assert gptq < limit * error() and best < 1.05 * gptq
