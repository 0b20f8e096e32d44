"""Collectives that cannot hang, and the agreement that makes them safe.

gloo aborts on a message that is too long, and leaves stale bytes under one that is too short. So
before a payload, every rank hears every other's settings, counts and mistakes.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..tensor import materialized
from ..torch_private import device_types
from .calls import Call
from .messages import Buffers

Result = TypeVar("Result")
Other = TypeVar("Other")

_NOTE_BYTES = 504
_LONGEST_PROBLEM = 240


class ExchangeError(RuntimeError, OSError):
    """A rank has died or stalled. The process group cannot be used again."""


@dataclasses.dataclass
class _History:
    """Of one process group, whichever Wires use it."""

    calls: int = 0
    failure: str | None = None  # after which a late rank would take one message for another
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)


_HISTORIES: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def all_ranks_know(error: Exception) -> bool:
    """Whether the other ranks have an error of their own, and so wait for nothing."""
    return isinstance(error, ExchangeError) or hasattr(error, "_is_on_every_rank")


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


class Communicator:
    def __init__(self, group: Any, timeout: float = 60.0) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout is {timeout}, but must be a positive number of seconds")
        if (
            not isinstance(group, dist.ProcessGroup | None)
            and group != dist.GroupMember.NON_GROUP_MEMBER
        ):
            raise TypeError(
                f"the group is {group!r}, but must be a process group, such as "
                "torch.distributed.group.WORLD"
            )
        self._group: Any = group or dist.group.WORLD
        self.timeout, self.buffers = timeout, Buffers()
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        self.bytes_sent = 0  # of payloads, to other ranks
        self.reads_back = True  # whether the host may wait for the device
        self._history = _HISTORIES.setdefault(self._group, _History())

    @functools.cached_property
    def device(self) -> torch.device:
        """One that the group can send from."""
        kinds = device_types(self._group)
        return torch.empty(0, device="cpu" if "cpu" in kinds or not kinds else kinds[0]).device

    def next_number(self) -> int:
        """The same on every rank, and new for each call on this group."""
        self._history.calls += 1
        return self._history.calls

    @contextlib.contextmanager
    def exclusive(self, call: Call) -> Iterator[None]:
        """Keeps other threads' collectives out from between an agreement and its payloads.

        Nothing tells which of two threads' calls meets which on another rank, so a call that
        overlaps another is a mistake. It waits for its turn, to tell the other ranks.
        """
        lock = self._history.lock
        if not lock.acquire(blocking=False):
            call.problem = call.problem or RuntimeError(
                "two threads use one process group at once, so the ranks could pair the wrong "
                "calls; give each thread a process group of its own"
            )
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """For slow work that each rank does alone. If one fails, all raise at the block's end."""
        call = Call("load")
        with call.noting_mistakes():
            yield
        with self.exclusive(call):
            dist.barrier(self._group)  # under the group's own, longer timeout
            self.agree(call.settings, call.problem)

    def gather(self, name: str, value: Any) -> list[Any]:
        """Every rank's value, which travels as JSON."""
        call, text = Call(name), bytearray(json.dumps(value).encode())
        rows = torch.frombuffer(text, dtype=torch.uint8).to(self.device).repeat(self.ranks)
        sent = [len(text)] * self.ranks
        with self.exclusive(call):
            sizes = self.agree(call.settings, call.problem, sent)
            heard = self.all_to_all(name, rows[:, None], sent, sizes).wait().cpu()
        return [json.loads(part.numpy().tobytes()) for part in heard.split(sizes)]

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
        told = counts if counts and problem is None else [0] * self.ranks
        rows = [count.to_bytes(8, "little", signed=True) + text for count in told]
        sent = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).to(self.device)
        received = torch.empty_like(sent)
        phase = f"agreeing on the sizes for {settings['call']}"
        pending = self._start(phase, received, sent, [], [])
        if problem is None:
            meanwhile()
        pending.wait()

        data, size = received.cpu().numpy().tobytes(), 8 + _NOTE_BYTES
        rows = [data[first : first + size] for first in range(0, len(data), size)]
        if problem is not None or any(row[8:] != text for row in rows):
            error = problem or ValueError(_disagreement([json.loads(row[8:]) for row in rows]))
            vars(error)["_is_on_every_rank"] = True
            raise error
        return [int.from_bytes(row[:8], "little", signed=True) for row in rows]

    def all_to_all(
        self, phase: str, rows: Tensor, sent: list[int], received: list[int]
    ) -> Pending[Tensor]:
        """Of rows of any dtype, by the counts that were agreed."""
        data = materialized(rows).contiguous().view(torch.uint8)
        out = self.buffers.bytes((sum(received), data.shape[1]), rows.device)
        self.bytes_sent += (sum(sent) - sent[self.rank]) * data.shape[1]
        pending = self._start(phase, out, data, received, sent)
        return pending._then(lambda _: out.view(rows.dtype))

    def _start(
        self, phase: str, out: Tensor, data: Tensor, received: list[int], sent: list[int]
    ) -> Pending[None]:
        history, timeout = self._history, datetime.timedelta(seconds=self.timeout)
        if history.failure:
            raise ExchangeError(f"earlier, {history.failure}")
        # Without a wait on the host, only the stream waits, under the group's own timeout.
        host_waits = self.reads_back or not out.is_cuda
        options = dist.distributed_c10d.AllToAllOptions()
        if host_waits:  # the collective itself must end too, or this process could not exit
            options.timeout = timeout
        # PyTorch renamed this method within the releases that we support.
        collective = getattr(self._group, "all_to_all_single", None) or self._group.alltoall_base
        start, work = time.monotonic(), collective(out, data, received, sent, options)

        def finish() -> None:
            try:
                work.wait(timeout) if host_waits else work.wait()
            except RuntimeError as error:
                is_late = time.monotonic() - start >= 0.9 * self.timeout
                cause = f"no answer in {self.timeout:g} s" if is_late else "a rank is gone"
                history.failure = (
                    f"rank {self.rank} failed while {phase}: {cause}; make a new process group"
                )
                raise ExchangeError(history.failure) from error

        return Pending(finish)


def _disagreement(notes: list[dict[str, Any]]) -> str:
    for rank, note in enumerate(notes):
        if "problem" in note:
            return f"on rank {rank}: {note['problem']}"
    keys = [key for note in notes for key in note]
    key, rank = next(
        (k, r) for k in keys for r, note in enumerate(notes) if note.get(k) != notes[0].get(k)
    )
    return (
        f"the ranks disagree on the {key}: rank 0 has {notes[0].get(key)}, "
        f"and rank {rank} has {notes[rank].get(key)}"
    )


@contextlib.contextmanager
def process_group(device: str, address: str = "env://") -> Iterator[torch.device]:
    """Gives this rank's device: "cuda" means the GPU of its local rank."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise ValueError(
            "expert parallelism needs a launcher: torchrun --nproc-per-node N -m microscale"
        )
    own = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
    if own.type == "cuda":
        if (own.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"there is no {own}; start one process for each GPU")
        torch.cuda.set_device(own)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(own)
    dist.init_process_group(backend, address, rank=rank, world_size=ranks)
    yield own
    dist.destroy_process_group()  # not after an error, when it could wait for a rank that is gone
