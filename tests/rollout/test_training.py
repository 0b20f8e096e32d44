import pytest
import torch
from tiny_models import logits, tiny, twin

import microscale as mx
from microscale import rollout


def test_the_figures_that_verl_gives_for_three_tokens():
    train, sampled = torch.tensor([[-1.0, -2, -0.3, torch.nan]]), [[-1.1, -3, -0.2, -torch.inf]]
    mask = [[1, 1, 1, 0]]
    figures = rollout.mismatch(train, sampled, mask)
    expected = {"kl": -0.33333, "k3_kl": 0.24276, "rollout_is_eff_sample_size": 0.88741}
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    for options, weights in [
        ({}, [1.1052, 2, 0.9048, 0]),
        ({"mode": "mask"}, [1.1052, 0, 0.9048, 0]),
        ({"mode": "mask", "lower": 1, "threshold": 3}, [1.1052, 2.7183, 0, 0]),
        ({"level": "sequence", "threshold": 5}, [2.7183] * 3 + [0]),
    ]:
        found = rollout.importance_weights(train, sampled, mask, **options)
        assert found[0].tolist() == pytest.approx(weights, abs=1e-4)


def test_ragged_lists_and_a_tiny_mismatch():
    figures = rollout.mismatch([[-1, -2], [-3]], [[-1 - 1e-6, -2 - 1e-6], [-3 - 1e-6]])
    assert figures["k3_kl"] == pytest.approx(0.5e-12, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[-1, -2]], [[-1]]), "rollout_logprobs has shape"),
        (([[-1, -2], [-1]], [[-1], [-1, -2]]), "lacks a finite value"),
        (([[torch.nan]], [[-1]]), "train_logprobs lacks a finite value"),
        (([[-1]], [[-1]], [[0]]), "no token"),
    ],
)
def test_log_probabilities_that_cannot_be_compared(arguments, message):
    with pytest.raises(ValueError, match=message):
        rollout.mismatch(*arguments)


@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss"])
def test_straight_through_has_the_logits_and_gradients_of_the_rounded_model(architecture):
    policy = tiny(architecture)
    plain, rounded = logits(policy), twin(policy, "mxfp4", "mxint8", "mxint8")
    names, ids = list(policy.state_dict()), torch.arange(3, 14)[None]
    with rollout.straight_through(policy, "mxfp4_moe"):
        torch.testing.assert_close(logits(policy), logits(rounded))
        for model in (policy, rounded):
            model(ids, labels=ids).loss.backward()
        assert list(policy.state_dict()) == names
        with pytest.raises(ValueError, match="rounded already"):
            rollout.straight_through(policy, "mxfp8")
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (policy, rounded)))
    assert torch.equal(logits(policy), plain)


def test_straight_through_closes_the_gap_to_the_sampler():
    policy = tiny("qwen3_moe")
    sampled = rollout.Engine(policy, "mxfp4").generate([[5, 6]] * 4, 8, 1.0, [], seed=0)
    ids = torch.tensor([[5, 6, *tokens] for tokens in sampled.token_ids])

    def k3():
        trained = policy(ids).logits[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None])[..., 0]
        return rollout.mismatch(trained, sampled.logprobs)["k3_kl"]

    assert k3() > 1e-2
    rollout.straight_through(policy, "mxfp4")
    assert k3() < 1e-8


def test_dither_keeps_a_small_step_small():
    def moved_by_a_small_step(model):
        weight = model.model.layers[0].mlp.up_proj.weight.detach()
        before, after = (mx.dequantize(mx.quantize(w, "mxfp8")) for w in (weight, weight + 1e-5))
        return (after - before).mean() / 1e-5

    policy = tiny("llama", intermediate_size=4096).bfloat16().float()
    original = [parameter.bfloat16() for parameter in policy.parameters()]
    assert moved_by_a_small_step(policy) > 10
    with pytest.warns(UserWarning, match="dither"):
        rollout.Engine(policy)
    rollout.dither(policy)
    assert 0.7 < moved_by_a_small_step(policy) < 1.3
    assert all(map(torch.equal, original, (p.bfloat16() for p in policy.parameters())))
