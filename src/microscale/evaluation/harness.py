"""The engine as a model of lm-evaluation-harness. It encodes and cuts text as their `hf` does."""

import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import (
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)

from ..checkpoints import Stages
from ..models.engine.requests import Request
from ..models.engine.rope import context_length
from ..models.engine.scheduler import Engine, draw_seeds
from ..models.generation import read_answers, stop_tokens
from ..models.penalties import Penalties
from ..models.sampling import Sampling
from ..models.text.answers import Answer
from ..models.text.detokenizer import decode

_INHERITED = ("repetition_penalty", "top_k", "top_p", "min_p")
_QUEUE = 1024  # The engine gets this many requests at a time.


class EngineModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, name: str, model: Any, tokenizer: Any, stage: Stages) -> None:
        super().__init__()
        self.tokenizer, self._name, self._stage = tokenizer, name, stage
        self._engine, self._stop_ids = Engine(model), frozenset(stop_tokens(model, None))
        # transformers' generate, and so `hf`, takes these from the model unless a task gives them.
        own = vars(model.generation_config)
        self._defaults = {name: own[name] for name in _INHERITED if own.get(name) is not None}
        stated = resolve_max_length(model.config, tokenizer)
        self.max_length = int(min(stated, context_length(model.config)))

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template of {self._name} fails: {error}") from error

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            first = self.prefix_token_id
            add_special_tokens = first is None or not string.startswith(
                self.tokenizer.decode(first)
            )
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood(self, requests: Any, disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        asked = []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise ValueError(f"a task's answer is longer than the context of {self._name}")
            tokens = self._cut(context + continuation, self.max_length + 1)
            asked.append(Request(tokens, 0, scores_from=len(tokens) - len(continuation)))
        results = [(0.0, True)] * len(asked)
        for indices in self._batches(asked, "scoring"):
            for place, token in self._engine.stream(asked[index] for index in indices):
                logprobs, greedy = ([s[field] for s in token.scores or ()] for field in (0, 1))
                results[indices[place]] = math.fsum(logprobs), all(greedy)  # type: ignore[arg-type]
                self._advance()
        return results

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = True) -> list[float]:
        texts = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            )
            texts.append([(None, *utils.make_disjoint_window(window)) for window in windows])
        scores = iter(self._loglikelihood_tokens(list(itertools.chain(*texts))))
        return [math.fsum(next(scores)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: Any, disable_tqdm: bool = True) -> list[str]:
        pairs = [self._generation(*request.args) for request in requests]
        asked, stops = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        tokens: list[list[int]] = [[] for _ in asked]
        for indices in self._batches(asked, "generating"):
            answers = [Answer(self.tokenizer, (), stops[index]) for index in indices]
            for place, token, piece in read_answers(
                self._engine, [asked[i] for i in indices], answers
            ):
                tokens[indices[place]] += [token.id] * (token.finish != "stop")
                if piece.finish_reason:
                    self._advance()
        texts = (decode(self.tokenizer, ids) for ids in tokens)
        return list(map(postprocess_generated_text, texts, stops, itertools.repeat(None)))

    def _generation(self, context: str, given: dict[str, Any]) -> tuple[Request, list[str]]:
        options = self._defaults | normalize_gen_kwargs(given)
        options.pop("do_sample")
        stops, count = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        if count >= self.max_length:
            raise ValueError(f"a task asks for {count} tokens, more than {self._name} has room for")
        top_k = max(options.pop("top_k", None) or 0, 0) or None
        cuts = (top_k, options.pop("top_p", 1.0), options.pop("min_p", 0.0))
        sampling = Sampling(float(options.pop("temperature", 0.0)), *cuts)
        penalties = Penalties(options.pop("repetition_penalty", 1.0))
        if options.pop("num_beams", 1) != 1 or options:
            raise ValueError(
                f"a task generates with {min(options or ['num_beams'])}, which eval lacks"
            )
        prompt = self._cut(self.tok_encode(context), self.max_length - count)
        seed = draw_seeds(1)[0]  # lm-eval has seeded the generator.
        return Request(prompt, count, sampling, self._stop_ids, seed, penalties=penalties), stops

    def _cut(self, tokens: list[int], most: int) -> list[int]:
        if len(tokens) > most:
            warnings.warn(f"prompts lose their start, to fit {self._name}'s context", stacklevel=1)
        return tokens[-most:]

    def _batches(self, requests: list[Request], verb: str) -> Iterator[list[int]]:
        """Yields indices in the order of their prompts, which brings shared prefixes together."""
        progress, done = self._stage(f"{self._name}, {verb}"), itertools.count(1)
        self._advance = lambda: progress(next(done), len(requests))
        order = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
        for first in range(0, len(order), _QUEUE):
            yield order[first : first + _QUEUE]
