"""Sampling from logits: greedy, or with temperature, top-k, top-p and min-p."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .transfers import fetch

# top_p is usually reached within this many tokens, which avoids sorting the whole vocabulary.
# A GPU sorts it all, since finding the rows that need more would take a read-back.
_TOP_P_CANDIDATES = 1024
_GROUP = 128
RAW, PROCESSED = "raw_logprobs", "processed_logprobs"


class Samples(NamedTuple):
    """The choices for B rows, still on the device of their logits."""

    ids: Tensor  # [B]
    logprobs: Tensor  # [B]
    are_stuck: Tensor | None  # [B]: whether the adjustments left no token. None if there are none.
    tops: dict[int, tuple[Tensor, Tensor]]  # By row, its likeliest log-probabilities and their ids.


class Choice(NamedTuple):
    id: int
    logprob: float
    is_stuck: bool
    top: dict[int, float] | None


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    logprobs_mode: str | None = None  # One of vLLM's, or None for after the temperature alone.

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"temperature is {self.temperature}, but must be finite and not negative"
            )
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise ValueError(f"top_k is {self.top_k!r}, but must be None or an integer from 1 up")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}, but must be above 0 and at most 1")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p is {self.min_p}, but must be from 0 to 1")
        if self.logprobs_mode not in (None, RAW, PROCESSED):
            raise ValueError(
                f"logprobs_mode is {self.logprobs_mode!r}, but must be {RAW!r} or {PROCESSED!r}"
            )

    def __call__(
        self,
        logits: Tensor,
        draws: Tensor | None,
        adjusted: Tensor | None = None,
        top_counts: Sequence[int] = (),
    ) -> Samples:
        """Chooses a token for each row of logits [B, V], given uniform `draws` [B].

        `adjusted` logits, after penalties, decide the ids, but only "processed_logprobs" reflect
        them. A row with a NaN gets a NaN log-probability. No row's result depends on the others.
        `top_counts` says how many of each row's likeliest tokens to report.
        """
        is_processed = self.logprobs_mode == PROCESSED
        deciding = logits if adjusted is None else adjusted
        reported = deciding if is_processed else logits
        all_logprobs = self.logprobs(reported)
        kept = None
        if draws is None or self.top_k == 1:
            ids = _argmax(deciding)
        else:
            probs = (all_logprobs if reported is deciding else self.logprobs(deciding)).exp()
            ids, kept = self._draw(deciding, probs, draws)
        if self.logprobs_mode == RAW:
            all_logprobs = logits.log_softmax(-1)
        logprobs = all_logprobs.gather(-1, ids)
        if is_processed and kept is not None:
            logprobs = (logprobs - kept.log()).clamp_(max=0)
        elif is_processed and draws is not None and self.top_k == 1:
            logprobs = logprobs - logprobs  # The token is certain, but a NaN must stay.
        tops: dict[int, tuple[Tensor, Tensor]] = {
            row: self.logprobs(logits[row : row + 1])[0].topk(min(count, logits.shape[-1]))
            for row, count in enumerate(top_counts)
            if count
        }
        are_stuck = None if adjusted is None else adjusted.amax(-1) == -math.inf
        return Samples(ids.flatten(), logprobs.flatten(), are_stuck, tops)

    def logprobs(self, logits: Tensor) -> Tensor:
        if self.temperature not in (0, 1):
            # Subtracting the maximum makes a tiny temperature overflow only toward minus infinity.
            # The clamp keeps the divisor within float32.
            divisor = min(max(self.temperature, 1e-30), 1e30)
            logits = (logits - logits.amax(-1, keepdim=True)) / divisor
        return logits.log_softmax(-1)

    def _draw(self, logits: Tensor, probs: Tensor, draws: Tensor) -> tuple[Tensor, Tensor | None]:
        """Draws among the top_k tokens, and of those the fewest with top_p of their probability.

        Also returns the probability of all that could be drawn, or None if any token could.
        Tokens are ranked by logit, since a high temperature rounds their probabilities into ties.
        """
        if self.top_k is None and self.top_p == 1:
            probs = self._above_min_p(probs)
            return _pick(probs, draws), _total(probs) if self.min_p else None
        if self.top_k is None and not logits.is_cpu:
            ids = logits.argsort(descending=True)
        else:
            ids = logits.topk(min(self.top_k or _TOP_P_CANDIDATES, logits.shape[-1])).indices
        top = probs.gather(-1, ids)
        enough = self.top_p * _total(top if self.top_k else probs)
        is_short = (_total(top) < enough)[:, 0]
        top = self._nucleus(top, enough)
        chosen, kept = ids.gather(-1, _pick(top, draws)), _total(top)
        if self.top_k is None and logits.is_cpu and is_short.any():
            ids = logits[is_short].argsort(descending=True)
            top = self._nucleus(probs[is_short].gather(-1, ids), enough[is_short])
            chosen[is_short] = ids.gather(-1, _pick(top, draws[is_short]))
            kept[is_short] = _total(top)
        return chosen, kept

    def _nucleus(self, top: Tensor, enough: Tensor) -> Tensor:
        if self.top_p < 1:  # the likeliest token always stays
            top[:, 1:].masked_fill_(top.cumsum(-1)[:, :-1] >= enough, 0)
        return self._above_min_p(top)

    def _above_min_p(self, probs: Tensor) -> Tensor:
        if self.min_p:
            probs.masked_fill_(probs < self.min_p * probs.amax(-1, keepdim=True), 0)
        return probs


def read_choices(batches: Sequence[Samples]) -> Iterator[Choice]:
    """Yields the rows of every batch in order, after one copy from their device."""
    parts = []
    for batch in batches:
        parts += [
            batch.ids,
            batch.logprobs,
            *([] if batch.are_stuck is None else [batch.are_stuck]),
        ]
        parts += [part for top in batch.tops.values() for part in top]
    lists = (part.tolist() for part in fetch(parts))
    for batch in batches:
        ids, logprobs = next(lists), next(lists)
        are_stuck = [False] * len(ids) if batch.are_stuck is None else next(lists)
        for row, fields in enumerate(zip(ids, logprobs, are_stuck, strict=True)):
            top = None
            if row in batch.tops:
                values, tokens = next(lists), next(lists)
                top = dict(zip(tokens, values, strict=True))
            yield Choice._make((*fields, top))


def likeliest(logprobs: Tensor, count: int) -> list[dict[int, float]]:
    """Maps each row's `count` likeliest ids to their log-probabilities, the likeliest first."""
    values, ids = logprobs.topk(min(count, logprobs.shape[-1]))
    return [dict(zip(*row, strict=True)) for row in zip(ids.tolist(), values.tolist(), strict=True)]


def uniform_draws(seeds: list[int], positions: list[int]) -> Tensor:
    """Returns float64 in [0, 1): for each seed, the output of SplitMix64 at that position.

    The generator has no state, so a draw depends neither on other sequences nor on a retry.
    """
    x = _mix(np.array(seeds, np.uint64))  # Unmixed, some pairs of seeds would share a stream.
    x = _mix(x + np.array(positions, np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return torch.from_numpy((x >> np.uint64(11)) * 2.0**-53)


def _mix(x: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x


def _groups(probs: Tensor) -> Tensor:
    missing = -probs.shape[-1] % _GROUP
    return (pad(probs, (0, missing)) if missing else probs).unflatten(1, (-1, _GROUP))


def _total(probs: Tensor) -> Tensor:
    """Sums by groups, since PyTorch sums a long row in another order when it is the only one."""
    return _groups(probs).sum(-1).sum(-1, keepdim=True)


def _pick(probs: Tensor, draws: Tensor) -> Tensor:
    # Picking a group of tokens and then one within it avoids a cumsum over the vocabulary.
    groups = _groups(probs)
    group, fraction = _locate(groups.sum(-1), 1 - draws[:, None])
    place, _ = _locate(
        groups[torch.arange(len(groups), device=probs.device), group[:, 0]], fraction
    )
    return (place + group * _GROUP).clamp_(max=probs.shape[-1] - 1)


def _locate(probs: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts the CDF at `fraction`. Returns the index, and the fraction reached within that entry.

    Both fractions are in (0, 1], so an entry with zero probability is never chosen.
    """
    edges = pad(probs.cumsum(-1, dtype=torch.float64), (1, 0))
    goal = fraction * edges[:, -1:]
    # The clamp keeps the index in range when the probabilities hold a NaN.
    after = torch.searchsorted(edges, goal).clamp_(1, probs.shape[-1])
    start, end = edges.gather(-1, after - 1), edges.gather(-1, after)
    return after - 1, (goal - start) / (end - start)


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's argmax is vectorized, and many times as fast as PyTorch's
        return torch.from_numpy(logits.numpy().argmax(-1, keepdims=True))
    return logits.argmax(-1, keepdim=True)
