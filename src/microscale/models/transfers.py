"""Moves several tensors between a device and the host as one message, since each copy waits."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Pinned memory cannot be swapped out, so a larger message goes through pageable memory.
_MOST_PINNED_BYTES = 128 << 20
_LEAST_PINNED_BYTES = 1 << 20


def fetch(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the tensors of one device on the host, after a single copy."""
    return parts if not parts or parts[0].is_cpu else _split(_joined(parts).cpu(), parts)


def round_trip(function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """Runs `function` on host copies of `parts`, and returns its result on their device.

    It makes one copy each way, through pinned buffers that the next call overwrites. So the
    function must not keep its arguments, and no gradient passes through.
    """
    device = parts[0].device
    if (link := _links.by_device.get(device)) is None:
        link = _links.by_device[device] = _Link(device)
    return link.send(function(*link.receive(parts)))


def _widest_first(parts: Sequence[Tensor]) -> list[int]:
    """In this order every part of a message is aligned to its element, with no padding."""
    return sorted(range(len(parts)), key=lambda index: -parts[index].itemsize)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    flat = (parts[index].detach().contiguous().view(-1) for index in _widest_first(parts))
    # A tensor of one element counts as contiguous with any stride, but `view` needs 1.
    return torch.cat([part.as_strided(part.shape, (1,)).view(torch.uint8) for part in flat])


def _split(message: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    order = _widest_first(parts)
    pieces = dict(zip(order, message.split([parts[i].nbytes for i in order]), strict=True))
    return [pieces[i].view(part.dtype).view(part.shape) for i, part in enumerate(parts)]


class _Buffer:
    """Pinned bytes that grow by powers of two, since pinning takes far longer than a copy."""

    def __init__(self) -> None:
        self._bytes: Tensor | None = None

    def take(self, count: int) -> Tensor:
        if count > _MOST_PINNED_BYTES:
            return torch.empty(count, dtype=torch.uint8, device="cpu")
        if self._bytes is None or count > len(self._bytes):
            size = max(1 << (count - 1).bit_length(), _LEAST_PINNED_BYTES)
            with torch.inference_mode(False):  # It is also written outside that mode.
                self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        return self._bytes[:count]


class _Link:
    """One thread's buffers for one device. All layers and models share them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._inbound, self._outbound, self._sent = _Buffer(), _Buffer(), self._runtime.Event()

    def receive(self, parts: Sequence[Tensor]) -> list[Tensor]:
        message = _joined(parts)
        return _split(self._inbound.take(len(message)).copy_(message), parts)

    def send(self, result: Tensor) -> Tensor:
        # The last copy may still be reading the buffer if it is on another stream. On the same
        # stream `receive` has waited for it, and this returns at once.
        self._sent.synchronize()
        staged = self._outbound.take(result.nbytes).view(result.dtype).view(result.shape)
        is_pinned = result.nbytes <= _MOST_PINNED_BYTES
        sent = staged.copy_(result.detach()).to(self._device, non_blocking=is_pinned)
        self._sent.record(self._runtime.current_stream(self._device))
        return sent


class _Links(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, _Link] = {}


_links = _Links()
