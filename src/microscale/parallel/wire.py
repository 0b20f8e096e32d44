"""Collectives that cannot hang, and the agreement that makes them safe.

gloo aborts on a message that is too long, and leaves stale bytes under one that is too short. So
before a payload, every rank hears every other's settings, counts and mistakes.
"""

import datetime
import functools
import itertools
import json
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .buffers import Buffers

Result = TypeVar("Result")
Other = TypeVar("Other")

_COUNTERS: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
_NOTE_BYTES = 504
_LONGEST_PROBLEM = 240


class ExchangeError(RuntimeError, OSError):
    """A rank has died or stalled. The process group cannot be used again."""


class Pending(Generic[Result]):
    """A message on its way. `wait` may be called any number of times."""

    def __init__(self, finish: Callable[[], Result]) -> None:
        self._finish: Callable[[], Result] | None = finish

    def wait(self) -> Result:
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result

    def _then(self, step: Callable[[Result], Other]) -> "Pending[Other]":
        return Pending(lambda: step(self.wait()))


class Wire:
    def __init__(self, group: Any, timeout: float = 60.0) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout is {timeout}, but must be a positive number of seconds")
        self.group, self._timeout, self.buffers = group, timeout, Buffers()
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        self.bytes_sent = 0  # of payloads, to other ranks
        self.reads_back = True  # whether the host may wait for the device
        self._failure: str | None = None

    @functools.cached_property
    def device(self) -> torch.device:
        """One that the group can send from."""
        kinds = [device.type for device in (self.group or dist.group.WORLD)._device_types]  # type: ignore[union-attr]
        return torch.empty(0, device="cpu" if "cpu" in kinds or not kinds else kinds[0]).device

    def next_number(self) -> int:
        """The same on every rank, and new for each call on this group."""
        return next(_COUNTERS.setdefault(self.group or dist.group.WORLD, itertools.count(1)))

    def agree(
        self,
        settings: dict[str, Any],
        problem: Exception | None,
        counts: list[int] | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[int]:
        """Sends each rank its count, and returns theirs. Raises on every rank, or on none."""
        note = settings
        if problem is not None:
            note = {"problem": str(problem).encode("ascii", "replace")[:_LONGEST_PROBLEM].decode()}
        text = json.dumps(note).encode().ljust(_NOTE_BYTES)
        rows = [
            count.to_bytes(8, "little", signed=True) + text for count in counts or [0] * self.ranks
        ]
        sent = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).to(self.device)
        received = torch.empty_like(sent)
        phase = f"agreeing on the sizes for {settings['call']}"
        pending = self._start(phase, dist.all_to_all_single, received, sent)
        if problem is None:
            meanwhile()
        pending.wait()

        data, size = received.cpu().numpy().tobytes(), 8 + _NOTE_BYTES
        rows = [data[first : first + size] for first in range(0, len(data), size)]
        if problem is not None:
            raise problem
        if any(row[8:] != text for row in rows):
            raise ValueError(_disagreement([json.loads(row[8:]) for row in rows]))
        return [int.from_bytes(row[:8], "little", signed=True) for row in rows]

    def all_to_all(
        self, phase: str, rows: Tensor, sent: list[int], received: list[int]
    ) -> Pending[Tensor]:
        """Of rows of any dtype, by the counts that were agreed."""
        data = rows.contiguous().view(torch.uint8)
        out = self.buffers.bytes((sum(received), data.shape[1]), rows.device)
        self.bytes_sent += (sum(sent) - sent[self.rank]) * data.shape[1]
        pending = self._start(phase, dist.all_to_all_single, out, data, received, sent)
        return pending._then(lambda _: out.view(rows.dtype))

    def _start(self, phase: str, collective: Callable[..., Any], *arguments: Any) -> Pending[None]:
        if self._failure:
            raise ExchangeError(f"{self._failure}, earlier; make a new process group")
        work = collective(*arguments, group=self.group, async_op=True)

        def finish() -> None:
            start = time.monotonic()
            try:
                if self.reads_back or not arguments[0].is_cuda:
                    work.wait(datetime.timedelta(seconds=self._timeout))
                else:
                    work.wait()  # only the stream waits, under the group's own timeout
            except RuntimeError as error:
                is_late = time.monotonic() - start >= 0.99 * self._timeout
                cause = f"no answer in {self._timeout:g} s" if is_late else "a rank is gone"
                self._failure = f"rank {self.rank} failed while {phase}: {cause}"
                raise ExchangeError(self._failure) from error

        return Pending(finish)


def _disagreement(notes: list[dict[str, Any]]) -> str:
    for rank, note in enumerate(notes):
        if "problem" in note:
            return f"on rank {rank}: {note['problem']}"
    key, rank = next(
        (k, r) for k in notes[0] for r, n in enumerate(notes) if n.get(k) != notes[0][k]
    )
    return (
        f"the ranks disagree on the {key}: rank 0 has {notes[0][key]}, "
        f"and rank {rank} has {notes[rank].get(key)}"
    )
