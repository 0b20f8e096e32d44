import pytest
import torch
from tiny_models import ARCHITECTURES, tiny, twin

import microscale as mx
from microscale.models.sampling import Sampling

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [4, 0, 14]]


@torch.no_grad()
def step_logprobs(model, prompt, new_tokens, temperature=1.0):
    """For each new token's position, without cache or padding."""
    logits = model(torch.tensor([prompt + new_tokens[:-1]])).logits[0, len(prompt) - 1 :]
    return (logits.double() / temperature).log_softmax(-1)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_ragged_batches_match_single_passes(architecture):
    model = tiny(architecture)
    expected = twin(model, "mxfp6", "mxfp6")
    out = mx.generate(mx.quantize_model(model, "mxfp6"), PROMPTS, 6, stop_token_ids=[])
    for prompt, tokens, logprobs in zip(PROMPTS, out.token_ids, out.logprobs, strict=True):
        best = step_logprobs(expected, prompt, tokens).max(-1)
        assert len(tokens) == 6 and tokens == best.indices.tolist()
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def test_sampling_follows_the_tempered_distribution():
    model = tiny("llama")
    out = mx.generate(model, [[5, 6]] * 4000, 1, 0.6, [], seed=1)
    logprobs, tokens = step_logprobs(model, [5, 6], [0], 0.6)[0], torch.tensor(out.token_ids)[:, 0]
    torch.testing.assert_close(torch.tensor(out.logprobs)[:, 0], logprobs[tokens].float())
    assert (tokens.bincount(minlength=131) / 4000 - logprobs.exp()).abs().max() < 0.025

    first, again, other = (mx.generate(model, PROMPTS, 8, 1.0, [], seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert (
        mx.generate(model, PROMPTS, 3, 1e-50).token_ids == mx.generate(model, PROMPTS, 3).token_ids
    )


def test_stopping():
    model = tiny("qwen2")
    free = mx.generate(model, PROMPTS, 8, stop_token_ids=[]).token_ids
    stop = free[0][2]
    cut = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in free]
    assert mx.generate(model, PROMPTS, 8, stop_token_ids=[stop]).token_ids == cut
    model.generation_config.eos_token_id = stop
    assert mx.generate(model, PROMPTS, 8).token_ids == cut

    assert mx.generate(model, PROMPTS, 0).token_ids == [[], [], []]
    assert mx.generate(model, []).token_ids == []
    with pytest.warns(UserWarning, match="context of 64 tokens is full.*prompt 0 short"):
        lengths = map(len, mx.generate(model, [[5] * 62, [5]], 8, stop_token_ids=[]).token_ids)
    assert list(lengths) == [2, 8]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2],), TypeError, "list of lists"),
        (([[1], []],), ValueError, "prompt 1 is empty"),
        (([[131]],), ValueError, "holds 131, outside 0 to 130"),
        (([[1] * 64],), ValueError, "64 tokens.*context of 64"),
        (([[1]], -1), ValueError, "max_new_tokens is -1"),
        (([[1]], 1, float("nan")), ValueError, "temperature is nan"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        mx.generate(tiny("llama"), *arguments)


def test_any_iterable_of_prompts_and_a_set_of_stop_tokens():
    model = tiny("llama")
    assert mx.generate(model, iter(PROMPTS), 3, 0, {4, 5}) == mx.generate(
        model, PROMPTS, 3, 0, [4, 5]
    )


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(None, 1.0, 5), (3, 1.0, 3), (None, 0.75, 3), (None, 0.01, 1), (2, 0.55, 1), (4, 0.8, 3)],
)
def test_the_sampled_distribution(top_k, top_p, kept):
    probabilities = torch.tensor([0.1, 0.4, 0.0, 0.05, 0.3, 0.15])
    draws = torch.arange(2000, dtype=torch.float64) / 2000  # evenly spread, from the very edge
    ids, logprobs, *_ = Sampling(0.5, top_k, top_p)(probabilities.log().expand(2000, -1) / 2, draws)
    expected = probabilities * (probabilities >= probabilities.topk(kept).values[-1])
    shares = ids.bincount(minlength=6) / 2000
    torch.testing.assert_close(shares, expected / expected.sum(), rtol=0, atol=1e-3)
    assert not shares[expected == 0].any()
    torch.testing.assert_close(logprobs, probabilities.log()[ids])


def test_top_p_reaches_far_into_a_flat_distribution():
    logits = -1e-6 * torch.arange(5000.0)
    ids = Sampling(1.0, None, 0.9)(logits[None], torch.zeros(1, dtype=torch.float64)).ids
    assert abs(ids[0] - 4499) < 5


@pytest.mark.parametrize("temperature", [1e-300, 1.0, 1e9, 1e39, 1e300])
@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"), [(1, 1.0, 1), (3, 1.0, 3), (None, 1e-60, 1), (None, 0.0012, 3)]
)
def test_extreme_settings_keep_the_likeliest_tokens(temperature, top_k, top_p, kept):
    logits = torch.randn(2000).index_fill(0, torch.tensor([7]), -torch.inf)
    draws = torch.arange(30, dtype=torch.float64) / 30
    samples = Sampling(temperature, top_k, top_p)(logits.expand(30, -1), draws)
    ids, logprobs = samples.ids.tolist(), samples.logprobs.tolist()
    likeliest = set(logits.topk(kept).indices.tolist())
    assert set(ids) == likeliest if temperature > 1 else set(ids) <= likeliest
    expected = (logits.double() / temperature).log_softmax(-1)[ids]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-5)
