"""Reads an architecture's metadata keys as llama.cpp does. Keys omit the architecture's name."""

import math
from typing import Any

_ZERO_IS_UNSET = (
    *("attention.scale", "embedding_scale", "residual_scale", "expert_weights_scale"),
    *("feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    "rope.scaling.original_context_length",
)
_FLOAT_ENDINGS = (
    *("epsilon", "scale", "scale_linear", "factor", "multiplier", "softcapping"),
    *("freq_base", "freq_base_swa"),
)


def is_float_key(key: str) -> bool:
    """Whether llama.cpp expects a float under this key, rather than an integer."""
    return key.endswith(_FLOAT_ENDINGS)


def under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


class MetadataReader:
    """Checks each value that it hands out, and tracks which keys were read."""

    def __init__(self, prefix: str, metadata: dict[str, Any], source: str) -> None:
        self.source, self._prefix, self._metadata = source, prefix, metadata
        self.taken: set[str] = set()

    def raw(self, key: str, default: Any = None) -> Any:
        self.taken.add(key)
        return self._metadata.get(key, default)

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the key's value. A list with the same item for each layer becomes that item."""
        value = self.raw(key, default)
        is_per_layer = isinstance(value, list) and len(value) == self._metadata.get("block_count")
        return value[0] if is_per_layer and len(set(value)) == 1 else value

    def take(self, key: str, default: float | None = None) -> Any:
        """Returns the key's value, which must be a positive number."""
        value = self.get(key, default)
        if value == 0 and key in _ZERO_IS_UNSET and default is not None:
            value = default
        kind = int | float if is_float_key(key) else int
        if not isinstance(value, kind) or not 0 < value < math.inf:
            raise ValueError(f"{self.source} needs a positive {self._prefix}.{key}, not {value!r}")
        return float(value) if is_float_key(key) else value

    def take_or_zero(self, key: str) -> Any:
        return self.take(key) if self.get(key) else 0

    def per_layer(self, key: str, default: Any = None) -> list[int]:
        """Returns one integer or boolean for each layer. The file may give one for all."""
        value, layers = self.get(key, default), self.take("block_count")
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers or not all(isinstance(item, int) for item in values):
            raise self.refusal(key)
        return values

    def expect(self, value: Any, *keys: str) -> None:
        """Raises if one of the keys is set to another value."""
        for key in keys:
            if self.get(key, value) != value:
                raise self.refusal(key)

    def refusal(self, key: str) -> ValueError:
        return ValueError(f"{self.source} sets {self._prefix}.{key}, which microscale cannot map")
