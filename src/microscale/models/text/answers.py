"""Reads one request's tokens as an answer, its reasoning and its tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..engine.requests import Token
from .detokenizer import Detokenizer, StopStrings
from .dialects import REASONING_FIELDS, Dialect

FinishReason = Literal["stop", "length"]


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON, as far as the model wrote that.


@dataclass(slots=True)
class Piece:
    """One new token, and the text that it completes, which may be none.

    `reasoning` is what a chat model thinks before it answers. The last piece has a `finish_reason`.
    """

    token_id: int
    logprob: float
    text: str = ""
    reasoning: str = ""
    top_logprobs: dict[int, float] | None = None
    finish_reason: FinishReason | None = None


class Answer:
    """Turns tokens into pieces. Stop strings apply to the answer, not to reasoning or calls.

    Without a `dialect` the answer continues the prompt's text, and without a tokenizer it has none.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        dialect: Dialect | None = None,
        tools: list[Any] | None = None,
        is_guided: bool = False,
    ) -> None:
        self.calls: list[ToolCall] = []
        self._tokenizer, self._stops = tokenizer, StopStrings(stops)
        self._text = (
            None if tokenizer is None else Detokenizer(tokenizer, () if dialect else prompt)
        )
        self._parser: Any = dialect.parser(prompt, tools, is_guided) if dialect else None
        self._markers = dialect.markers if dialect and self._parser else {}
        self._call_text = ""  # That of the call that is open.

    def put(self, token: Token) -> Piece:
        piece = Piece(token.id, token.logprob, top_logprobs=token.top)
        if token.finish:
            piece.finish_reason = "stop" if token.finish == "stop" else "length"
        if self._text is None:
            return piece
        if token.finish == "stop":
            text = ""
        elif token.id in self._markers:
            text = self._text.held() + self._markers[token.id]
            self._text = Detokenizer(self._tokenizer)
        else:
            text = self._text.put(token.id)
        held = self._text.held()
        # A newline can be a byte token, which is held back, but must stop the answer in time.
        is_stopped = bool(held) and not self._parser and self._stops.would_stop(text + held)
        if is_last := bool(token.finish) or is_stopped:
            text += held
        if self._parser is not None:
            text, piece.reasoning = self._parse(text, is_last, piece.finish_reason == "length")
        piece.text = self._stops.put(text) + (self._stops.end() if is_last else "")
        if self._stops.is_found:
            piece.finish_reason = "stop"
        return piece

    def _parse(self, text: str, is_last: bool, is_cut: bool) -> tuple[str, str]:
        """Returns the answer and the reasoning in `text`. A call that is malformed stays text."""
        answer = reasoning = ""
        try:
            events = self._parser.feed(text)
            closed = len(events)
            events += self._parser.finalize()[1] if is_last else []
        except (ValueError, KeyError, RecursionError):
            self._parser, self._markers = None, {}
            return self._call_text + text, ""
        for index, event in enumerate(events):
            if event["type"] == "region_chunk":
                if event["field"] in REASONING_FIELDS:
                    reasoning += event["text"]
                elif event["field"] == "tool_calls":
                    self._call_text += event["text"]
                else:
                    answer += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                # A call that the limit cut off might parse, with arguments missing.
                calls = [] if is_cut and index >= closed else _calls_in(event["value"])
                self.calls += calls
                answer += "" if calls else self._call_text
                self._call_text = ""
        return answer, reasoning


def calls_in_json(text: str) -> list[ToolCall]:
    try:
        return _calls_in(json.loads(text))
    except (ValueError, RecursionError):
        return []


def _calls_in(value: Any) -> list[ToolCall]:
    """Returns the calls in one parsed value or a list of them, or none if any is malformed."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return []
        arguments = call.get("arguments", {})
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        calls.append(ToolCall(call["name"], text))
    return calls
