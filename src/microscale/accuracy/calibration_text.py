"""Chooses the token ids that a calibration runs on."""

import warnings

import torch
from torch import Tensor

from ..checkpoints import Checkpoint, Stages
from .passes import BATCH_TOKENS
from .sampled_text import has_room_to_sample, sample_mixed_ids
from .text import Text, window_length, windows

_SHORT_WINDOW = 16
_SHORT_SHARE = 12  # Short windows add one token for every this many.


def calibration_ids(
    source: Checkpoint, text: Text | None, tokens: int, device: torch.device | str, stages: Stages
) -> Tensor:
    """Returns up to `tokens` ids as [windows, length], from the text or sampled from the model."""
    if text is None:
        warnings.warn("no calibration text is given, so the model writes some", stacklevel=4)
        return sample_mixed_ids(source, tokens, device, stages("Sampling text"))
    return torch.stack(list(windows(source, text, tokens)))


def mixed_ids(
    source: Checkpoint, text: Text | None, tokens: int, device: torch.device | str, stages: Stages
) -> Tensor:
    """Takes up to half of the windows from the text, and lets the model write the others."""
    if text is not None and not has_room_to_sample(source, device):
        message = "calibrating on the given text alone, since the whole model must fit in memory"
        warnings.warn(f"{message} to write more; give text of mixed kinds", stacklevel=1)
        return calibration_ids(source, text, tokens, device, stages)
    parts = [] if text is None else [torch.stack(list(windows(source, text, max(tokens // 2, 1))))]
    missing = tokens - sum(part.numel() for part in parts)
    if missing >= window_length(source) or not parts:
        parts.append(sample_mixed_ids(source, missing, device, stages("Sampling text")))
    return torch.cat(parts)


def warn_if_short(ids: Tensor, tokens: int) -> None:
    """Warns if ids [windows, length] fall a window or more short of the wanted `tokens`."""
    if ids.numel() + ids.shape[1] <= tokens:
        message = f"the calibration text gives {ids.numel():,} of the {tokens:,} tokens wanted"
        warnings.warn(f"{message}; a longer one would give a better result", stacklevel=1)


def short_batches(source: Checkpoint, ids: Tensor) -> list[Tensor]:
    """Cuts short windows out of ids [windows, length], unless those all start with one token.

    A window's first token becomes its attention sink, whose huge activations magnify errors. So a
    model without a BOS token must be calibrated on many more first tokens than it has windows.
    """
    count = ids.numel() // (_SHORT_WINDOW * _SHORT_SHARE)
    if not count or ids.shape[1] <= _SHORT_WINDOW or (ids[:, 0] == ids[0, 0]).all():
        return []
    pieces = ids.unfold(1, _SHORT_WINDOW, _SHORT_WINDOW).flatten(0, 1)
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    # Mamba 2 pads each window to a whole chunk, and its memory follows the padded length.
    config = source.skeleton.config.get_text_config()
    chunks = (getattr(config, key, None) or 0 for key in ("chunk_size", "mamba_chunk_size"))
    return list(pieces[order[:count]].split(max(BATCH_TOKENS // max(_SHORT_WINDOW, *chunks), 1)))
