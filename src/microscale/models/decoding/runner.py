"""What `generate` asks of a decoder."""

import itertools
from typing import NamedTuple, Protocol

from torch import Tensor

# A call takes at most this many tokens of prompts, which bounds its memory.
PREFILL_TOKENS = 512


class Output(NamedTuple):
    logits: Tensor  # float32 [sequences, vocabulary], for each one's next token
    experts: list[Tensor] | None  # for each sequence: [the tokens just taken in, layers, k]


class Runner(Protocol):
    def can_batch(self, longest: float) -> bool:
        """Whether sequences that may grow to this length can run together."""

    def start(self, prompts: list[list[int]]) -> Output:
        """Begins anew. A lone prompt reuses what the cache has of it from the lone one before."""

    def step(self, sequences: list[int], ids: list[int]) -> Output:
        """Adds a token to each of these sequences. One that is left out has finished."""


def shared_length(history: list[int], prompts: list[list[int]]) -> int:
    """How much of the cache serves again. The last token is always run, for its logits."""
    pairs = zip(history, prompts[0][:-1] if len(prompts) == 1 else (), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
