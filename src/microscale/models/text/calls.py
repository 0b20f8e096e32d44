"""Checks the tool calls that a model writes. One that is in any doubt stays text."""

import itertools
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_MOST_SCHEMAS = 64  # References may form a cycle.


class ToolCall(NamedTuple):
    name: str
    arguments: str  # A JSON object.


def calls_in(value: Any, names: Collection[str]) -> list[ToolCall]:
    """Returns the calls in one parsed value or a list of them, or none if any is malformed."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or call.keys() - {"name", "arguments", "id", "type"}:
            return []
        name, arguments = call.get("name"), call.get("arguments", {})
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and name in names and isinstance(arguments, dict)):
            return []
        calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False)))
    return calls


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def last_call(field: dict[str, Any], text: str, body: str) -> tuple[str, bool]:
    """Returns the markup of the last call around `body` in `text`, and whether all of it is read.

    JSON shows by itself whether it is whole. Tags would parse with arguments missing.
    """
    openings = re.finditer(field["open_pattern"], text, re.DOTALL)
    found = [match for match in openings if text.startswith(body, match.end())][-1]
    end = found.end() + len(body)
    closing = re.compile(field.get("close_pattern", r"\Z")).match(text, end)
    tags = field["content_args"].get("tag_pattern")
    is_whole = not tags or bool(closing and not re.sub(tags, "", body, flags=re.DOTALL).strip())
    return text[found.start() : closing.end() if closing else end], is_whole


def with_plain_types(tools: list[Any]) -> list[Any]:
    """Gives each parameter its `type`, by which alone the parser casts the text between tags."""
    plain = []
    for function in (tool["function"] for tool in tools):
        root = function.get("parameters", {})
        given = root.get("properties") if isinstance(root.get("properties"), dict) else {}
        properties = {name: {"type": _types(own, root)} for name, own in given.items()}
        plain.append({"name": function["name"], "parameters": {"properties": properties}})
    return plain


def _types(schema: Any, root: Any) -> list[Any]:
    kinds, pending = [], [schema]
    for own in itertools.islice(pending, _MOST_SCHEMAS):
        if not isinstance(own, dict):
            continue
        if "type" in own:
            kinds += _listed(own["type"])
            continue
        values = [own["const"]] if "const" in own else _listed(own.get("enum", []))
        kinds += {_JSON_TYPES.get(type(value), "object"): None for value in values}
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _listed(own.get(key, []))[:_MOST_SCHEMAS]
        if isinstance(reference := own.get("$ref"), str):
            target = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return kinds


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
