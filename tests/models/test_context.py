"""The context length under RoPE scaling. Every model here states 64 positions."""

import copy
import warnings

import pytest
import torch
import transformers
from tiny_models import tiny

import microscale as mx
from microscale.models.generation import check_prompts, decoder_in_use

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [3.0] * 12}
SCALINGS = [
    ({"rope_type": "yarn"}, 256),
    ({"rope_type": "yarn", ORIGINAL: 32}, 128),
    ({"rope_type": "yarn", ORIGINAL: 8}, 64),
    ({"rope_type": "linear"}, 256),
    ({"rope_type": "dynamic"}, 256),
    (LLAMA3 | {ORIGINAL: 64}, 256),
    (LLAMA3 | {ORIGINAL: 32}, 64),
    (LONGROPE | {ORIGINAL: 64}, 256),
]


def scaled(architecture, rope):
    return tiny(architecture, rope_parameters={"rope_theta": 1e4, "factor": 4.0} | rope)


@pytest.mark.parametrize(("rope", "context"), SCALINGS)
def test_an_answer_reaches_the_scaled_context_and_every_cut_is_reported(rope, context):
    model, prompt = scaled("llama", rope), [5] * (context - 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        (tokens,) = mx.generate(model, [prompt], 2, stop_token_ids=[]).token_ids
        mx.generate(model, [prompt], 9, stop_token_ids=tokens[-1:])
        assert not caught
        for _ in range(2):
            assert mx.generate(model, [prompt], 3, stop_token_ids=[]).token_ids == [tokens]
    assert [f"context of {context} tokens is full" in str(w.message) for w in caught] == [True] * 2
    with pytest.raises(ValueError, match=f"context of {context}"):
        mx.generate(model, [[5] * context])


@pytest.mark.parametrize("rope", [rope for rope, context in SCALINGS if context == 256])
@pytest.mark.parametrize("decoder", ["lean", "transformers"])
def test_beyond_the_stated_length_each_sequence_is_as_transformers_has_it(decoder, rope):
    model = mx.quantize_model(scaled("llama", rope), "mxfp6")
    prompts = [torch.randint(3, 131, (length,)).tolist() for length in (120, 70, 64, 61, 3)]
    fresh = copy.deepcopy(model)
    if decoder == "transformers":
        model.register_forward_hook(lambda *_: None)
    assert decoder_in_use(model).startswith(decoder)
    out = mx.generate(model, prompts, 6, stop_token_ids=[])
    options = {"eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for prompt, logprobs in zip(prompts, out.logprobs, strict=True):
        theirs = copy.deepcopy(fresh).generate(torch.tensor([prompt]), max_new_tokens=6, **options)
        best = torch.cat(theirs.logits).log_softmax(-1).amax(-1)
        assert logprobs == pytest.approx(best.tolist(), abs=2e-4)


def test_a_stated_context_of_minus_one_means_no_limit():
    assert check_prompts([[5] * 9000], transformers.XLNetConfig()) == [[5] * 9000]
