"""Padded batches of token ids. The decoders take ragged prompts, so padding is dropped."""

import itertools
import warnings
from typing import Any

from .special_tokens import configured_ids, own_stop_ids, pad_ids


def unpadded(prompt_ids: list[Any], attention_mask: Any) -> list[list[Any]]:
    """Each prompt's tokens where the mask is 1."""
    try:
        masks = [_as_list(row) for row in attention_mask]
        prompts = [_as_list(row) for row in prompt_ids]
    except TypeError:
        raise TypeError(
            "prompt_ids and attention_mask must be lists of lists, or 2-D tensors"
        ) from None
    if len(masks) != len(prompts):
        raise ValueError(f"attention_mask has {len(masks)} rows for {len(prompts)} prompts")
    for index, (prompt, mask) in enumerate(zip(prompts, masks, strict=True)):
        if len(mask) != len(prompt):
            raise ValueError(
                f"row {index} of attention_mask has {len(mask)} values for {len(prompt)} tokens"
            )
        if odd := [value for value in mask if value not in (0, 1)]:
            raise ValueError(
                f"attention_mask holds {odd[0]!r}, but must be 1 for tokens and 0 for padding"
            )
    return [list(itertools.compress(*pair)) for pair in zip(prompts, masks, strict=True)]


def _as_list(row: Any) -> list[Any]:
    return list(row.tolist() if hasattr(row, "tolist") else row)


def warn_of_padding(model: Any, prompts: list[list[int]]) -> None:
    """For prompts that came without a mask, whose padding would be read as text."""
    pads, eos, bos = pad_ids(model), own_stop_ids(model), configured_ids(model, "bos_token_id")
    is_batch = len(prompts) > 1 and len(set(map(len, prompts))) == 1
    # Many tokenizers pad with EOS or BOS, and one of those may also rightly start every prompt.
    repeated, single = pads | eos | bos, pads - bos
    if is_batch and len({prompt[0] for prompt in prompts}) > 1:
        single = pads | (eos - bos)
    for index, prompt in enumerate(prompts):
        leads = prompt[0] in (repeated if prompt[1:2] == prompt[:1] else single)
        trails = prompt[-1] in (pads if prompt[-2:-1] == prompt[-1:] else pads - eos - bos)
        if leads or (is_batch and trails):
            end, token = ("starts", prompt[0]) if leads else ("ends", prompt[-1])
            warnings.warn(
                f"prompt {index} {end} with token {token}, which looks like padding and is read "
                "as text; pass attention_mask, or leave the padding out",
                stacklevel=3,
            )
            return
