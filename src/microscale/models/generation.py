"""generate and stream: continue prompts, with each token's text and log-probability."""

import contextlib
import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .distributed import serve_other_ranks, serve_peers_on_error
from .engine.options import bind_with_cache
from .engine.requests import Request, Token
from .engine.requests import Sequence as Progress
from .engine.reuse import reusing_prefixes
from .engine.rope import context_length
from .engine.runner import PagedRunner, replays_graphs
from .engine.scheduler import Engine, check_count, check_prompts, draw_seeds
from .penalties import Penalties
from .sampling import Sampling
from .special_tokens import cache_special_tokens, configured_ids, id_set, own_stop_ids, pad_ids
from .text.answers import Answer, FinishReason, Piece
from .text.detokenizer import check_stops
from .text.dialects import Dialect
from .text.prompts import Chat, encode_chat, encode_text, is_chat, tokenizer_of

Prompt = str | Chat | Sequence[int] | Tensor


@dataclass
class Generation:
    """What `generate` returns. Each field has one entry for each prompt.

    Attributes:
        token_ids: The new tokens, with the one that stopped them.
        logprobs: Their log-probabilities.
        routed_experts: int16 [tokens, MoE layers, top_k], for every token that passed through the
            model: the prompt, and all new tokens but the last.
        texts: The answer, without a stop token or stop string. None if there is no tokenizer.
        finish_reasons: "stop", or "length" if `max_new_tokens` or the context cut it off.
        reasoning: What a chat model thought before it answered, or "".
        top_logprobs: For each new token, {id: log-probability} of the likeliest ones.
        prompt_logprobs: For each token of the prompt, its log-probability. The first has None.
    """

    token_ids: list[list[int]]
    logprobs: list[list[float]]
    routed_experts: list[Tensor] | None = None
    texts: list[str] | None = None
    finish_reasons: list[FinishReason] | None = None
    reasoning: list[str] | None = None
    top_logprobs: list[list[dict[int, float]]] | None = None
    prompt_logprobs: list[list[float | None]] | None = None


def generate(
    model: Any,
    prompt_ids: Sequence[Prompt] | Tensor,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    stop_token_ids: Sequence[int] | None = None,
    *,
    stop: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    attention_mask: Sequence[Sequence[int]] | Tensor | None = None,
    seed: int | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    logit_bias: Mapping[int, float] | None = None,
    top_logprobs: int = 0,
    prompt_logprobs: bool = False,
    logprobs_mode: str | None = None,
    routed_experts: bool = False,
    kv_cache_format: str | None = None,
    kv_cache_bytes: int | None = None,
) -> Generation:
    """Continues each prompt, with the model in eval mode.

    Args:
        model: A transformers causal language model, packed or not.
        prompt_ids: A list of prompts. Each is a string, a list of chat messages or token ids.
        max_new_tokens: The most tokens to add. A full context ends a sequence, with a warning.
        temperature: 0 is greedy. Log-probabilities use this temperature, or 1 when greedy, and
            none of the other options, unless `logprobs_mode` says otherwise.
        stop_token_ids: None means the model's own, and [] means none.
        stop: Strings that end an answer.
        tokenizer: Replaces the one that came with the model.
        attention_mask: For padded prompts: 1 for each token, and 0 for padding on either side.
        seed: Makes sampling repeatable; None draws from PyTorch's global generator.
        top_k: Samples among only this many of the likeliest tokens.
        top_p: Samples among the fewest of the top_k tokens that hold this much probability.
        min_p: Of those, leaves out any that is less likely than this times the likeliest.
        repetition_penalty: Divides the positive logits, and multiplies the negative ones, of
            tokens in the prompt or the answer.
        presence_penalty: Is taken off the logits of tokens in the answer.
        frequency_penalty: The same, once for each time that a token is there.
        logit_bias: {token id: a number to add to its logit}.
        top_logprobs: Also returns this many of the likeliest tokens at each step.
        prompt_logprobs: Also returns each prompt token's log-probability, at temperature 1.
        logprobs_mode: As in vLLM, "raw_logprobs" are taken before every option, and
            "processed_logprobs" after them all. It cannot be combined with `top_logprobs`.
        routed_experts: Also returns the experts that were chosen, if the model has any.
        kv_cache_format: "mxint8" or "mxfp8" quantizes the KV cache, and "none" does not. None
            takes what the model was loaded with.
        kv_cache_bytes: The most memory for the KV cache; prompts wait for their turn. None takes
            half of the device's free memory.
    """
    with serve_peers_on_error(model):
        call = _Call(
            model,
            prompt_ids if attention_mask is None else _unpadded(prompt_ids, attention_mask),
            max_new_tokens,
            Sampling(temperature, top_k, top_p, min_p, logprobs_mode),
            stop_token_ids,
            stop,
            tokenizer,
            seed,
            penalties=Penalties(
                repetition_penalty, presence_penalty, frequency_penalty, logit_bias or {}
            ),
            top_logprobs=top_logprobs,
            scores_from=int(bool(prompt_logprobs)),
            records_experts=routed_experts,
        )
        if attention_mask is None and not call.has_text_prompts:
            _warn_of_padding(model, call.prompts)
        engine = Engine(
            model,
            kv_cache_format=kv_cache_format,
            kv_cache_bytes=kv_cache_bytes,
            records_experts=routed_experts,
        )
    answers: list[list[Piece]] = [[] for _ in call.prompts]
    scores: list[list[float | None]] = [[None] for _ in call.prompts]
    experts = {}
    for index, token, piece in call.run(engine):
        answers[index] += [piece] * (max_new_tokens > 0)
        scores[index] += (score.logprob for score in token.scores or ())
        if token.experts is not None and max_new_tokens:
            experts[index] = token.experts

    def each(name: str) -> list[list[Any]]:
        return [[getattr(piece, name) for piece in pieces] for pieces in answers]

    result = Generation(each("token_id"), each("logprob"))
    result.finish_reasons = [(reasons or ["length"])[-1] for reasons in each("finish_reason")]
    if call.tokenizer is not None:
        result.texts, result.reasoning = (
            list(map("".join, each(n))) for n in ("text", "reasoning")
        )
    result.top_logprobs = each("top_logprobs") if top_logprobs else None
    result.prompt_logprobs = scores if prompt_logprobs else None
    if experts:
        # The engine makes inference tensors, which a trainer could not save for a backward pass.
        result.routed_experts = [experts[index].clone() for index in range(len(answers))]
    return result


def stream(
    model: Any,
    prompt: Prompt,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    stop_token_ids: Sequence[int] | None = None,
    *,
    stop: str | Sequence[str] | None = None,
    tokenizer: Any = None,
    seed: int | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
    logit_bias: Mapping[int, float] | None = None,
    top_logprobs: int = 0,
    kv_cache_format: str | None = None,
) -> Iterator[Piece]:
    """Continues one prompt as `generate` does, and yields a piece for each new token.

    A piece has `text`, `reasoning`, `token_id`, `logprob`, `top_logprobs` and `finish_reason`.
    The model must not change until the last one.
    """
    with serve_peers_on_error(model):
        if isinstance(prompt, list | tuple) and any(isinstance(x, str | list) for x in prompt):
            raise TypeError("stream takes one prompt, not a list of them; generate takes several")
        call = _Call(
            model,
            [prompt],
            max_new_tokens,
            Sampling(temperature, top_k, top_p, min_p),
            stop_token_ids,
            stop,
            tokenizer_of(model) if tokenizer is None else tokenizer,
            seed,
            penalties=Penalties(
                repetition_penalty, presence_penalty, frequency_penalty, logit_bias or {}
            ),
            top_logprobs=top_logprobs,
        )
        engine = Engine(model, kv_cache_format=kv_cache_format)
    return (piece for _, _, piece in call.run(engine))


class _Call:
    """The checked prompts of one call. `options` are further fields of each Request."""

    def __init__(
        self,
        model: Any,
        given: Any,
        max_new_tokens: int,
        sampling: Sampling,
        stop_token_ids: Sequence[int] | None,
        stop: str | Sequence[str] | None,
        tokenizer: Any,
        seed: int | None,
        **options: Any,
    ) -> None:
        if isinstance(given, str) or is_chat(given):
            raise TypeError("prompt_ids must be a list of prompts; put [ ] around a single one")
        if isinstance(given, Mapping):
            raise TypeError(
                "prompt_ids must be a list of prompts; give a tokenizer's ['input_ids'], or put a "
                "message in [[ ]]"
            )
        rows, stops, ends = list(given), check_stops(stop), stop_tokens(model, stop_token_ids)
        check_count(max_new_tokens, 0)
        check_count(options["top_logprobs"], 0, "top_logprobs")
        if options["top_logprobs"] is True:
            raise ValueError("top_logprobs is True, but must be a number of tokens, such as 5")
        if options["top_logprobs"] and sampling.logprobs_mode:
            raise ValueError("top_logprobs cannot follow logprobs_mode; leave one of them out")
        self.has_text_prompts = any(isinstance(row, str) or is_chat(row) for row in rows)
        if tokenizer is None:
            is_needed = self.has_text_prompts or stops
            with contextlib.nullcontext() if is_needed else contextlib.suppress(ValueError):
                tokenizer = tokenizer_of(model)
        elif stop_token_ids is None and not cache_special_tokens(model).has_tokenizer:
            ends |= id_set("the tokenizer's EOS", tokenizer.eos_token_id)

        def encode(row: Any) -> Any:
            if isinstance(row, str):
                return encode_text(tokenizer, row)
            return encode_chat(tokenizer, row) if is_chat(row) else row

        self.prompts = check_prompts(list(map(encode, rows)), model.config)
        self.tokenizer, self._model, self._is_seeded = tokenizer, model, seed is not None
        self._requests = make_requests(
            self.prompts, max_new_tokens, sampling, ends, seed, **options
        )
        dialect = Dialect(tokenizer) if any(map(is_chat, rows)) else None
        self._answers = [
            Answer(tokenizer, prompt, stops, dialect if is_chat(row) else None)
            for row, prompt in zip(rows, self.prompts, strict=True)
        ]

    def run(self, engine: Engine) -> Iterator[tuple[int, Token, Piece]]:
        cut = []
        with reusing_prefixes(self._model, engine.runner, self._requests, self._is_seeded):
            for index, token, piece in read_answers(engine, self._requests, self._answers):
                cut += [index] * (token.finish == "context" and piece.finish_reason == "length")
                try:
                    yield index, token, piece
                except GeneratorExit:  # The caller has had enough, but other ranks may not have.
                    serve_other_ranks(self._model)
                    raise
        if cut:
            others = f" and {len(cut) - 1} more" * (len(cut) > 1)
            warn_of_cut(f"the answer to prompt {min(cut)}{others}", self._model.config)


def read_answers(
    engine: Engine, requests: Sequence[Request], answers: Sequence[Answer]
) -> Generator[tuple[int, Token, Piece], None, None]:
    """Runs the requests, ends each at a stop string, and yields (its index, token, piece)."""
    with contextlib.closing(engine.stream(requests)) as tokens:
        for index, token in tokens:
            piece = answers[index].put(token)
            if piece.finish_reason and not token.finish:
                token = token._replace(experts=engine.cancel(token.handle))
            yield index, token, piece


def make_requests(
    prompts: list[list[int]],
    max_new_tokens: int,
    sampling: Sampling,
    stops: Iterable[int] = (),
    seed: int | None = None,
    **options: Any,
) -> list[Request]:
    """Returns a request for each prompt, whose draws depend only on `seed` and its index."""
    if seed is None and not sampling.temperature:
        seed = 0  # Greedy decoding leaves the global generator alone.
    seeds = draw_seeds(len(prompts), seed)
    stops = frozenset(stops)
    return [
        Request(prompt, max_new_tokens, sampling, stops, own, **options)
        for prompt, own in zip(prompts, seeds, strict=True)
        if max_new_tokens or options.get("scores_from")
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


def stop_tokens(model: Any, given: Sequence[int] | None) -> set[int]:
    return own_stop_ids(model) if given is None else id_set("stop_token_ids", given)


def _unpadded(prompt_ids: Any, attention_mask: Any) -> list[list[Any]]:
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
