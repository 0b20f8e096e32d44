"""Generation with log-probabilities, through the model's own forward pass."""

import inspect
import math
import operator
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass
class Generation:
    """For each prompt, its new tokens and their log-probabilities. A stop token is included."""

    token_ids: list[list[int]]
    logprobs: list[list[float]]


class Token(NamedTuple):
    prompt: int
    id: int
    logprob: float


def generate(
    model: Any,
    prompt_ids: Sequence[Sequence[int]],
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    stop_token_ids: Sequence[int] | None = None,
    *,
    seed: int | None = None,
) -> Generation:
    """Continues each prompt.

    Args:
        model: A transformers causal language model, packed or not.
        prompt_ids: A list of token ids for each prompt; their lengths may differ.
        max_new_tokens: The most tokens to add. A sequence also ends where the context is full.
        temperature: 0 is greedy. Log-probabilities are taken after it, and at 1 when greedy.
        stop_token_ids: None means the model's own, and [] means none.
        seed: Makes sampling repeatable; None draws from PyTorch's global generator.
    """
    prompt_ids = list(prompt_ids)
    tokens = list(stream(model, prompt_ids, max_new_tokens, temperature, stop_token_ids, seed))
    result = Generation([[] for _ in prompt_ids], [[] for _ in prompt_ids])
    for token in tokens:
        result.token_ids[token.prompt].append(token.id)
        result.logprobs[token.prompt].append(token.logprob)
    return result


def stream(
    model: Any,
    prompt_ids: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float,
    stop_token_ids: Sequence[int] | None,
    seed: int | None,
) -> Iterator[Token]:
    """`generate`, a token at a time."""
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or math.inf
    prompts = _check_prompts(prompt_ids, config.vocab_size, context)
    check_sampling(max_new_tokens, temperature)
    stops = _stop_tokens(model, stop_token_ids)
    generator = None if seed is None else torch.Generator(model.device).manual_seed(seed)

    room = {i: min(max_new_tokens, context - len(prompt)) for i, prompt in enumerate(prompts)}
    if not prompts or max_new_tokens == 0:
        return
    batch = _Batch(model, prompts, context)
    while room:
        ids, logprobs = _sample(batch.next_logits(), temperature, generator)
        batch.append(ids)
        for index, (token, logprob) in enumerate(zip(ids.tolist(), logprobs.tolist(), strict=True)):
            if index in room:
                yield Token(index, token, logprob)
                room[index] -= 1
                if token in stops or room[index] == 0:
                    del room[index]


def check_sampling(max_new_tokens: int, temperature: float) -> None:
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens is {max_new_tokens!r}, but must be an integer from 0 up")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is {temperature}, but must be finite and not negative")


class _Batch:
    """Prompts padded on the left, and their cache."""

    def __init__(self, model: Any, prompts: list[list[int]], context: float) -> None:
        from transformers import DynamicCache

        longest = max(map(len, prompts))
        padded = [[-1] * (longest - len(prompt)) + prompt for prompt in prompts]
        ids = torch.tensor(padded, device=model.device)
        self.model, self.pending, self.mask = model, ids.clamp(min=0), (ids >= 0).long()
        self.last_position = int(min(context, 2**31)) - 1

        # transformers renamed this argument within the releases that we support.
        accepted = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward)
        name = "cache" if "cache" in accepted.parameters else "past_key_values"
        if name not in accepted.parameters:
            raise ValueError(f"{type(model).__name__} takes no key-value cache; use its generate()")
        self.options = {name: DynamicCache(config=model.config), "use_cache": True}
        if "logits_to_keep" in accepted.parameters:
            self.options["logits_to_keep"] = 1

    @torch.inference_mode()
    def next_logits(self) -> Tensor:
        # A finished sequence stays in the batch, and must not step past the last position.
        positions = (self.mask.cumsum(-1) - 1).clamp(0, self.last_position)
        output = self.model(
            input_ids=self.pending,
            attention_mask=self.mask,
            position_ids=positions[:, -self.pending.shape[1] :],
            **self.options,
        )
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def append(self, ids: Tensor) -> None:
        self.pending = ids[:, None]
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)


def _sample(
    logits: Tensor, temperature: float, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    largest, ids = logits.max(-1, keepdim=True)
    if not largest.isfinite().all():
        raise ValueError("the model's logits hold a NaN or an infinity; try a wider dtype")
    # Shifted first, so that a tiny temperature overflows only toward minus infinity.
    logprobs = ((logits - largest) / (max(temperature, 1e-30) if temperature else 1)).log_softmax(
        -1
    )
    if temperature:
        ids = torch.multinomial(logprobs.exp(), 1, generator=generator)
    return ids[:, 0], logprobs.gather(-1, ids)[:, 0]


def _stop_tokens(model: Any, given: Sequence[int] | None) -> set[int]:
    ids = model.generation_config.eos_token_id if given is None else given
    ids = list(ids) if isinstance(ids, Set) else ids
    return set() if ids is None else set(torch.as_tensor(ids).flatten().tolist())


def _check_prompts(prompt_ids: Any, vocabulary: int, context: float) -> list[list[int]]:
    try:
        prompts = [[operator.index(token) for token in prompt] for prompt in prompt_ids]
    except TypeError:
        raise TypeError(
            "prompt_ids must be a list of lists of token ids, such as [[1, 2]]"
        ) from None
    for index, prompt in enumerate(prompts):
        if not prompt:
            raise ValueError(f"prompt {index} is empty, but needs at least one token")
        if len(prompt) >= context:
            raise ValueError(
                f"prompt {index} has {len(prompt)} tokens, which leaves no room in the model's "
                f"context of {context}"
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocabulary:
                raise ValueError(f"prompt {index} holds {token}, outside 0 to {vocabulary - 1}")
    return prompts
