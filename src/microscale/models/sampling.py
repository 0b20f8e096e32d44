"""Sampling from logits: greedy, or with temperature, top-k and top-p."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

# top_p is usually reached within this many tokens, which avoids sorting the whole vocabulary.
_TOP_P_CANDIDATES = 1024
_GROUP = 128


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(
                f"temperature is {self.temperature}, but must be finite and not negative"
            )
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise ValueError(f"top_k is {self.top_k!r}, but must be None or an integer from 1 up")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p is {self.top_p}, but must be above 0 and at most 1")

    def __call__(self, logits: Tensor, draws: Tensor | None) -> tuple[list[int], list[float]]:
        """Returns ids and log-probabilities for logits [B, V], given uniform `draws` [B]."""
        scaled = logits
        if self.temperature not in (0, 1):
            # Subtracting the maximum makes a tiny temperature overflow only toward minus infinity.
            # The clamp keeps the divisor within float32.
            divisor = min(max(self.temperature, 1e-30), 1e30)
            scaled = (logits - logits.amax(-1, keepdim=True)) / divisor
        all_logprobs = scaled.log_softmax(-1)
        if draws is None or self.top_k == 1:
            ids = _argmax(logits)
        else:
            ids = self._draw(logits, all_logprobs.exp(), draws)
        logprobs = all_logprobs.gather(-1, ids).flatten().tolist()
        if not all(map(math.isfinite, logprobs)):
            raise ValueError("the model's logits hold a NaN or an infinity; try a wider dtype")
        return ids.flatten().tolist(), logprobs

    def _draw(self, logits: Tensor, probs: Tensor, draws: Tensor) -> Tensor:
        ids = None
        if self.top_k is not None or self.top_p < 1:
            probs, ids = self._truncate(logits, probs)
        # Picking a group of tokens and then one within it avoids a cumsum over the vocabulary.
        count = probs.shape[-1]
        padded = pad(probs, (0, -count % _GROUP)) if count % _GROUP else probs
        groups = padded.unflatten(1, (-1, _GROUP))
        group, fraction = _locate(groups.sum(-1), 1 - draws[:, None])
        place, _ = _locate(groups[torch.arange(len(groups)), group[:, 0]], fraction)
        place = (place + group * _GROUP).clamp_(max=count - 1)
        return place if ids is None else ids.gather(-1, place)

    def _truncate(self, logits: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        """Keeps the top_k tokens, and of those the fewest that hold top_p of their probability.

        Tokens are ranked by logit, since a high temperature rounds their probabilities into ties.
        """
        ids = logits.topk(min(self.top_k or _TOP_P_CANDIDATES, logits.shape[-1])).indices
        top = probs.gather(-1, ids)
        enough = self.top_p * (top if self.top_k else probs).sum(-1, keepdim=True)
        if self.top_k is None and (top.sum(-1, keepdim=True) < enough).any():
            ids = logits.argsort(descending=True)
            top = probs.gather(-1, ids)
        if self.top_p < 1:  # the likeliest token always stays
            top[:, 1:].masked_fill_(top.cumsum(-1)[:, :-1] >= enough, 0)
        return top, ids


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
