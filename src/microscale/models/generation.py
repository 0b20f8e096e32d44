"""generate: continues prompts, with each token's log-probability."""

import itertools
import math
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .decoding.fallback import TransformersRunner
from .decoding.fast import FastRunner, replays_graphs, runs_natively
from .decoding.network import describe, fallback_reason
from .decoding.rope import context_length
from .decoding.runner import Output, Runner
from .distributed import serve_other_ranks, serve_peers_on_error
from .sampling import Sampling
from .special_tokens import configured_ids, id_set, own_stop_ids, pad_ids

# Prompts run in batches of at most this many, which bounds the KV cache.
_MAX_BATCH = 256


@dataclass
class Generation:
    """For each prompt, its new tokens and their log-probabilities. A stop token is included.

    `routed_experts` has, for each prompt, int16 [tokens, MoE layers, top_k]. It covers every token
    that passed through the model: the prompt, and all new tokens but the last.
    """

    token_ids: list[list[int]]
    logprobs: list[list[float]]
    routed_experts: list[Tensor] | None = None


class Token(NamedTuple):
    prompt: int
    id: int
    logprob: float
    experts: Tensor | None  # expert ids for the tokens processed since this prompt's previous Token
    is_cut: bool  # whether a full context ends the answer here, before a stop token or the limit


def generate(
    model: Any,
    prompt_ids: Sequence[Sequence[int]] | Tensor,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    stop_token_ids: Sequence[int] | None = None,
    *,
    attention_mask: Sequence[Sequence[int]] | Tensor | None = None,
    seed: int | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    routed_experts: bool = False,
) -> Generation:
    """Continues each prompt, with the model in eval mode.

    Args:
        model: A transformers causal language model, packed or not.
        prompt_ids: A list of token ids for each prompt; their lengths may differ.
        max_new_tokens: The most tokens to add. A full context ends a sequence, with a warning.
        temperature: 0 is greedy. Log-probabilities use this temperature, or 1 when greedy.
        stop_token_ids: None means the model's own, and [] means none.
        attention_mask: For padded prompts: 1 for each token, and 0 for padding on either side.
        seed: Makes sampling repeatable; None draws from PyTorch's global generator.
        top_k: Samples among only this many of the likeliest tokens.
        top_p: Samples among the fewest of the top_k tokens that hold this much probability.
        routed_experts: Also returns the experts that were chosen, if the model has any.
    """
    with serve_peers_on_error(model):
        rows: list[Any] = list(prompt_ids)
        sampling = Sampling(temperature, top_k, top_p)
        if attention_mask is None:
            prompts = check_prompts(rows, model.config)
            _warn_of_padding(model, prompts)
        else:
            prompts = check_prompts(_unpadded(rows, attention_mask), model.config)
    result = Generation([[] for _ in prompts], [[] for _ in prompts])
    experts: list[list[Tensor]] = [[] for _ in prompts]
    decoder, cut = Decoder(model, routed_experts), []
    for token in decoder.stream(prompts, max_new_tokens, sampling, stop_token_ids, seed):
        result.token_ids[token.prompt].append(token.id)
        result.logprobs[token.prompt].append(token.logprob)
        experts[token.prompt] += [] if token.experts is None else [token.experts]
        cut += [token.prompt] * token.is_cut
    if cut:
        others = f" and {len(cut) - 1} more" * (len(cut) > 1)
        warn_of_cut(f"the answer to prompt {min(cut)}{others}", model.config)
    if any(experts):
        result.routed_experts = [torch.cat(parts).to("cpu", torch.int16) for parts in experts]
    return result


def warn_of_cut(answer: str, config: Any) -> None:
    # warnings.warn would show this only once, however many answers are cut.
    message = (
        f"the model's context of {context_length(config)} tokens is full, which cut {answer} short"
    )
    warnings.warn_explicit(message, UserWarning, __file__, 0, __name__)


def decoder_in_use(model: Any) -> str:
    if reason := fallback_reason(model):
        return f"transformers, because {reason}"
    network = describe(model)
    if runs_natively(network):
        return "lean, native"
    return "lean, in PyTorch" + ", with CUDA graphs" * replays_graphs(network)


class Decoder:
    """Generates tokens. It may reuse its KV cache between calls, so the model must not change."""

    def __init__(self, model: Any, records_experts: bool = False) -> None:
        self._model = model
        self._runner: Runner
        if fallback_reason(model):
            self._runner = TransformersRunner(model, records_experts)
        else:
            self._runner = FastRunner(describe(model), records_experts)

    def stream(
        self,
        prompt_ids: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop_token_ids: Sequence[int] | None = None,
        seed: int | None = None,
    ) -> Iterator[Token]:
        """Yields each new token. Under expert parallelism, it then serves ranks still decoding."""
        with serve_peers_on_error(self._model):
            yield from self._stream(prompt_ids, max_new_tokens, sampling, stop_token_ids, seed)
        serve_other_ranks(self._model)

    def _stream(
        self,
        prompt_ids: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: Sampling,
        stop_token_ids: Sequence[int] | None,
        seed: int | None,
    ) -> Iterator[Token]:
        prompts = check_prompts(prompt_ids, self._model.config)
        if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
            raise ValueError(
                f"max_new_tokens is {max_new_tokens!r}, but must be an integer from 0 up"
            )
        stops = stop_tokens(self._model, stop_token_ids)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        context = context_length(self._model.config)
        longest = min(max(map(len, prompts), default=0) + max_new_tokens, context)
        size = _MAX_BATCH if self._runner.can_batch(longest) else 1
        for first in range(0, len(prompts) if max_new_tokens else 0, size):
            group = prompts[first : first + size]
            remaining = {i: min(max_new_tokens, context - len(p)) for i, p in enumerate(group)}
            with torch.inference_mode():
                output = self._runner.prefill(group)
            while remaining:
                live = list(remaining)
                ids, logprobs = _sample(output, sampling, live, len(group), generator)
                for row, (index, token) in enumerate(zip(live, ids, strict=True)):
                    experts = output.experts[row] if output.experts else None
                    remaining[index] -= 1
                    ends_early = (
                        remaining[index] == 0 and context - len(group[index]) < max_new_tokens
                    )
                    is_cut = ends_early and token not in stops
                    yield Token(first + index, token, logprobs[row], experts, is_cut)
                    if token in stops or remaining[index] == 0:
                        del remaining[index]
                if remaining:
                    kept = [
                        token for index, token in zip(live, ids, strict=True) if index in remaining
                    ]
                    with torch.inference_mode():
                        output = self._runner.decode(list(remaining), kept)


def _sample(
    output: Output,
    sampling: Sampling,
    live: list[int],
    count: int,
    generator: torch.Generator | None,
) -> tuple[list[int], list[float]]:
    draws, logits = None, output.logits
    logits = logits.cpu() if logits.is_mps else logits  # MPS has no float64
    if sampling.temperature:
        # Finished sequences draw too, so that stopping early does not change the others' draws.
        draws = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")
        draws = draws[live].to(logits.device)
    return sampling(logits, draws)


def unscaled_context_length(config: Any) -> float:
    """The context length without RoPE scaling, which sizes calibration and benchmark windows."""
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    return stated if stated and stated > 0 else math.inf  # XLNet states -1 for no limit.


def stop_tokens(model: Any, given: Sequence[int] | None) -> set[int]:
    return own_stop_ids(model) if given is None else id_set("stop_token_ids", given)


def check_prompts(prompt_ids: Any, config: Any) -> list[list[int]]:
    vocabulary, context = config.get_text_config().vocab_size, context_length(config)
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


def _unpadded(prompt_ids: list[Any], attention_mask: Any) -> list[list[Any]]:
    """Drops the tokens where the mask is 0, since the decoders take ragged prompts."""
    try:
        masks, prompts = (
            [list(row.tolist() if hasattr(row, "tolist") else row) for row in rows]
            for rows in (attention_mask, prompt_ids)
        )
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


def _warn_of_padding(model: Any, prompts: list[list[int]]) -> None:
    """Warns if a prompt looks padded, since without a mask its padding is read as text."""
    pads, eos, bos = pad_ids(model), own_stop_ids(model), configured_ids(model, "bos_token_id")
    is_batch = len(prompts) > 1 and len(set(map(len, prompts))) == 1
    # Many tokenizers pad with EOS or BOS, but one such token alone may really start a prompt.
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
