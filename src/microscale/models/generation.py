"""generate: continues prompts, with each token's log-probability."""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .distributed import serve_peers_on_error
from .engine.options import bind_with_cache
from .engine.requests import Request
from .engine.requests import Sequence as Progress
from .engine.reuse import reusing_prefixes
from .engine.rope import context_length
from .engine.runner import PagedRunner, replays_graphs
from .engine.scheduler import Engine, check_count, check_prompts, draw_seeds
from .sampling import Sampling
from .special_tokens import configured_ids, id_set, own_stop_ids, pad_ids


@dataclass
class Generation:
    """For each prompt, its new tokens and their log-probabilities. A stop token is included.

    `routed_experts` has, for each prompt, int16 [tokens, MoE layers, top_k]. It covers every token
    that passed through the model: the prompt, and all new tokens but the last.
    """

    token_ids: list[list[int]]
    logprobs: list[list[float]]
    routed_experts: list[Tensor] | None = None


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
    kv_cache_format: str | None = None,
    kv_cache_bytes: int | None = None,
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
        kv_cache_format: "mxint8" or "mxfp8" quantizes the KV cache, and "none" does not. None
            takes what the model was loaded with.
        kv_cache_bytes: The most memory for the KV cache; prompts wait for their turn. None takes
            half of the device's free memory.
    """
    with serve_peers_on_error(model):
        rows: list[Any] = list(prompt_ids)
        sampling = Sampling(temperature, top_k, top_p)
        if attention_mask is None:
            prompts = check_prompts(rows, model.config)
            _warn_of_padding(model, prompts)
        else:
            prompts = check_prompts(_unpadded(rows, attention_mask), model.config)
        check_count(max_new_tokens, 0)
        stops = stop_tokens(model, stop_token_ids)
        requests = make_requests(prompts, max_new_tokens, sampling, stops, seed, routed_experts)
        engine = Engine(
            model,
            kv_cache_format=kv_cache_format,
            kv_cache_bytes=kv_cache_bytes,
            records_experts=routed_experts,
        )
    result = Generation([[] for _ in prompts], [[] for _ in prompts])
    experts, cut = {}, []
    with reusing_prefixes(model, engine.runner, requests, is_seeded=seed is not None):
        for index, token in engine.stream(requests):
            result.token_ids[index].append(token.id)
            result.logprobs[index].append(token.logprob)
            if token.experts is not None:
                experts[index] = token.experts
            if token.finish == "context":
                cut.append(index)
    if cut:
        others = f" and {len(cut) - 1} more" * (len(cut) > 1)
        warn_of_cut(f"the answer to prompt {min(cut)}{others}", model.config)
    if experts:
        # The engine makes inference tensors, which a trainer could not save for a backward pass.
        result.routed_experts = [experts[index].clone() for index in range(len(prompts))]
    return result


def make_requests(
    prompts: list[list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    stops: Iterable[int] = (),
    seed: int | None = None,
    records_experts: bool = False,
) -> list[Request]:
    """Returns a request for each prompt, whose draws depend only on `seed` and its index."""
    if seed is None and not sampling.temperature:
        seed = 0  # Greedy decoding leaves the global generator alone.
    seeds = draw_seeds(len(prompts), seed)
    stops = frozenset(stops)
    return [
        Request(prompt, max_new_tokens, sampling, stops, own, records_experts)
        for prompt, own in zip(prompts, seeds, strict=True)
        if max_new_tokens
    ]


def window_logits(
    model: Any, windows: Iterable[Tensor], kv_cache_format: str | None = None
) -> Iterator[Tensor]:
    """Yields float32 logits [length, vocabulary] for each window of ids, through the KV cache."""
    runner = Engine(model, kv_cache_format=kv_cache_format).runner
    if not isinstance(runner, PagedRunner):
        raise ValueError(
            f"this needs the paged KV cache, but the decoder is {decoder_in_use(model)}"
        )
    for window in windows:
        ids = window.tolist()
        with torch.inference_mode():
            logits = torch.cat(list(runner.all_logits(Progress(0, Request(ids, 0), 0, ids, 0))))
        yield logits


def warn_of_cut(answer: str, config: Any) -> None:
    # warnings.warn would show this only once, however many answers are cut.
    message = (
        f"the model's context of {context_length(config)} tokens is full, which cut {answer} short"
    )
    warnings.warn_explicit(message, UserWarning, __file__, 0, __name__)


def decoder_in_use(model: Any) -> str:
    program, _, description = bind_with_cache(model, "none")
    return description + ", with CUDA graphs" * bool(program and replays_graphs(program))


def unscaled_context_length(config: Any) -> float:
    """The context length without RoPE scaling, which sizes calibration and benchmark windows."""
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    return stated if stated and stated > 0 else math.inf  # XLNet states -1 for no limit.


def stop_tokens(model: Any, given: Sequence[int] | None) -> set[int]:
    return own_stop_ids(model) if given is None else id_set("stop_token_ids", given)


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
