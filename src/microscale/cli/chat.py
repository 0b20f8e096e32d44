"""A conversation in the terminal."""

import importlib.util
import sys
import time
from typing import Any

from ..models.engine.rope import context_length
from ..models.engine.scheduler import Engine
from ..models.generation import make_requests, stop_tokens, warn_of_cut
from ..models.sampling import Sampling
from .text import Printer, clean_text, undecodable

Messages = list[dict[str, str]]


def encode(tokenizer: Any, messages: Messages) -> list[int]:
    if tokenizer.chat_template is None:
        return list(tokenizer("\n".join(message["content"] for message in messages))["input_ids"])
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the model's chat template fails ({error}); mend it") from error
    return list(encoded["input_ids"])


class Conversation:
    """A chat's history. Each turn encodes all of it again, and reuses the prefix's KV cache."""

    def __init__(self, model: Any, tokenizer: Any, max_new_tokens: int, sampling: Sampling) -> None:
        self._engine, self._config = Engine(model), model.config
        self._stops = stop_tokens(model, None)
        self._tokenizer, self._max_new_tokens, self._sampling = tokenizer, max_new_tokens, sampling
        self.messages: Messages = []

    def answer(self, text: str) -> str:
        """Prints the answer as it comes, and returns a line about its speed."""
        asked = [*self.messages, {"role": "user", "content": text}]
        prompt = encode(self._tokenizer, asked)
        if len(prompt) >= (context := context_length(self._config)):
            raise ValueError(
                f"the conversation would have {len(prompt)} tokens, which leaves no room in the "
                f"model's context of {context}; /clear starts anew"
            )
        printer, times, is_cut = Printer(self._tokenizer), [time.perf_counter()], False
        requests = make_requests([prompt], self._max_new_tokens, self._sampling, self._stops)
        tokens = self._engine.stream(requests)
        try:
            for _, token in tokens:
                times.append(time.perf_counter())
                printer.put(token.id)
                is_cut = token.finish == "context"
        finally:  # an answer that is cut short stays part of the conversation
            tokens.close()
            printer.end()
            said = printer.decode(printer.ids)
            self.messages = [*asked, {"role": "assistant", "content": said}]
        if is_cut:
            warn_of_cut("the answer", self._config)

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
