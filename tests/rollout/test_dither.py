"""Dithering in the sampler, for trainers whose own weights are out of reach."""

import torch

import microscale as mx
from microscale.rollout.training import dithered


def test_noise_that_is_added_on_each_update_keeps_a_small_step_small():
    weight = (0.15 * torch.randn(4096, 96)).bfloat16().float()

    def moved(change):
        before, after = (
            mx.dequantize(mx.quantize(change(w), "mxfp8")) for w in (weight, weight + 1e-5)
        )
        return (after - before).mean() / 1e-5

    assert moved(lambda w: w) > 10
    assert 0.7 < moved(lambda w: dithered(w, "up_proj.weight")) < 1.3
    assert torch.equal(dithered(weight.T, "name").bfloat16(), weight.T.bfloat16())


def test_special_values_are_left_alone():
    special = torch.tensor([0.0, -0.0, 1e-44, -1e-44, torch.inf, -torch.inf]).repeat(100, 1)
    assert torch.equal(dithered(special, "name").view(torch.int32), special.view(torch.int32))
