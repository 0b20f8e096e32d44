"""How chat models mark their reasoning and tool calls, as transformers' response templates.

A tokenizer may bring its own. Otherwise the markup that its chat template writes decides.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .calls import with_plain_types
from .detokenizer import decode
from .prompts import template_of

Field = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_PROMPT_TAIL = 16  # Enough tokens to hold an opening marker and the space after it.

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}


def _tagged(pattern: str) -> Field:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "transform": _NAMED}


class _Calls(NamedTuple):
    sign: str  # A chat template that contains this writes its calls in this way.
    markers: tuple[str, ...]  # The special tokens that `field` has to see.
    field: Field


_TOOL_CALL = ("<tool_call>", "</tool_call>")
_CALLS = (
    _Calls(  # Gemma 4
        "<|tool_call>",
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
        {
            "open_pattern": r"\s*<\|tool_call>call:(?P<name>[\w.:-]+)(?=\{)",
            "close_pattern": r"<tool_call\|>\s*",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
    ),
    _Calls(  # Qwen3.5, Qwen3-Coder and Nemotron 3
        "<function=",
        _TOOL_CALL,
        {
            "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\s]+)>",
            "close_pattern": r"</function>\s*</tool_call>\s*",
            **_tagged(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
        },
    ),
    _Calls(  # GLM
        "<arg_key>",
        (*_TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        {
            "open_pattern": r"\s*<tool_call>(?P<name>[^<\s]+)\s*(?=<)",
            "close_pattern": r"</tool_call>\s*",
            **_tagged(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        },
    ),
    _Calls(  # Qwen2.5 and Qwen3, which write one object of a name and arguments
        "</tool_call>",
        _TOOL_CALL,
        {"open_pattern": r"\s*<tool_call>", "close_pattern": r"</tool_call>\s*", **_JSON},
    ),
    _Calls(  # Granite 3, which writes a list of such objects to the end of its turn
        "<|tool_call|>",
        ("<|tool_call|>",),
        {"open_pattern": r"\s*(?:<\|tool_call\|>|<tool_call>)", **_JSON},
    ),
)


class _Reasoning(NamedTuple):
    open: str
    close: str
    markers: tuple[str, ...]
    answer: str = ""  # What comes before the answer, with reasoning or without.


_THINK = _Reasoning("<think>", "</think>", ("<think>", "</think>"))
_GEMMA = _Reasoning("<|channel>thought\n", "<channel|>", ("<|channel>", "<channel|>"))
_HARMONY = _Reasoning(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    "<|channel|>final<|message|>",
)
# A harmony message names its recipient before its channel or after it.
_HARMONY_END = r"<\|end\|>|<\|call\|>"
_HARMONY_HEADER = r"(?:[^<]|<\|channel\|>|<\|constrain\|>)*<\|message\|>"
_HARMONY_FIELDS: dict[str, Field] = {
    "reasoning_content": {
        "open_pattern": r"<\|channel\|>analysis(?! to=functions\.)" + _HARMONY_HEADER,
        "close_pattern": _HARMONY_END,
    },
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary)(?! to=functions\.)" + _HARMONY_HEADER,
        "close_pattern": _HARMONY_END,
    },
    "tool_calls": {
        "open_pattern": r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^\s<]+)" + _HARMONY_HEADER,
        "close_pattern": _HARMONY_END,
        "repeats": True,
        "transform": _NAMED,
        **_JSON,
    },
}


class Dialect:
    """One tokenizer's markup."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._own = tokenizer, getattr(tokenizer, "response_template", None)
        template = template_of(tokenizer)
        signs = ((_HARMONY, "<|channel|>"), (_GEMMA, "<channel|>"), (_THINK, "</think>"))
        self.reasoning = next((way for way, sign in signs if sign in template), None)
        self._calls = next((way for way in _CALLS if way.sign in template), None)
        texts = {text for way in (self.reasoning, self._calls) if way for text in way.markers}
        added = tokenizer.added_tokens_decoder if texts or self._own else {}
        # Decoding would drop these, but the parser has to see them.
        self.markers: dict[int, str] = {
            index: token.content
            for index, token in added.items()
            if token.special and (self._own or token.content in texts)
        }

    @property
    def call_field(self) -> Field | None:
        """How calls are found, unless the tokenizer's own template does that."""
        ours = self._calls.field if self._calls else None
        return (
            None
            if self._own
            else _HARMONY_FIELDS["tool_calls"]
            if self.reasoning is _HARMONY
            else ours
        )

    @property
    def has_tool_calls(self) -> bool:
        fields = self._own["fields"] if self._own else ()
        return "tool_calls" in fields or self.call_field is not None

    def is_reasoning_after(self, prompt: Sequence[int]) -> bool:
        """Whether the chat template has opened the reasoning already."""
        tail = decode(self._tokenizer, prompt[-_PROMPT_TAIL:], False).rstrip()
        return self.reasoning is not None and tail.endswith(self.reasoning.open.rstrip())

    def parser(self, prompt: Sequence[int], tools: list[Any] | None, is_guided: bool) -> Any:
        """Returns transformers' parser for the answer to a prompt, or None if it has no markup.

        A guided answer is JSON, in whose strings nothing is markup.
        """
        tools = tools and with_plain_types(tools)
        if self._own and not is_guided:
            prefix = decode(self._tokenizer, prompt, False)
            return self._tokenizer.get_response_parser(prefix=prefix, tools=tools)
        fields: dict[str, Field] = {}
        if self.reasoning is _HARMONY:
            fields = _HARMONY_FIELDS
        elif way := self.reasoning:  # Reasoning can only come first.
            fields["reasoning_content"] = {
                "open_pattern": rf"\A\s*{re.escape(way.open.rstrip())}\s*",
                "close_pattern": rf"\s*{re.escape(way.close)}\s*",
            }
        if self._calls and tools and not is_guided:
            fields = fields | {"tool_calls": self._calls.field | {"repeats": True}}
        if not fields:
            return None
        template = {"start_anchor_pattern": r"\A", "fields": {"content": {}} | fields}
        prefix = self.reasoning.open if self.reasoning and self.is_reasoning_after(prompt) else ""
        return self._tokenizer.get_response_parser(template, prefix=prefix, tools=tools)
