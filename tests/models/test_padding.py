import warnings

import pytest
import torch
from tiny_models import tiny

import microscale as mx
from microscale import rollout

LEFT = torch.tensor([[5, 6, 7, 8, 9], [0, 0, 0, 10, 11], [0, 12, 13, 14, 15]])
RIGHT = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 0, 0, 0], [12, 13, 14, 15, 0]])


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.Tensor.numpy, torch.clone])
@pytest.mark.filterwarnings("error:prompt")
def test_a_padded_batch_gives_what_transformers_gives(architecture, form):
    model, options = tiny(architecture), {"max_new_tokens": 4}
    theirs = model.generate(LEFT, attention_mask=(LEFT > 0).long(), eos_token_id=None, **options)
    for ids, dtype in ((LEFT, torch.int64), (RIGHT, torch.bool), (RIGHT, torch.float32)):
        mask, ids = form((ids > 0).to(dtype)), form(ids.where(ids > 0, -100))
        out = mx.generate(model, ids, stop_token_ids=[], attention_mask=mask, **options)
        assert out.token_ids == theirs[:, 5:].tolist()


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ([1, 1], TypeError, "lists of lists"),
        ([[1, 1]] * 2, ValueError, "2 rows for 1 prompts"),
        ([[1]], ValueError, "1 values for 2 tokens"),
        ([[0, -torch.inf]], ValueError, "holds -inf"),
        ([[0, 0]], ValueError, "prompt 0 is empty"),
    ],
)
def test_a_bad_mask(mask, error, message):
    with pytest.raises(error, match=message):
        mx.generate(tiny("llama"), [[5, 6]], attention_mask=mask)


@pytest.mark.parametrize(
    ("pad", "prompts", "warns"),
    [
        (0, LEFT, True),
        (0, RIGHT, True),
        (0, [[0, 5]], True),
        (0, [[5, 0, 6], [1, 5, 2]], False),
        (None, [[2, 2, 5]], True),  # padded with EOS
        (None, [[2, 1, 5], [1, 5, 6]], True),
        (1, [[1, 5], [1, 6]], False),  # BOS is the pad token too
        (1, [[1, 1, 5], [1, 5, 6]], True),
    ],
)
def test_padding_without_a_mask_warns(pad, prompts, warns):
    model = tiny("llama", pad_token_id=pad)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mx.generate(model, prompts, 1)
    assert ["pass attention_mask" in str(warning.message) for warning in caught] == [True] * warns


def test_an_engine_takes_the_mask_too():
    engine = rollout.Engine(tiny("llama"))
    padded = engine.generate(LEFT, 4, attention_mask=LEFT > 0)
    assert padded.token_ids == engine.generate([row[row > 0].tolist() for row in LEFT], 4).token_ids
