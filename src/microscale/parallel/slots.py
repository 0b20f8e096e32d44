"""The buffers of a handshake, in which a payload may travel inline, behind each header.

A receiver cannot know what its peers will send, so it keeps a slot for each, of a size that no call
changes. This uses NumPy, since each small PyTorch operation costs tens of microseconds from a cold
cache.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .handshake import HEADER_BYTES
from .messages import BufferPool, Message


def header_rows(width: int) -> int:
    """Returns how many payload rows a header takes up, so that a message is one matrix."""
    return -(-HEADER_BYTES // width)


class Outbox:
    """The message for each peer, in order of rank.

    Attributes:
        data, sizes: The all-to-all's input and its splits. A rank sends itself nothing.
        inline: The payload's bytes for each rank, this one included. It is empty without a payload.
    """

    def __init__(self, data: np.ndarray, sizes: list[int], inline: Sequence[np.ndarray]) -> None:
        self.data, self.sizes, self.inline = data, sizes, inline

    @classmethod
    def of_headers(cls, rank: int, ranks: int) -> "Outbox":
        sizes = [HEADER_BYTES * (peer != rank) for peer in range(ranks)]
        return cls(np.empty(sum(sizes), np.uint8), sizes, ())

    @classmethod
    def of_payload(cls, rank: int, message: Message, order: Tensor, counts: list[int]) -> "Outbox":
        """Packs the rows, with ours last. Copies of token 0 reserve the room for each header."""
        width, tokens = message.width, order.numpy()
        gap = np.zeros(header_rows(width), np.int64)
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        by_rank = [tokens[first:end] for first, end in bounds]
        own = by_rank.pop(rank)
        spaced = np.concatenate([*(piece for part in by_rank for piece in (gap, part)), own])
        data = message.pack(torch.from_numpy(spaced)).numpy().reshape(-1)

        sizes = [(len(gap) + count) * width * (peer != rank) for peer, count in enumerate(counts)]
        ends = zip(itertools.accumulate(sizes), counts, strict=True)
        inline = [data[end - count * width : end] for end, count in ends]
        inline[rank] = data[sum(sizes) :]
        return cls(data[: sum(sizes)], sizes, inline)

    def write(self, headers: Sequence[bytes]) -> None:
        view, first = self.data.data, 0
        for header, size in zip(headers, self.sizes, strict=True):
            if size:
                view[first : first + HEADER_BYTES] = header
            first += size


class Inbox:
    """A slot for each peer's message, and a gap in this rank's place for the rows that stay here.

    Attributes:
        data, sizes: The all-to-all's output and its splits.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        slot_bytes: int,
        own_bytes: int,
        buffers: BufferPool,
        device: torch.device,
    ) -> None:
        self._rank = rank
        spans = [own_bytes if peer == rank else slot_bytes for peer in range(ranks)]
        *self._starts, size = itertools.accumulate(spans, initial=0)
        # Splits leave no gaps, so the gap becomes part of the slot before it.
        self.sizes = [0 if peer == rank else slot_bytes for peer in range(ranks)]
        if rank:
            self.sizes[rank - 1] += own_bytes
        self._peers_starts = self._starts[:rank] + self._starts[rank + 1 :]
        self._array = buffers.array(size)
        for start in self._peers_starts:  # an earlier call's header must not pass for a new one
            self._array.data[start : start + HEADER_BYTES] = bytes(HEADER_BYTES)
        self.data = torch.from_numpy(self._array[0 if rank else own_bytes :]).to(device)

    def headers(self, own: bytes) -> list[bytes]:
        view = (self._array if self.data.is_cpu else self.data.cpu().numpy()).data
        headers = [bytes(view[start : start + HEADER_BYTES]) for start in self._peers_starts]
        headers.insert(self._rank, own)
        return headers

    def rows(self, counts: list[int], width: int, own: np.ndarray) -> Tensor:
        """Closes the gaps between the ranks' rows, and returns them as one matrix.

        The first peer's rows stay where they are, and the others only move down, in order.
        """
        array, skip = self._array, header_rows(width) * width
        first = end = skip if len(counts) > 1 else 0
        for rank, (start, count) in enumerate(zip(self._starts, counts, strict=True)):
            size = count * width
            if rank == self._rank:
                array[end : end + size] = own
            elif start + skip != end:
                array[end : end + size] = array[start + skip : start + skip + size]
            end += size
        return torch.from_numpy(array[first:end].reshape(-1, width))
