"""A conversation in the terminal."""

import importlib.util
import sys
import time
from typing import Any, NamedTuple

from ..models.engine.rope import context_length
from ..models.engine.scheduler import Engine
from ..models.generation import make_requests, read_answers, stop_tokens, warn_of_cut
from ..models.penalties import Penalties
from ..models.sampling import Sampling
from ..models.text.answers import Answer
from ..models.text.dialects import Dialect
from ..models.text.prompts import encode_chat, encode_text
from .text import clean_text, undecodable

Messages = list[dict[str, str]]


class Settings(NamedTuple):
    max_new_tokens: int
    sampling: Sampling = Sampling()
    penalties: Penalties | None = None
    stops: tuple[str, ...] = ()
    system: str | None = None


def opening(system: str | None) -> Messages:
    return [] if system is None else [{"role": "system", "content": system}]


def encode(tokenizer: Any, messages: Messages) -> list[int]:
    if tokenizer.chat_template is None:
        return encode_text(tokenizer, "\n".join(message["content"] for message in messages))
    return encode_chat(tokenizer, messages)


class Conversation:
    """A chat's history. Each turn encodes all of it again, and reuses the prefix's KV cache."""

    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        self._engine, self._config = Engine(model), model.config
        self._stop_ids, self._settings = stop_tokens(model, None), settings
        self._tokenizer, self._dialect = tokenizer, Dialect(tokenizer)
        self.messages: Messages = []

    def answer(self, text: str) -> str:
        """Prints the answer as it comes, and returns a line about its speed.

        Reasoning goes to standard error, so that a pipe gets only the answer.
        """
        settings, asked = self._settings, [*self.messages, {"role": "user", "content": text}]
        prompt = encode(self._tokenizer, opening(settings.system) + asked)
        if len(prompt) >= (context := context_length(self._config)):
            raise ValueError(
                f"the conversation would have {len(prompt)} tokens, which leaves no room in the "
                f"model's context of {context}; /clear starts anew"
            )
        limits = (settings.max_new_tokens, settings.sampling, self._stop_ids)
        requests = make_requests([prompt], *limits, penalties=settings.penalties)
        answer = Answer(self._tokenizer, prompt, settings.stops, self._dialect)
        times, said, is_reasoning, cut = [time.perf_counter()], "", False, None
        pieces = read_answers(self._engine, requests, [answer])
        try:
            for _, token, piece in pieces:
                times.append(time.perf_counter())
                if piece.reasoning:
                    print(piece.reasoning, end="", file=sys.stderr, flush=True)
                    is_reasoning = True
                if is_reasoning and (piece.text or piece.finish_reason):
                    print("\n", file=sys.stderr, flush=True)
                    is_reasoning = False
                print(piece.text, end="", flush=True)
                said += piece.text
                cut = token.finish if piece.finish_reason == "length" else None
        finally:  # an answer that is cut short stays part of the conversation
            pieces.close()
            print(flush=True)
            self.messages = [*asked, {"role": "assistant", "content": said}]
        if cut == "context":
            warn_of_cut("the answer", self._config)
        elif cut:
            limit = f"--max-new-tokens {settings.max_new_tokens}"
            print(f"The answer was cut off by {limit}; raise that for more.", file=sys.stderr)

        speeds = [f"prompt: {_speed(len(prompt), times[1] - times[0])}"]
        if len(times) > 2:  # the first new token is timed with the prefill
            speeds.append(f"decoding: {_speed(len(times) - 2, times[-1] - times[1])}")
        return "; ".join(speeds)


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens at {tokens / seconds:.1f} tokens/s"


def chat(conversation: Conversation) -> None:
    """Answers each line of standard input. Without a terminal, an error or Ctrl-C ends the chat."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        if importlib.util.find_spec("readline"):
            importlib.import_module("readline")  # gives input() its editing keys
        print("Ctrl-C stops an answer, /clear forgets, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if is_terminal else "")
        except EOFError:
            print(end="\n" * is_terminal)
            return
        except UnicodeDecodeError as error:
            if not is_terminal:
                raise undecodable(error.encoding) from None
            print(undecodable(error.encoding), file=sys.stderr)
            continue
        try:
            line = clean_text(line).strip()
            if line == "/clear":
                conversation.messages = []
            elif line:
                conversation.answer(line)
        except (KeyboardInterrupt, ValueError) as error:
            if not is_terminal:
                raise
            print(error, file=sys.stderr)
