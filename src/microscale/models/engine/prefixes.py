"""Keys for token sequences, and the search for those that share the longest prefix with one."""

import bisect
from array import array
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")
_HEADER = 2


def make_key(rope_regime: int, records_experts: bool, tokens: list[int]) -> bytes:
    """Sequences can share states only if both settings are equal, so these come first."""
    return array("i", [rope_regime, records_experts, *tokens]).tobytes()


def shortened(key: bytes, tokens: int) -> bytes:
    return key[: 4 * (_HEADER + tokens)]


def _shared_tokens(key: bytes, other: bytes) -> int:
    count = min(len(key), len(other)) // 4
    differs = np.frombuffer(key, np.int32, count) != np.frombuffer(other, np.int32, count)
    first = int(differs.argmax())
    return (first if differs[first] else count) - _HEADER


class PrefixIndex(Generic[Item]):
    """A mapping whose keys are also kept sorted, which puts those with long common prefixes close.

    `items` has the least recently put key first.
    """

    def __init__(self) -> None:
        self.items: dict[bytes, Item] = {}
        self._sorted: list[bytes] = []

    def put(self, key: bytes, item: Item) -> None:
        if self.items.pop(key, None) is None:
            bisect.insort(self._sorted, key)
        self.items[key] = item

    def pop(self, key: bytes) -> Item:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        return self.items.pop(key)

    def nearest(self, key: bytes) -> Iterator[tuple[int, bytes]]:
        """Yields (tokens in common, key) for keys that share any with `key`, the most first."""
        keys, place = self._sorted, bisect.bisect_left(self._sorted, key)

        def shared(index: int) -> int:
            return _shared_tokens(key, keys[index]) if 0 <= index < len(keys) else 0

        places, counts = [place - 1, place], [shared(place - 1), shared(place)]
        while max(counts) > 0:
            side = int(counts[1] > counts[0])
            yield counts[side], keys[places[side]]
            places[side] += 1 if side else -1
            counts[side] = shared(places[side])
