"""What the engine takes and returns, and the interface between the scheduler and a runner."""

import enum
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ..penalties import Penalties
from ..sampling import Sampling

STEP_TOKENS = 512  # The rows of a forward pass, which bound its memory and its latency.
MAX_SEQUENCES = 256


class NoTokenError(ValueError):
    """A request's own constraints leave no token to choose."""


class Guide(Protocol):
    def allowed(self, answer: list[int]) -> Tensor:
        """Returns bool [vocabulary]: which tokens may follow. Each answer extends the last."""


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    seed: int | None = None  # None takes one from PyTorch's global generator.
    records_experts: bool = False
    penalties: Penalties | None = None
    guide: Guide | None = None
    top_logprobs: int = 0  # How many of the likeliest tokens to report at each position.
    # The prompt's tokens from this position on get a Score, unless it is 0. `max_new_tokens` may
    # then be 0: the request ends with one Token, of which only `scores` means anything.
    scores_from: int = 0


class Score(NamedTuple):
    """A prompt token's log-probability, at temperature 1."""

    logprob: float
    is_greedy: bool
    top: dict[int, float]


class Token(NamedTuple):
    handle: int
    position: int
    id: int  # After an error, `id` and `logprob` mean nothing.
    logprob: float
    # Set on a request's last token. "context" is a full context before `max_new_tokens`.
    finish: Literal["stop", "length", "context", "error"] | None = None
    # On the last token, if recorded: int16 [all tokens but this one, layers with experts, top_k].
    experts: Tensor | None = None
    error: Exception | None = None
    top: dict[int, float] | None = None
    scores: list[Score] | None = None  # On the first token, if they were asked for.
    reused: int = 0  # On the first token: the prompt's tokens that were not prefilled again.


@dataclass(eq=False, slots=True)
class Sequence:
    """A request's progress. A runner can rebuild its states from `tokens` at any time."""

    handle: int
    request: Request
    seed: int
    tokens: list[int]  # The prompt, and then the new tokens.
    longest: int  # It ends when it has this many tokens.
    done: int = 0  # The tokens that its states cover.
    experts: list[np.ndarray] = field(default_factory=list)  # The routing of those, in parts.
    reused: int = 0  # The tokens whose states another sequence computed.
    targets: list[int] = field(default_factory=list)  # The prompt's tokens that are to be scored.
    scores: list[Score] = field(default_factory=list)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for `scores`."""
        first = self.request.scores_from - 1
        return range(first + len(self.scores), first + len(self.targets))


class Admission(enum.Enum):
    ADMITTED = enum.auto()
    DEFERRED = enum.auto()  # Its prefix is being computed. Later requests may go ahead.
    FULL = enum.auto()  # Nothing more fits until a sequence ends.


class Output(NamedTuple):
    logits: Tensor  # float32 [rows, vocabulary]
    ready: list[tuple[Sequence, int]]  # Each sequence that needs its next token, and its row.
    # Logits [rows, vocabulary] for the next of a sequence's `unscored` positions.
    scored: tuple[tuple[Sequence, Tensor], ...] = ()


class Runner(Protocol):
    """Runs a model and holds its states. It keeps each sequence's `done` and `experts`."""

    step_tokens: int

    def add(self, sequence: Sequence) -> None:
        """Learns of a waiting sequence, or raises ValueError if it could never run."""

    def admit(self, sequence: Sequence) -> Admission: ...

    def reserve(self, sequence: Sequence, rows: int) -> int:
        """Finds memory for up to `rows` more tokens, and returns for how many."""

    def run(self, batch: list[tuple[Sequence, int]]) -> Output:
        """Advances each sequence by its reserved rows. Waiting sequences can become ready too."""

    def release(self, sequence: Sequence, is_reusable: bool) -> None:
        """Forgets a sequence, admitted or not. Its states may be kept if `is_reusable`."""

    def recover(self) -> None:
        """Forgets every sequence, after an exception at any point of another method."""
