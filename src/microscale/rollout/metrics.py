"""Metrics of the mismatch between sampler and trainer, and importance weights that correct it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Rows = Tensor | Sequence[Sequence[float]]

_BOUND = 20.0  # As in verl, log-ratios are clamped to this before they are exponentiated.


def mismatch(
    train_logprobs: Rows, rollout_logprobs: Rows, mask: Rows | None = None, *, threshold: float = 2
) -> dict[str, float]:
    """Returns verl's off-policy metrics, under verl's names. docs/rollout.md has the formulas.

    Args:
        train_logprobs: [sequences, tokens], or a list for each sequence.
        rollout_logprobs: The sampler's log-probabilities of the same tokens, in the same shape.
        mask: Nonzero at response tokens. Other positions are never read. None selects all.
        threshold: The cap on importance weights in the `rollout_is_` metrics.
    """
    _check_bounds(threshold, None)
    train, rollout, valid = _aligned(train_logprobs, rollout_logprobs, mask)
    if not valid.any():
        raise ValueError("mask leaves no token to compare")
    kept = valid.any(-1).cpu().flatten()
    train, rollout, valid = (torch.atleast_2d(t.cpu())[kept] for t in (train, rollout, valid))
    train, rollout, lengths = train.double(), rollout.double(), valid.sum(1)
    logs = train - rollout
    by_token, by_sequence = logs[valid], logs.sum(1)
    all_ratios = logs.clamp(-_BOUND, _BOUND).exp() * valid
    ratios = all_ratios[valid]
    weights, gaps = ratios.clamp(max=threshold), -by_sequence / lengths
    mean_ratios = all_ratios.sum(1) / lengths
    mean_weights = all_ratios.clamp(max=threshold).sum(1) / lengths

    metrics = {
        "kl": -by_token.mean(),
        "k3_kl": (by_token.expm1() - by_token).mean(),
        "chi2_token": ratios.square().mean() - 1,
        "chi2_seq": (2 * by_sequence.clamp(-_BOUND, _BOUND)).expm1().mean(),
        "log_ppl_diff": gaps.mean(),
        "log_ppl_abs_diff": gaps.abs().mean(),
        "log_ppl_diff_max": gaps.max(),
        "log_ppl_diff_min": gaps.min(),
        "ppl_ratio": gaps.exp().mean(),
        "rollout_is_mean": weights.mean(),
        "rollout_is_max": weights.max(),
        "rollout_is_min": weights.min(),
        "rollout_is_std": weights.std(correction=0),
        "rollout_is_ratio_fraction_high": (ratios > threshold).double().mean(),
        "rollout_is_ratio_fraction_low": (ratios < 1 / threshold).double().mean(),
        "rollout_is_eff_sample_size": weights.mean().square() / weights.square().mean(),
        "rollout_is_seq_mean": mean_weights.mean(),
        "rollout_is_seq_max": mean_weights.max(),
        "rollout_is_seq_min": mean_weights.min(),
        "rollout_is_seq_std": mean_weights.std(correction=min(1, len(mean_weights) - 1)),
        "rollout_is_seq_max_deviation": (mean_weights - 1).abs().max(),
        "rollout_is_seq_fraction_high": (mean_ratios > threshold).double().mean(),
        "rollout_is_seq_fraction_low": (mean_ratios < 1 / threshold).double().mean(),
    }
    for side, logprobs in (("training", train), ("rollout", rollout)):
        nll = -logprobs.sum(1) / lengths
        metrics |= {f"{side}_log_ppl": nll.mean(), f"{side}_ppl": nll.exp().mean()}
    return {name: value.item() for name, value in metrics.items()}


def importance_weights(
    train_logprobs: Rows,
    rollout_logprobs: Rows,
    mask: Rows | None = None,
    *,
    mode: str = "truncate",
    level: str = "token",
    threshold: float = 2,
    lower: float | None = None,
) -> Tensor:
    """Returns float32 loss weights [sequences, tokens], zero outside the mask and without gradient.

    Args:
        train_logprobs, rollout_logprobs, mask: As in `mismatch`.
        mode: "truncate" clamps a ratio that is out of bounds, and "mask" gives it zero.
        level: "token", or "sequence" for the product of a sequence's ratios.
        threshold: The upper bound.
        lower: The lower bound, if there is one.
    """
    if mode not in ("truncate", "mask") or level not in ("token", "sequence"):
        raise ValueError(
            f"mode is {mode!r} and level is {level!r}, but must be 'truncate' or 'mask', "
            "and 'token' or 'sequence'"
        )
    _check_bounds(threshold, lower)
    train, rollout, valid = _aligned(train_logprobs, rollout_logprobs, mask)
    logs = train - rollout if level == "token" else (train - rollout).sum(-1, keepdim=True)
    ratios = logs.clamp(-_BOUND, _BOUND).exp()
    weights = ratios.clamp(lower, threshold)
    return (weights * (valid if mode == "truncate" else valid & (weights == ratios))).float()


def _check_bounds(threshold: float, lower: float | None) -> None:
    if not 0 <= (lower or 0) < threshold:
        raise ValueError(f"lower is {lower} and threshold is {threshold}, but must rise from 0")


def _aligned(train: Rows, rollout: Rows, mask: Rows | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns both log-probabilities, zeroed outside the mask, and the mask as booleans."""
    given = {"train_logprobs": train, "rollout_logprobs": rollout}
    padded = {
        name: _padded(rows) for name, rows in (given | {"mask": mask}).items() if rows is not None
    }
    first, _ = padded["train_logprobs"]
    for name, (values, _) in padded.items():
        if values.shape != first.shape or values.ndim not in (1, 2):
            raise ValueError(
                f"{name} has shape {list(values.shape)}, but all must be one [sequences, tokens]; "
                f"train_logprobs has {list(first.shape)}"
            )
    present = [padded[name][1].to(first.device) for name in given]
    valid = present[0] | present[1] if mask is None else padded["mask"][0].to(first.device) != 0
    results = []
    for name, has_value in zip(given, present, strict=True):
        values = padded[name][0].to(first.device).masked_fill(~valid, 0)
        if (valid & ~has_value).any() or not values.isfinite().all():
            raise ValueError(f"{name} lacks a finite value at a response token")
        results.append(values.to(torch.promote_types(values.dtype, torch.float32)))
    return results[0], results[1], valid


def _padded(rows: Any) -> tuple[Tensor, Tensor]:
    """Pads ragged rows into one tensor, and returns it with a mask of the real entries."""
    if isinstance(rows, Sequence) and rows and hasattr(rows[0], "__len__"):
        each = [torch.as_tensor(row, dtype=torch.float64).detach() for row in rows]
        present = [torch.ones_like(row, dtype=torch.bool) for row in each]
        return pad_sequence(each, batch_first=True), pad_sequence(present, batch_first=True)
    values = rows.detach() if isinstance(rows, Tensor) else torch.tensor(rows, dtype=torch.float64)
    return values, torch.ones_like(values, dtype=torch.bool)
