"""The interface between `generate` and a decoder."""

import itertools
from typing import NamedTuple, Protocol

from torch import Tensor

# Prefill runs in chunks of at most this many tokens, which bounds its memory.
PREFILL_TOKENS = 512


class Output(NamedTuple):
    logits: Tensor  # float32 [sequences, vocabulary], for the next token
    experts: list[Tensor] | None  # each sequence's routed experts: [new tokens, layers, k]


class Runner(Protocol):
    def can_batch(self, longest: float) -> bool:
        """Whether sequences that may grow to this length can run together."""

    def prefill(self, prompts: list[list[int]]) -> Output:
        """Prefills a new batch. Successive single prompts can reuse their common prefix's KV."""

    def decode(self, sequences: list[int], ids: list[int]) -> Output:
        """Decodes one token for each of `sequences`. A sequence that is left out has finished."""


def cached_prefix_length(history: list[int], prompts: list[list[int]]) -> int:
    """Counts a single prompt's leading tokens that match `history`, the tokens in the KV cache.

    The prompt's last token never counts, since it must run to give logits. A batch returns 0.
    """
    pairs = zip(history, prompts[0][:-1] if len(prompts) == 1 else (), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
