"""The all-to-all exchange between ranks, with a timeout, and the handshake that precedes it.

gloo aborts on a message that is too long, and leaves stale bytes under one that is too short. So
before a payload, the ranks exchange their settings, row counts and errors in a handshake.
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
from .messages import BufferPool

Result = TypeVar("Result")
Other = TypeVar("Other")

_HEADER_BYTES = 504
_MAX_ERROR_LENGTH = 240


class ExchangeError(RuntimeError, OSError):
    """A rank has died or stalled. The process group cannot be used again."""


class Call:
    """One collective call's settings and first error, which the handshake sends to all ranks."""

    def __init__(self, name: str, is_idle: bool = False) -> None:
        self.name, self.is_idle = name, is_idle  # idle: this rank has no tokens of its own
        self.settings: dict[str, Any] = {"call": name}  # must be equal on all ranks
        self.varying: dict[str, Any] = {}  # must be equal on all ranks, but may change per call
        self.error: Exception | None = None

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # raising now would leave the other ranks waiting
            self.error = self.error or error


@dataclasses.dataclass
class _GroupState:
    """The state that all Communicators of one process group share."""

    calls: int = 0
    failure: str | None = None  # ends the group's use: a late rank could mismatch messages
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)


_GROUP_STATES: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


def is_raised_on_all_ranks(error: Exception) -> bool:
    """Returns whether the other ranks raise too, and so are not left waiting for this rank."""
    return isinstance(error, ExchangeError) or hasattr(error, "_is_on_every_rank")


class Pending(Generic[Result]):
    """The result of an exchange in flight. `wait` may be called any number of times."""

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
    """Runs the handshake and the all-to-all on one process group."""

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
        self.timeout, self.buffers = timeout, BufferPool()
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in the group")
        self.bytes_sent = 0  # payload bytes sent to other ranks
        self.can_sync = True  # whether the host may synchronize with the device
        self._state = _GROUP_STATES.setdefault(self._group, _GroupState())

    @functools.cached_property
    def device(self) -> torch.device:
        """A device that the process group can send from; the CPU if its backend allows."""
        kinds = device_types(self._group)
        return torch.empty(0, device="cpu" if "cpu" in kinds or not kinds else kinds[0]).device

    def next_number(self) -> int:
        """Returns the group's next sequence number, which is the same on every rank."""
        self._state.calls += 1
        return self._state.calls

    @contextlib.contextmanager
    def exclusive(self, call: Call) -> Iterator[None]:
        """Keeps other threads' collectives from running between a handshake and its payloads.

        Ranks could pair two threads' calls in different orders, so overlapping calls are an error.
        The later call still waits for the lock, so that it can report the error to the other ranks.
        """
        lock = self._state.lock
        if not lock.acquire(blocking=False):
            call.error = call.error or RuntimeError(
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
        """Makes every rank raise at the end of a slow `with` block if any rank failed inside it."""
        call = Call("load")
        with call.deferring_errors():
            yield
        with self.exclusive(call):
            dist.barrier(self._group)  # waits under the process group's own, longer timeout
            self.handshake(call)

    def gather(self, name: str, value: Any) -> list[Any]:
        """All-gathers a JSON-serializable value."""
        call, text = Call(name), bytearray(json.dumps(value).encode())
        rows = torch.frombuffer(text, dtype=torch.uint8).to(self.device).repeat(self.world_size)
        sent = [len(text)] * self.world_size
        with self.exclusive(call):
            sizes = self.handshake(call, sent)
            received = self.all_to_all(name, rows[:, None], sent, sizes).wait().cpu()
        return [json.loads(part.numpy().tobytes()) for part in received.split(sizes)]

    def handshake(
        self, call: Call, counts: list[int] | None = None, overlap: Callable[[], Any] = lambda: None
    ) -> list[int]:
        """Sends counts[r] to rank r, and returns the count that each rank sent here.

        Calls `overlap` while waiting. If any rank has an error or different settings, all raise.
        """
        header, error = call.settings | call.varying, call.error
        if error is not None:
            header = {"error": str(error).encode("ascii", "replace")[:_MAX_ERROR_LENGTH].decode()}
        text = json.dumps(header).encode().ljust(_HEADER_BYTES)
        send_counts = counts if counts and error is None else [0] * self.world_size
        rows = [count.to_bytes(8, "little", signed=True) + text for count in send_counts]
        sent = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8).to(self.device)
        received = torch.empty_like(sent)
        phase = f"agreeing on the sizes for {call.name}"
        pending = self._start(phase, received, sent, [], [])
        if error is None:
            overlap()
        pending.wait()

        data, size = received.cpu().numpy().tobytes(), 8 + _HEADER_BYTES
        rows = [data[first : first + size] for first in range(0, len(data), size)]
        if error is not None or any(row[8:] != text for row in rows):
            error = error or ValueError(_disagreement([json.loads(row[8:]) for row in rows]))
            vars(error)["_is_on_every_rank"] = True
            raise error
        return [int.from_bytes(row[:8], "little", signed=True) for row in rows]

    def all_to_all(
        self, phase: str, rows: Tensor, sent: list[int], received: list[int]
    ) -> Pending[Tensor]:
        """Starts sending sent[r] rows to each rank r, and receiving received[r] rows from it."""
        data = materialized(rows).contiguous().view(torch.uint8)
        out = self.buffers.bytes((sum(received), data.shape[1]), rows.device)
        self.bytes_sent += (sum(sent) - sent[self.rank]) * data.shape[1]
        pending = self._start(phase, out, data, received, sent)
        return pending._then(lambda _: out.view(rows.dtype))

    def _start(
        self, phase: str, out: Tensor, data: Tensor, received: list[int], sent: list[int]
    ) -> Pending[None]:
        state, timeout = self._state, datetime.timedelta(seconds=self.timeout)
        if state.failure:
            raise ExchangeError(f"earlier, {state.failure}")
        # When the host must not sync, only the CUDA stream waits, under the group's own timeout.
        host_waits = self.can_sync or not out.is_cuda
        options = dist.distributed_c10d.AllToAllOptions()
        if host_waits:  # the collective must time out too, or this process could not exit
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
                state.failure = (
                    f"rank {self.rank} failed while {phase}: {cause}; make a new process group"
                )
                raise ExchangeError(state.failure) from error

        return Pending(finish)


def _disagreement(headers: list[dict[str, Any]]) -> str:
    for rank, header in enumerate(headers):
        if "error" in header:
            return f"on rank {rank}: {header['error']}"
    keys = [key for header in headers for key in header]
    key, rank = next(
        (k, r)
        for k in keys
        for r, header in enumerate(headers)
        if header.get(k) != headers[0].get(k)
    )
    return (
        f"the ranks disagree on the {key}: rank 0 has {headers[0].get(key)}, "
        f"and rank {rank} has {headers[rank].get(key)}"
    )


@contextlib.contextmanager
def process_group(device: str, address: str = "env://") -> Iterator[torch.device]:
    """Joins torchrun's process group and yields this rank's device; "cuda" is its local GPU."""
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
    dist.destroy_process_group()  # skipped after an error, since it could wait for a dead rank
