"""The all-to-all exchange between ranks, with a timeout, and the handshake that guards it.

gloo aborts on a message that is too long, and leaves stale bytes under one that is too short. So a
call starts with a handshake, in which the ranks exchange their settings, row counts and errors.
Over gloo, a payload that fits in the receiver's slot travels inline, in the handshake's own
all-to-all. Any other takes a second one.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import CPU
from ..torch_private import device_types
from .handshake import HEADER_BYTES, Call, Header, read_headers, was_in_a_handshake, write_headers
from .messages import BufferPool, Message, as_bytes
from .slots import Inbox, Outbox, header_rows

Result = TypeVar("Result")
Other = TypeVar("Other")

# The slots of all ranks together. Beside a larger payload, a second all-to-all costs little.
_INBOX_BYTES = 8 << 20
_SPIN_SECONDS = 0.02  # After this long, a millisecond's sleep adds little to a wait.


class ExchangeError(RuntimeError, OSError):
    """A rank has died or stalled. The process group cannot be used again."""


@dataclasses.dataclass(frozen=True)
class Payload:
    """What a call sends: the rows `order` of `message`, of which counts[r] are for rank r."""

    phase: str
    message: Message
    order: Tensor
    counts: list[int]

    def pack(self) -> Tensor:
        return self.message.pack(self.order)


@dataclasses.dataclass
class _GroupState:
    """The state that all Communicators of one process group share."""

    calls: int = 0
    failure: str | None = None  # ends the group's use: a late rank could mismatch messages
    # If gloo's thread freed the failed collective's tensors as Python exits, it would abort.
    failed_work: Any = None
    gpu: torch.device | None = None  # where the last call's tensors were, if not on the CPU
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)


_GROUP_STATES: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


def is_raised_on_all_ranks(error: Exception) -> bool:
    """Returns whether the other ranks raise too, and so are not left waiting for this rank."""
    return isinstance(error, ExchangeError) or was_in_a_handshake(error)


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
    def _device_types(self) -> list[str]:
        return device_types(self._group) or ["cpu"]

    def follow(self, *places: object) -> None:
        """Notes the device of a call's first tensor, since callers need not set the current GPU."""
        for place in places:
            device = place if isinstance(place, torch.device) else getattr(place, "device", None)
            if isinstance(device, torch.device):
                if device != CPU and device.type in self._device_types:
                    self._state.gpu = device
                return

    @property
    def device(self) -> torch.device:
        """The handshake's device: the CPU if the group can send from it, and else the tensors'."""
        if "cpu" in self._device_types:
            return CPU
        known = self._state.gpu or getattr(self._group, "bound_device_id", None)
        return torch.empty(0, device=known or self._device_types[0]).device

    @functools.cached_property
    def _slot_bytes(self) -> int:
        """The longest message of a handshake. Only gloo's TCP transport accepts a shorter one."""
        is_gloo = self.device == CPU and "cpu:gloo" in dist.get_backend_config(self._group)
        transport = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")  # the default only on Linux
        if not is_gloo or sys.platform != "linux" or transport != "TCP":
            return HEADER_BYTES
        return HEADER_BYTES + _INBOX_BYTES // self.world_size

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
            # This waits under the process group's own, longer timeout.
            index = self.device.index
            dist.barrier(self._group, device_ids=None if index is None else [index])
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

    def handshake(self, call: Call, counts: list[int] | None = None) -> list[int]:
        """Sends counts[r] to rank r, and returns the count that each rank sent here.

        If any rank has an error or different settings, all raise.
        """
        outbox = Outbox.of_headers(self.rank, self.world_size)
        _, pending = self._start_handshake(call, counts or [0] * self.world_size, outbox)
        return [header.rows for header in pending.wait()]

    def exchange(
        self, call: Call, payload: Payload | None
    ) -> tuple[list[int], Pending[Tensor] | None]:
        """Runs the handshake, and starts sending `payload`, which is None only after an error.

        Returns the number of rows from each rank, and those rows unless every rank is idle.
        """
        if payload is None or call.error is not None:
            return self.handshake(call), None  # raises on every rank
        counts, width = payload.counts, payload.message.width
        fits = width > 0 and (header_rows(width) + max(counts)) * width < self._slot_bytes
        if call.is_blocking and fits and payload.order.is_cpu:
            outbox = Outbox.of_payload(self.rank, payload.message, payload.order, counts)
        else:
            outbox = Outbox.of_headers(self.rank, self.world_size)
        inbox, pending = self._start_handshake(call, counts, outbox)
        rows = None if outbox.inline else payload.pack()  # while the headers are in flight
        headers = pending.wait()

        received = [header.rows for header in headers]
        if all(header.is_idle for header in headers):
            return received, None
        if all(header.is_inline for header in headers):
            self.bytes_sent += (sum(counts) - counts[self.rank]) * width
            arrived = inbox.rows(received, width, outbox.inline[self.rank])
            return received, Pending(lambda: arrived)
        if rows is None:  # another rank needs the second all-to-all, so all send their rows in it
            rows = torch.from_numpy(np.concatenate(outbox.inline)).view(-1, width)
        return received, self.all_to_all(payload.phase, rows, counts, received)

    def _start_handshake(
        self, call: Call, counts: list[int], outbox: Outbox
    ) -> tuple[Inbox, Pending[list[Header]]]:
        rank, device = self.rank, self.device
        headers = write_headers(call, counts, is_inline=bool(outbox.inline))
        outbox.write(headers)
        own_bytes = len(outbox.inline[rank]) if outbox.inline else 0
        inbox = Inbox(rank, self.world_size, self._slot_bytes, own_bytes, self.buffers, device)
        sent = torch.from_numpy(outbox.data).to(device)
        phase = f"agreeing on the sizes for {call.name}"
        pending = self._start(phase, inbox.data, sent, inbox.sizes, outbox.sizes)
        return inbox, pending._then(lambda _: read_headers(call, inbox.headers(headers[rank])))

    def all_to_all(
        self, phase: str, rows: Tensor, sent: list[int], received: list[int]
    ) -> Pending[Tensor]:
        """Starts sending sent[r] rows to each rank r, and receiving received[r] rows from it."""
        data = as_bytes(rows).contiguous()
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
                if host_waits and _is_queued_on_a_gpu(out):
                    self._poll(work, start + self.timeout)
                work.wait(timeout) if host_waits else work.wait()
            except RuntimeError as error:
                is_late = time.monotonic() - start >= 0.9 * self.timeout
                cause = f"no answer in {self.timeout:g} s" if is_late else "a rank is gone"
                state.failed_work = work
                state.failure = (
                    f"rank {self.rank} failed while {phase}: {cause}; make a new process group"
                )
                raise ExchangeError(state.failure) from error

        return Pending(finish)

    def _poll(self, work: Any, deadline: float) -> None:
        """Waits for a collective on a GPU. NCCL's own timed wait sleeps a millisecond at a time."""
        patience = time.monotonic() + _SPIN_SECONDS
        while not work.is_completed():
            now = time.monotonic()
            if now > deadline:
                # Otherwise the kernel would block its stream, until the watchdog ends the process.
                self._group.abort()
                raise RuntimeError("the collective timed out")
            time.sleep(0.001 if now > patience else 0)


def _is_queued_on_a_gpu(out: Tensor) -> bool:
    return out.is_cuda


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
