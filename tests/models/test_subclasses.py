"""Subclasses of nn.Embedding and nn.Linear, against themselves with rounded float weights."""

import copy
import warnings

import peft
import pytest
import torch
import zoo
from tiny_models import tiny
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4GroupedLinear

import microscale as mx
from microscale.models.modules import PackedWeight


@torch.no_grad()
def with_rounded(model, name, format):
    model = copy.deepcopy(model)
    weight = model.get_parameter(name)
    weight.copy_(mx.dequantize(mx.quantize(weight, format)))
    return model


@pytest.mark.filterwarnings("error:a packed weight")
@pytest.mark.parametrize("architecture", ["gemma4_text", "inkling2_text"])  # scaled, and normed
def test_embeddings_keep_their_forward_and_their_tie(architecture):
    model = zoo.build(architecture)
    model.lm_head.weight = model.model.embed_tokens.weight
    expected = with_rounded(model, "model.embed_tokens.weight", "mxint8")
    mx.quantize_model(model, mx.Recipe(embeddings="mxint8"))
    assert isinstance(model.lm_head.weight, PackedWeight)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(zoo.logits(model), zoo.logits(expected), rtol=0, atol=1e-4)


def test_peft_trains_a_copy_that_is_still_scaled():
    model = mx.quantize_model(tiny("gemma", head_dim=24), mx.Recipe(None, "mxfp8", "mxfp8"))
    expected = model.model.embed_tokens(torch.arange(5))
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    with warnings.catch_warnings(action="ignore"):
        found = peft.get_peft_model(model, config).get_input_embeddings()(torch.arange(5))
    assert found.requires_grad and torch.equal(found, expected)


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def test_the_decoder_does_not_skip_a_subclass():
    model, recipe = tiny("llama"), mx.Recipe(None, "mxfp8", "mxfp8")
    model.model.embed_tokens.__class__ = Doubled
    mx.quantize_model(model, recipe)
    expected = model(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(-1).max().item()
    assert mx.generate(model, [[5, 6]], 1).logprobs[0][0] == pytest.approx(expected, abs=1e-4)


class Positions(nn.Embedding):
    def forward(self, ids):
        return super().forward(torch.arange(ids.shape[-1]))


class Centered(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) - self.weight.mean(0)


class Reversed(DeepseekV4GroupedLinear):
    def forward(self, x):
        return super().forward(x.flip(-2))


@pytest.mark.parametrize("layer", [Positions(8, 32), Centered(8, 32), Reversed(32, 8, 2)])
def test_other_subclasses_stay_in_floats(layer):
    model = nn.Sequential(layer, nn.Linear(32, 8))
    with pytest.warns(UserWarning, match=f"no packed form of {type(layer).__name__}"):
        mx.quantize_model(model, mx.Recipe(None, "mxfp8", "mxfp8"))
    assert model[0] is layer


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_b128"])
def test_a_grouped_linear(format):
    model = nn.Sequential(DeepseekV4GroupedLinear(160, 3 * 72, 3))  # Groups end inside blocks.
    q, expected = mx.quantize(model[0].weight.data, format), with_rounded(model, "0.weight", format)
    mx.quantize_model(model, format)
    x = torch.randn(2, 5, 3, 160, requires_grad=True)
    ours, theirs = model(x), expected(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
    held = model[0].weight.tensor
    assert (held.format, held.shape) == (q.format, q.shape)
    parts = [(each.codes, each.scales, each.global_scale) for each in (held, q)]
    torch.testing.assert_close(*parts, rtol=0, atol=0)
