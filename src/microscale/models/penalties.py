"""Changes to the logits before sampling: a fixed bias, and penalties on tokens already used."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_LARGEST = 1e6  # Within this, no sum or product of finite logits overflows float32.


@dataclass(frozen=True)
class Penalties:
    """`repetition` looks at the prompt too, as in transformers. The others follow OpenAI's API."""

    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 1 / _LARGEST <= self.repetition <= _LARGEST:
            raise ValueError(
                f"repetition_penalty is {self.repetition}, but must be from 1e-6 to 1e6"
            )
        for name, value in (("presence", self.presence), ("frequency", self.frequency)):
            if not abs(value) <= _LARGEST:
                raise ValueError(f"{name}_penalty is {value}, but must be from -1e6 to 1e6")
        try:
            bias = {operator.index(token): float(value) for token, value in self.bias.items()}
        except (AttributeError, TypeError):
            raise TypeError("logit_bias must map token ids to numbers, as {5: -100.0}") from None
        for value in bias.values():
            if not (abs(value) <= _LARGEST or value == -math.inf):
                raise ValueError(f"logit_bias holds {value}, but must be -inf or from -1e6 to 1e6")
        object.__setattr__(self, "bias", bias)

    def __bool__(self) -> bool:
        return bool(self.repetition != 1 or self.presence or self.frequency or self.bias)

    def check(self, vocabulary: int) -> None:
        if odd := [token for token in self.bias if not 0 <= token < vocabulary]:
            raise ValueError(f"logit_bias has the token {odd[0]}, outside 0 to {vocabulary - 1}")

    def apply(self, logits: Tensor, tokens: list[int], prompt_length: int) -> None:
        """Changes logits [V] in place. It keeps no state, so a step can be run again."""
        device = logits.device
        if self.bias:
            ids = torch.tensor(list(self.bias), device=device)
            logits[ids] += logits.new_tensor(list(self.bias.values()))
        if self.repetition != 1:
            ids = torch.from_numpy(np.unique(tokens)).to(device)
            own = logits[ids]
            logits[ids] = torch.where(own < 0, own * self.repetition, own / self.repetition)
        if (self.presence or self.frequency) and (answer := tokens[prompt_length:]):
            used, counts = np.unique(answer, return_counts=True)
            penalty = logits.new_tensor(self.presence + self.frequency * counts)
            logits[torch.from_numpy(used).to(device)] -= penalty
