"""Writes the engine's events as OpenAI's chunks, and merges chunks into a whole response.

A response that is not streamed is made from the same chunks, so the two cannot differ.
"""

import functools
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

from ..models.text.detokenizer import decode, token_bytes
from .jobs import Job
from .protocol import ChatBody, CompletionBody
from .worker import Event

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity, and OpenAI writes this.


class Vocabulary:
    """Tokens as clients see them in log-probabilities."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.special = tokenizer, frozenset(tokenizer.all_special_ids)
        self.bytes: Callable[[int], bytes] = functools.lru_cache(1 << 14)(
            functools.partial(token_bytes, tokenizer)
        )

    def text(self, token: int) -> str:
        """Escapes the bytes of a partial character, which keeps such tokens apart."""
        return self.bytes(token).decode(errors="backslashreplace")


class Writer:
    """One response. A subclass says what a choice looks like."""

    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str, jobs: list[Job], n: int, vocabulary: Vocabulary) -> None:
        self._jobs, self._n, self._vocabulary = jobs, n, vocabulary
        self._head = {
            "id": self.PREFIX + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model,
        }
        self._counts, self._cached = [0] * len(jobs), 0

    async def chunks(self, events: AsyncIterator[Event], has_usage: bool) -> AsyncIterator[Json]:
        head = self._head | {"object": self.CHUNK}
        async for choice in self._choices(events):
            yield head | {"choices": [choice]} | ({"usage": None} if has_usage else {})
        if has_usage:
            yield head | {"choices": [], "usage": self._usage()}

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        parts: list[list[Json]] = [[] for _ in self._jobs]
        async for choice in self._choices(events):
            parts[choice["index"]].append(choice)
        choices = list(map(self._merged, parts))
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    async def _choices(self, events: AsyncIterator[Event]) -> AsyncIterator[Json]:
        async for event in events:
            is_first = not self._counts[event.choice]
            if is_first and event.choice % self._n == 0:
                self._cached += event.token.reused
            self._counts[event.choice] += self._jobs[event.choice].request.max_new_tokens > 0
            if is_first and (opening := self._opening(event.choice)):
                yield opening
            if choice := self._choice(event, is_first):
                yield choice

    def _usage(self) -> Json:
        prompt = sum(len(job.request.prompt) for job in self._jobs[:: self._n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": sum(self._counts),
            "total_tokens": prompt + sum(self._counts),
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }

    def _opening(self, index: int) -> Json | None:
        return None

    def _choice(self, event: Event, is_first: bool) -> Json | None:
        raise NotImplementedError

    def _merged(self, parts: list[Json]) -> Json:
        raise NotImplementedError


class ChatWriter(Writer):
    PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, jobs: list[Job], body: ChatBody, vocabulary: Vocabulary) -> None:
        super().__init__(model, jobs, body.n, vocabulary)
        self._has_logprobs, self._calls = body.logprobs, [0] * len(jobs)

    def _opening(self, index: int) -> Json:
        """This holds no token, since OpenAI's client counts a first chunk's logprobs twice."""
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _choice(self, event: Event, is_first: bool) -> Json | None:
        index, piece = event.choice, event.piece
        delta: Json = {}
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:  # Clients know it by either name.
            delta["reasoning_content"] = delta["reasoning"] = piece.reasoning
        for call in event.calls:
            head = {"index": self._calls[index], "id": f"call_{uuid.uuid4().hex[:24]}"}
            entry = head | {"type": "function", "function": call._asdict()}
            delta.setdefault("tool_calls", []).append(entry)
            self._calls[index] += 1
        logprobs, reason = None, piece.finish_reason
        if self._has_logprobs:
            top = [self._entry(*pair) for pair in (piece.top_logprobs or {}).items()]
            own = self._entry(piece.token_id, piece.logprob)
            logprobs = {"content": [own | {"top_logprobs": top}]}
        if not (delta or logprobs or reason):
            return None
        finish = "tool_calls" if reason == "stop" and self._calls[index] else reason
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self._vocabulary.text(token), self._vocabulary.bytes(token)
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    def _merged(self, parts: list[Json]) -> Json:
        deltas = [part.pop("delta") for part in parts]
        text, reasoning = (
            "".join(d.get(key, "") for d in deltas) for key in ("content", "reasoning")
        )
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        message: Json = {"role": "assistant", "content": text if text or not calls else None}
        if reasoning:
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = [{k: v for k, v in c.items() if k != "index"} for c in calls]
        return parts[-1] | {"message": message, "logprobs": _joined_logprobs(parts[1:])}


class CompletionWriter(Writer):
    PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, model: str, jobs: list[Job], body: CompletionBody, vocabulary: Vocabulary
    ) -> None:
        super().__init__(model, jobs, body.n, vocabulary)
        self._echoes, self._has_logprobs = body.echo, body.logprobs is not None
        self._offsets = [0] * len(jobs)  # In characters, from the start of the choice's text.

    def _choice(self, event: Event, is_first: bool) -> Json | None:
        index, piece, job = event.choice, event.piece, self._jobs[event.choice]
        text, reason, rows = piece.text, piece.finish_reason, list[Any]()
        if not job.request.max_new_tokens:
            text, reason = "", "length"
        if is_first and self._echoes:
            ids, tokenizer = job.request.prompt, self._vocabulary.tokenizer
            prompt = decode(tokenizer, ids, False) if job.prompt_text is None else job.prompt_text
            text, self._offsets[index] = prompt + text, len(prompt)
            if self._has_logprobs:
                scores = [(None, None), *((s.logprob, s.top) for s in event.token.scores or ())]
                rows += zip(ids, scores, self._prompt_offsets(prompt, ids), strict=True)
        if self._has_logprobs and job.request.max_new_tokens:
            rows.append((piece.token_id, (piece.logprob, piece.top_logprobs), self._offsets[index]))
            if piece.token_id not in self._vocabulary.special:
                self._offsets[index] += _characters(self._vocabulary.bytes(piece.token_id))
        if not (text or rows or reason):
            return None
        logprobs = self._logprobs(rows) if self._has_logprobs else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _prompt_offsets(self, prompt: str, ids: list[int]) -> list[int]:
        """A token that the tokenizer added, such as BOS or a leading space, takes no room."""
        data, place, offsets = prompt.encode(), 0, [0]
        for token in ids:
            own = self._vocabulary.bytes(token)
            found = next((b for b in (own, own.lstrip()) if data.startswith(b, place)), b"")
            place += len(found)
            offsets.append(offsets[-1] + _characters(found))
        return offsets[:-1]

    def _logprobs(self, rows: list[Any]) -> Json:
        name = self._vocabulary.text
        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, (logprob, top), offset in rows:
            named: dict[str, float] = {}
            if logprob is not None:  # The chosen token is always among them.
                for other, value in ((top or {}) | {token: logprob}).items():
                    named.setdefault(name(other), max(value, _IMPOSSIBLE))
                logprob = max(logprob, _IMPOSSIBLE)
            for key, value in zip(
                found, (name(token), logprob, named or None, offset), strict=True
            ):
                found[key].append(value)
        return found

    def _merged(self, parts: list[Json]) -> Json:
        text = "".join(part["text"] for part in parts)
        return parts[-1] | {"text": text, "logprobs": _joined_logprobs(parts)}


def _joined_logprobs(parts: list[Json]) -> Json | None:
    keys = parts[0]["logprobs"] or ()
    return {key: [item for part in parts for item in part["logprobs"][key]] for key in keys} or None


def _characters(data: bytes) -> int:
    """Counts the characters that begin in this UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
