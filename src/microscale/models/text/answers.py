"""Reads one request's tokens as an answer, its reasoning and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..engine.requests import Token
from .calls import ToolCall, calls_in, last_call
from .detokenizer import Detokenizer, StopStrings
from .dialects import REASONING_FIELDS, Dialect

FinishReason = Literal["stop", "length"]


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
        self._names = {tool["function"]["name"] for tool in tools or ()}
        self._call_field = dialect.call_field if dialect else None
        self._parsed = self._call_text = ""  # All text so far, and that within the open call.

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
            text, piece.reasoning = self._parse(text, is_last)
        piece.text = self._stops.put(text) + (self._stops.end() if is_last else "")
        if self._stops.is_found:
            piece.finish_reason = "stop"
        return piece

    def _parse(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the answer and the reasoning in `text`."""
        answer, reasoning, self._parsed = "", "", self._parsed + text
        try:
            events = self._parser.feed(text)
            events += self._parser.finalize()[1] if is_last else []
        except (ValueError, KeyError, RecursionError):
            self._parser, self._markers = None, {}
            return self._call_text + text, ""
        for event in events:
            if event["type"] == "region_chunk":
                if event["field"] in REASONING_FIELDS:
                    reasoning += event["text"]
                elif event["field"] == "tool_calls":
                    self._call_text += event["text"]
                else:
                    answer += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                answer += self._close_call(event["value"])
        return answer, reasoning

    def _close_call(self, value: Any) -> str:
        """Adds to `calls`, or returns the markup as text."""
        markup, is_whole, self._call_text = self._call_text, True, ""
        if self._call_field:
            markup, is_whole = last_call(self._call_field, self._parsed, markup)
        calls = calls_in(value, self._names) if is_whole else []
        self.calls += calls
        return "" if calls else markup
