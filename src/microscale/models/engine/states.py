"""The layers' states: pools of pages and slots, the page tables, and saved prefixes.

A running sequence has a row in each kind's table. A saved prefix is a copy of such a row, and both
hold references to their pages. Only the sequence that allocated a page writes to it, and only past
the positions that others read, so a sequence that continues a prefix copies at most its last page.
"""

import math
import mmap
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends.primitives import PAGE
from .prefixes import PrefixIndex
from .program import Pool, StateKind

IDLE_BYTES = 256 << 20  # Pools do not grow while saved prefixes alone hold more than this.
_MAX_PREFIXES = 2048
_GROWTH = 1.125
# Growth invalidates CUDA graphs, so under them a pool doubles, and gains at least this many pages.
_GRAPH_PAGES = 256


@dataclass(slots=True)
class Prefix:
    length: int
    pages: list[np.ndarray]  # For each kind, a table row.
    experts: np.ndarray | None
    used: int  # The step in which it was last saved or found.


class Match(NamedTuple):
    length: int  # The tokens whose states can be reused.
    prefix: Prefix | None
    shared: int  # The most tokens in common with any prefix, even if their states are gone.


class _Pages:
    """The pages of one kind of state. A recurrent slot counts as a page."""

    def __init__(self, kind: StateKind, pools: dict[int, Pool]) -> None:
        self.kind, self.pools = kind, list(pools)
        self.page_bytes = sum(math.prod(p.shape) * p.dtype.itemsize for p in pools.values())
        self.table = np.full((0, 1), -1, np.int64)
        self.references = np.zeros(0, np.int32)  # For each page, from tables and prefixes.
        self.saved = np.zeros(0, np.int32)  # From prefixes alone.

    def columns(self, length: int) -> int:
        return 1 if self.kind.is_recurrent else -(-length // PAGE)

    def first_seen(self, position: int) -> int:
        """Returns the first column that a query at `position` reads."""
        return max(position + 1 - self.kind.window, 0) // PAGE if self.kind.window else 0

    def hold(self, pages: np.ndarray, change: int, is_saved: bool = False) -> None:
        held = pages[pages >= 0]
        self.references[held] += change
        if is_saved:
            self.saved[held] += change

    def fit_table(self, row: int, columns: int) -> None:
        height, width = self.table.shape
        if row >= height or columns > width:
            more = (row + 1) * (row >= height), columns * (columns > width)
            self.table = np.pad(self.table, [(0, count) for count in more], constant_values=-1)


class States:
    """Holds no reference to the model, so it can outlive an engine.

    With `has_scratch`, page 0 of every pool belongs to no sequence, and takes padding rows' writes.
    The pools stay within `budget` bytes, except for a lone sequence if the budget is not `is_hard`.
    """

    def __init__(
        self, kinds: list[StateKind], pools: list[Pool], device: torch.device, has_scratch: bool
    ) -> None:
        self.budget, self.is_hard, self.idle_bytes = 0, False, IDLE_BYTES
        self.clock = 0  # It counts steps.
        self.moves = 0  # It counts changes of the pools' addresses and sizes.
        self.pools = [torch.empty(0, *p.shape, dtype=p.dtype, device=device) for p in pools]
        self.prefixes: PrefixIndex[Prefix] = PrefixIndex()
        self._scratch, self._rows = int(has_scratch), set[int]()
        self._free_rows: list[int] = []
        self._kinds = [
            _Pages(kind, {index: pool for index, pool in enumerate(pools) if pool.table == table})
            for table, kind in enumerate(kinds)
        ]
        for pages in self._kinds if has_scratch else ():
            self._resize(pages, 1)
            pages.references[0] = 1

    @property
    def nbytes(self) -> int:
        return sum(len(pages.references) * pages.page_bytes for pages in self._kinds)

    def bytes_needed(self, length: int) -> int:
        """Returns the least memory in which a sequence can grow to `length`, a page at a time."""
        total = 0
        for pages in self._kinds:
            window = pages.kind.window
            count = min(pages.columns(length), pages.columns(window) + 2 if window else length)
            total += (count + self._scratch) * pages.page_bytes
        return total

    def tables(self, rows: list[int], length: int) -> list[np.ndarray]:
        return [pages.table[rows, : pages.columns(length)] for pages in self._kinds]

    def find(self, key: bytes) -> Match:
        """Finds the longest start of `key` whose states are all saved."""
        length, best, most = 0, None, 0
        for shared, other in self.prefixes.nearest(key):
            if shared <= length:
                break
            most, prefix = max(most, shared), self.prefixes.items[other]
            # A recurrent state cannot be rewound, and a window has lost its early pages.
            if all(
                shared == prefix.length
                if pages.kind.is_recurrent
                else row[min(pages.first_seen(shared), len(row) - 1)] >= 0
                for pages, row in zip(self._kinds, prefix.pages, strict=True)
            ):
                length, best = shared, other
        if best is None:
            return Match(0, None, most)
        prefix = self.prefixes.items[best]
        prefix.used = self.clock
        self.prefixes.put(best, prefix)
        return Match(length, prefix, most)

    def open(self, match: Match, length: int) -> int | None:
        """Returns a table row that continues `match`, or None if `length` tokens do not fit."""
        row, start = self._free_rows.pop() if self._free_rows else len(self._rows), match.length
        self._rows.add(row)
        for index, pages in enumerate(self._kinds):
            pages.fit_table(row, pages.columns(length))
            if match.prefix:
                seen = slice(pages.first_seen(start), pages.columns(start))
                pages.table[row, seen] = match.prefix.pages[index][seen]
                pages.hold(pages.table[row], 1)
        for pages in self._kinds:
            # A window's pages come a chunk at a time, since most are soon freed again.
            end = min(start + PAGE, length) if pages.kind.window else length
            if not (self._unshare(pages, row, start) and self._fill(pages, row, start, end)):
                self.close(row)
                return None
        return row

    def extend(self, row: int, start: int, end: int) -> bool:
        """Allocates the pages of positions `start` to `end`, and returns whether they fit."""
        if all(self._fill(pages, row, start, end) for pages in self._kinds):
            return True
        for pages in self._kinds:  # One window must not keep the room that another needs.
            if pages.kind.window:
                ahead = pages.table[row, pages.columns(start + PAGE) :]
                pages.hold(ahead, -1)
                ahead[:] = -1
        return False

    def slide(self, row: int, position: int) -> None:
        """Frees the window pages that no query from `position` on can see."""
        for pages in self._kinds:
            if first := pages.first_seen(position):
                pages.hold(pages.table[row, :first], -1)
                pages.table[row, :first] = -1

    def close(self, row: int) -> None:
        for pages in self._kinds:
            pages.hold(pages.table[row], -1)
            pages.table[row] = -1
        self._rows.remove(row)
        self._free_rows.append(row)

    def save(
        self, row: int, key: bytes, length: int, experts: np.ndarray | None, goes_on: bool
    ) -> None:
        """Saves a row's first `length` tokens. If it `goes_on`, its recurrent state is copied."""
        if known := self.prefixes.items.get(key):
            known.used = self.clock
            self.prefixes.put(key, known)
            return
        if len(self.prefixes.items) >= _MAX_PREFIXES:
            self._evict()
        prefix = Prefix(length, [], experts, self.clock)
        for pages in self._kinds:
            own = pages.table[row, : pages.columns(length)].copy()
            # One more page of a window serves a prompt that differs in the last few tokens.
            own[: pages.first_seen(length - PAGE)] = -1
            pages.hold(own, 1, is_saved=True)
            prefix.pages.append(own)
        self.prefixes.put(key, prefix)
        for pages in self._kinds if goes_on else ():
            if pages.kind.is_recurrent:  # If no slot is free, this evicts the prefix again.
                self._unshare(pages, row, length)

    def keep_only(self, starts: tuple[bytes, ...]) -> None:
        for key in [key for key in self.prefixes.items if not key.startswith(starts)]:
            self._evict(key)

    def shrink(self, size: int) -> None:
        """Evicts prefixes until the pools fit in `size` bytes. No sequence may be open."""
        while self.prefixes.items and self._idle() > size:
            self._evict()
        for pages in self._kinds if self.nbytes > size else ():
            self._compact(pages)

    def _unshare(self, pages: _Pages, row: int, position: int) -> bool:
        """Gives the row its own copy of a partly filled page that it is about to write."""
        column = 0 if pages.kind.is_recurrent else position // PAGE

        def is_shared() -> bool:
            return pages.table[row, column] >= 0 and pages.references[pages.table[row, column]] > 1

        if is_shared() and len(new := self._allocate(pages, 1)):
            old = pages.table[row, column]
            for index in pages.pools:
                self.pools[index][int(new[0])] = self.pools[index][int(old)]
            pages.references[old] -= 1
            pages.table[row, column] = new[0]
        return not is_shared()

    def _fill(self, pages: _Pages, row: int, start: int, end: int) -> bool:
        first, last = 0 if pages.kind.is_recurrent else start // PAGE, pages.columns(end)
        pages.fit_table(row, last)
        if pages.table[row, last - 1] >= 0:
            return True
        count = np.count_nonzero(pages.table[row, first:last] < 0)
        new = self._allocate(pages, int(count))
        pages.table[row, last - len(new) : last] = new
        return len(new) > 0

    def _allocate(self, pages: _Pages, count: int) -> np.ndarray:
        """Returns the lowest `count` free pages, or none. It may renumber other kinds' pages."""
        while len(free := np.flatnonzero(pages.references == 0)) < count:
            missing = count - len(free)
            oldest = next(iter(self.prefixes.items.values()), None)
            # The last step's prefixes are spared, since waiting requests are about to use them.
            is_stale = oldest and oldest.used < self.clock - 1 and self._idle() > self.idle_bytes
            if not is_stale and self._grow(pages, missing):
                continue
            if oldest:
                self._evict()
                continue
            others = [other for other in self._kinds if other is not pages]
            spare = sum(np.count_nonzero(p.references == 0) * p.page_bytes for p in others)
            if self.nbytes - spare + missing * pages.page_bytes <= self.budget:
                for other in others:
                    self._compact(other)
            elif not self.is_hard and len(self._rows) == 1:
                self._resize(pages, int((len(pages.references) + missing) * _GROWTH))
            else:
                return free[:0]
        pages.references[free[:count]] = 1
        return free[:count]

    def _grow(self, pages: _Pages, missing: int) -> bool:
        room = (self.budget - self.nbytes) // max(pages.page_bytes, 1) - missing
        if room < 0:
            return False
        needed = len(pages.references) + missing
        more = int(needed * (_GROWTH - 1))
        if self._scratch:
            more = needed if pages.kind.is_recurrent else max(needed, _GRAPH_PAGES)
        # Half of the room is left for the other kinds.
        self._resize(pages, needed + min(more, room // 2))
        return True

    def _idle(self) -> int:
        return sum(
            int(np.count_nonzero((p.saved > 0) & (p.saved == p.references))) * p.page_bytes
            for p in self._kinds
        )

    def _evict(self, key: bytes | None = None) -> None:
        """Drops a prefix, by default the least recently used."""
        prefix = self.prefixes.pop(key or next(iter(self.prefixes.items)))
        for pages, row in zip(self._kinds, prefix.pages, strict=True):
            pages.hold(row, -1, is_saved=True)

    def _resize(self, pages: _Pages, count: int) -> None:
        self.moves += 1
        for index in pages.pools:  # One layer at a time, so that only one exists twice.
            self.pools[index] = _grown(self.pools[index], count)
        more = (0, count - len(pages.references))
        pages.references, pages.saved = np.pad(pages.references, more), np.pad(pages.saved, more)

    def _compact(self, pages: _Pages) -> None:
        """Frees the memory of unused pages, and renumbers the others."""
        used = np.flatnonzero(pages.references)
        if len(used) == len(pages.references):
            return
        self.moves += 1
        for index in pages.pools:
            pool = self.pools[index]
            self.pools[index] = pool[torch.from_numpy(used).to(pool.device)]
        numbers = np.full(len(pages.references) + 1, -1)  # The last entry maps -1 to itself.
        numbers[used] = np.arange(len(used))
        pages.table, kind = numbers[pages.table], self._kinds.index(pages)
        for prefix in self.prefixes.items.values():
            prefix.pages[kind] = numbers[prefix.pages[kind]]
        pages.references, pages.saved = pages.references[used], pages.saved[used]


def _grown(pool: Tensor, count: int) -> Tensor:
    shape = (count, *pool.shape[1:])
    size = math.prod(shape) * pool.itemsize
    if pool.untyped_storage().nbytes() >= size:
        return pool.as_strided(shape, pool.stride())
    if pool.is_cpu:
        # Mapped memory costs nothing until it is written, so most growth needs no copy. Unlike
        # the heap's, it also goes back to the system as soon as it is freed.
        memory = mmap.mmap(-1, 4 * size, access=mmap.ACCESS_COPY)
        grown = torch.frombuffer(memory, dtype=pool.dtype)[: math.prod(shape)].view(shape)
    else:
        grown = pool.new_empty(shape)
    grown[: len(pool)] = pool
    return grown
