"""Continuous batching: which sequences run in each step, and when they end."""

import itertools
import math
import operator
from collections import OrderedDict
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed import serve_other_ranks, serve_peers_on_error
from ..sampling import Sampling, likeliest, read_choices, uniform_draws
from .fallback import TransformersRunner
from .options import bind_with_cache
from .requests import (
    MAX_SEQUENCES,
    Admission,
    NoTokenError,
    Output,
    Request,
    Runner,
    Score,
    Sequence,
    Token,
)
from .rope import context_length
from .runner import PagedRunner

_SAMPLED_LOGITS = 1 << 21  # Sampling makes several copies, so it takes this many logits at a time.


class Engine:
    """Generates for requests that join and leave between steps.

    It reuses prefixes between requests, so the model must not change while the engine is in use.
    One thread at a time may call it. Requests may record experts only with `records_experts`.
    `share` is its part of the default memory budget, if there are other engines.
    """

    def __init__(
        self,
        model: Any,
        *,
        kv_cache_format: str | None = None,
        kv_cache_bytes: int | None = None,
        records_experts: bool = False,
        runner: Runner | None = None,
        share: float = 1.0,
    ) -> None:
        self._model, self._context = model, context_length(model.config)
        if runner is None:
            program, view, _ = bind_with_cache(
                model, kv_cache_format, kv_cache_bytes, records_experts
            )
            runner = (
                PagedRunner(program, model, kv_cache_bytes, share)
                if program
                else TransformersRunner(model, view, share)
            )
        self.runner, self._records = runner, records_experts
        self._handles = itertools.count()
        self._live: dict[int, Sequence] = {}  # Everything else can be rebuilt from this.
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # The oldest is first.
        self._outbox: list[Token] = []
        self._suspects: set[int] = set()  # These shared a forward pass that raised.
        self._is_full = self._was_interrupted = False

    @property
    def is_busy(self) -> bool:
        return bool(self._live or self._outbox)

    def add(self, request: Request) -> int:
        """Queues a request and returns its handle. One that could never run raises ValueError."""
        self._recover()
        check_count(request.max_new_tokens, 0 if request.scores_from else 1)
        config, prompt, context = self._model.config, request.prompt, self._context
        targets = prompt[request.scores_from :] if request.scores_from else []
        if not request.max_new_tokens:  # The last token is scored, but needs no place to run in.
            check_prompts([prompt[-1:]], config)
            prompt, request = prompt[:-1] or prompt, request._replace(max_new_tokens=1)
            context += 1
        (prompt,) = check_prompts([prompt], config, context)
        if request.penalties:
            request.penalties.check(config.get_text_config().vocab_size)
        if request.records_experts and not self._records:
            raise ValueError("this engine was made without records_experts")
        seed = request.seed
        if seed is None:
            seed = draw_seeds(1)[0] if request.sampling.temperature else 0
        longest = int(min(len(prompt) + request.max_new_tokens, context))
        request = request._replace(prompt=prompt)
        sequence = Sequence(next(self._handles), request, seed % 2**64, list(prompt), longest)
        sequence.targets = targets
        self._was_interrupted = True
        try:
            self.runner.add(sequence)
        except ValueError:
            self._was_interrupted = False
            raise
        self._live[sequence.handle] = self._waiting[sequence.handle] = sequence
        self._was_interrupted = False
        return sequence.handle

    def cancel(self, handle: int) -> Tensor | None:
        """Ends a request, unless it has ended. Returns the experts that it has recorded, if any."""
        sequence = self._live.get(handle)
        experts = None if sequence is None else _experts(sequence)
        self._recover()
        self._was_interrupted = True
        self._outbox = [token for token in self._outbox if token.handle != handle]
        if handle in self._live:
            self._end(self._live[handle], is_reusable=True)
        self._was_interrupted = False
        return experts

    def step(self) -> list[Token]:
        """Runs one forward pass, and returns at most one new token for each request.

        After any exception, Ctrl-C too, later steps go on as if nothing had happened. If a pass
        that several requests shared raises, each then runs alone, to find whose error it is.
        """
        self._recover()
        self._was_interrupted = True
        with torch.inference_mode():
            if not self._outbox and (batch := self._plan()):
                try:
                    output = self.runner.run(batch)
                except Exception as error:
                    if len(batch) > 1:
                        self._suspects.update(self._running)
                        raise
                    self._outbox.append(_failure(batch[0][0], error))
                    self._recover()
                else:
                    for sequence, logits in output.scored:
                        _score(sequence, logits)
                    self._sample(output)
        self._was_interrupted = False
        tokens, self._outbox = self._outbox, []
        return tokens

    def stream(self, requests: Iterable[Request]) -> Generator[tuple[int, Token], None, None]:
        """Runs only these requests, and yields each token after its request's index.

        It raises a request's error. Under expert parallelism, it then serves ranks still decoding.
        """
        indices: dict[int, int] = {}
        with serve_peers_on_error(self._model):
            try:
                for index, request in enumerate(requests):
                    indices[self.add(request)] = index
                while self.is_busy:
                    for token in self.step():
                        if token.error is not None:
                            raise token.error
                        yield indices[token.handle], token
            finally:
                for handle in {*self._live, *(token.handle for token in self._outbox)}:
                    self.cancel(handle)
        serve_other_ranks(self._model)

    def _plan(self) -> list[tuple[Sequence, int]]:
        """Gives every running sequence a row, and the rest of the step to the oldest prompts."""
        runner, running, batch = self.runner, self._running, []
        for sequence in list(running.values()) if self._suspects else ():
            if sequence.handle not in self._suspects:
                self._preempt(sequence)
                self._is_full = False
        room = runner.step_tokens - len(running)
        for sequence in list(running.values()):
            rows, wanted = 0, min(len(sequence.tokens) - sequence.done, room + 1)
            while sequence.handle in running and not (rows := runner.reserve(sequence, wanted)):
                self._preempt(next(reversed(running.values())))
            if rows:
                batch.append((sequence, rows))
                room -= rows - 1

        most = 1 if self._suspects else MAX_SEQUENCES
        if self._is_full and running:
            return batch
        self._is_full, count = False, len(batch)
        for sequence in self._waiting.values():
            if room <= 0 or len(running) >= most:
                break
            if self._suspects and sequence.handle not in self._suspects:
                continue
            admission = runner.admit(sequence)
            if admission is Admission.DEFERRED:
                continue
            if admission is Admission.FULL:
                self._is_full = True
                break
            rows = runner.reserve(sequence, min(len(sequence.tokens) - sequence.done, room))
            running[sequence.handle] = sequence
            batch.append((sequence, rows))
            room -= rows
        for sequence, _ in batch[count:]:
            del self._waiting[sequence.handle]
        return batch

    def _preempt(self, sequence: Sequence) -> None:
        """Queues a sequence again. Until another ends none is admitted, which avoids thrashing."""
        self.runner.release(self._running.pop(sequence.handle), is_reusable=True)
        self.runner.add(sequence)
        self._waiting[sequence.handle] = sequence
        self._waiting.move_to_end(sequence.handle, last=False)
        self._is_full = True

    def _sample(self, output: Output) -> None:
        logits = output.logits.cpu() if output.logits.is_mps else output.logits  # It lacks float64.
        groups: dict[Sampling, list[tuple[Sequence, int]]] = {}
        for pair in output.ready:
            groups.setdefault(pair[0].request.sampling, []).append(pair)
        size = max(_SAMPLED_LOGITS // logits.shape[1], 1) if logits.is_cpu else MAX_SEQUENCES
        batches, order = [], list[tuple[Sequence, Exception | None]]()
        for sampling, group in groups.items():
            for first in range(0, len(group), size):
                sequences, rows = map(list, zip(*group[first : first + size], strict=True))
                is_run = rows == list(range(rows[0], rows[0] + len(rows)))
                own, draws = logits[rows[0] : rows[-1] + 1] if is_run else logits[rows], None
                if sampling.temperature:
                    seeds, places = [s.seed for s in sequences], [s.done for s in sequences]
                    draws = uniform_draws(seeds, places).to(logits.device)
                adjusted, errors = _adjusted(own, sequences)
                counts = [sequence.request.top_logprobs for sequence in sequences]
                batches.append(sampling(own, draws, adjusted, counts))
                order += [(sequence, errors.get(row)) for row, sequence in enumerate(sequences)]
        for (sequence, error), choice in zip(order, read_choices(batches), strict=True):
            if choice.is_stuck and error is None:
                error = NoTokenError("logit_bias or the schema leaves no token to choose")
            place = sequence.handle, len(sequence.tokens)
            self._emit(sequence, Token(*place, choice.id, choice.logprob, top=choice.top), error)

    def _emit(self, sequence: Sequence, token: Token, error: Exception | None) -> None:
        request, is_first = sequence.request, token.position == len(sequence.request.prompt)
        if is_first:
            scores = sequence.scores if request.scores_from else None
            token = token._replace(scores=scores, reused=sequence.reused)
        # A penalty or a guide can choose a token whose own probability rounds to zero.
        if any(math.isnan(scored.logprob) for scored in (token, *(token.scores or ()))):
            error = ValueError("the model's logits hold a NaN or an infinity; try a wider dtype")
        if error is not None:
            token = _failure(sequence, error)
        elif token.id in request.stop_token_ids:
            token = token._replace(finish="stop")
        elif token.position + 1 == sequence.longest:
            is_cut = sequence.longest < len(request.prompt) + request.max_new_tokens
            token = token._replace(finish="context" if is_cut else "length")
        if token.finish:
            token = token._replace(experts=_experts(sequence))
        self._outbox.append(token)
        sequence.tokens.append(token.id)
        self._suspects.discard(sequence.handle)
        if token.finish:
            self._end(sequence, is_reusable=token.error is None)

    def _end(self, sequence: Sequence, is_reusable: bool) -> None:
        for holder in (self._live, self._waiting, self._running):
            holder.pop(sequence.handle, None)
        self._suspects.discard(sequence.handle)
        self.runner.release(sequence, is_reusable)
        self._is_full = False

    def _recover(self) -> None:
        """Queues every request again, if the last call did not finish."""
        if not self._was_interrupted:
            return
        for token in self._outbox:
            if token.finish:
                self._live.pop(token.handle, None)
            elif token.handle in self._live:
                self._live[token.handle].tokens[token.position :] = [token.id]
        self.runner.recover()
        self._waiting, self._running = OrderedDict(self._live), {}
        self._suspects &= self._live.keys()
        for sequence in self._live.values():
            self.runner.add(sequence)
        self._was_interrupted = False


def _adjusted(
    logits: Tensor, sequences: list[Sequence]
) -> tuple[Tensor | None, dict[int, Exception]]:
    """Returns the logits after penalties and guides, if there are any, and the rows that failed."""
    adjusted, errors = None, dict[int, Exception]()
    for row, sequence in enumerate(sequences):
        request, prompt = sequence.request, len(sequence.request.prompt)
        if not request.penalties and request.guide is None:
            continue
        adjusted = logits.clone() if adjusted is None else adjusted
        try:
            if request.penalties:
                request.penalties.apply(adjusted[row], sequence.tokens, prompt)
            if request.guide is not None:
                allowed = request.guide.allowed(sequence.tokens[prompt:]).to(logits.device)
                adjusted[row].masked_fill_(~allowed, -math.inf)
        except ValueError as error:
            errors[row] = error
    return adjusted, errors


def _score(sequence: Sequence, logits: Tensor) -> None:
    for part in logits.split(max(_SAMPLED_LOGITS // logits.shape[1], 1)):
        targets = sequence.targets[len(sequence.scores) :][: len(part)]
        ids, logprobs = torch.tensor(targets, device=part.device), part.log_softmax(-1)
        own, is_greedy = logprobs.gather(-1, ids[:, None])[:, 0], part.max(-1).indices == ids
        tops = likeliest(logprobs, sequence.request.top_logprobs)
        sequence.scores += list(map(Score, own.tolist(), is_greedy.tolist(), tops))


def _experts(sequence: Sequence) -> Tensor | None:
    return torch.from_numpy(np.concatenate(sequence.experts)) if sequence.experts else None


def _failure(sequence: Sequence, error: Exception) -> Token:
    return Token(sequence.handle, len(sequence.tokens), -1, math.nan, "error", error=error)


def draw_seeds(count: int, seed: int | None = None) -> list[int]:
    """Returns a seed for each of `count` requests. None draws from PyTorch's global generator."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randint(2**63 - 1, (count,), generator=generator, device="cpu").tolist()


def check_count(count: int, least: int, name: str = "max_new_tokens") -> None:
    if not isinstance(count, int) or count < least:
        raise ValueError(f"{name} is {count!r}, but must be an integer from {least} up")


def check_prompts(prompt_ids: Any, config: Any, context: float | None = None) -> list[list[int]]:
    vocabulary, context = config.get_text_config().vocab_size, context or context_length(config)
    try:
        prompts = [[operator.index(token) for token in prompt] for prompt in prompt_ids]
    except TypeError:
        raise TypeError(
            "prompt_ids must be a list of lists of token ids, such as [[1, 2]], of strings or of "
            "chats"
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
