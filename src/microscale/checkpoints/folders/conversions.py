"""Applies transformers' weight converters, which split, join or reorder a folder's tensors.

Kimi's tower, for example, is published with one `wqkv`, and MiniMax-M3 with `gate_proj` and
`up_proj` where the model has `gate_up_proj`.
"""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import FORMATS
from ..checkpoint import ALL, AnyTensor, LazyTensor
from ..values import as_matrix, concatenate, stack, take
from .naming import KeyMap

_Inputs = list[tuple[str, str]]  # A converter's inputs, each as (key, the pattern that it matches)


class _Group(NamedTuple):
    rule: Any  # The reversed converter.
    key: str
    parts: _Inputs


class Converter(KeyMap):
    def _run(
        self, rule: Any, name: str, parts: _Inputs, read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        rule = copy.deepcopy(rule)
        for key, pattern in parts:
            rule.add_tensor(name, key, pattern, functools.partial(read, key))
        model = self._whole._skeleton if self._whole else self._skeleton
        made = rule.convert(name, model=self._skeleton, config=model.config)
        return {target: v[0] if isinstance(v, list) else v for target, v in made.items()}

    def _rule_for(self, pattern: str) -> Any:
        rules = (self._whole._converters if self._whole else []) + self._converters
        return next(rule for rule in rules if pattern in rule.source_patterns)

    def converted(
        self, name: str, parts: _Inputs, tensors: Mapping[str, LazyTensor], source: str
    ) -> dict[str, LazyTensor]:
        """Returns the state dict entries that a converter makes of `parts`, lazily."""
        for pattern in {pattern for _, pattern in parts if "*" in pattern}:
            # A stack is merged in order, so a gap in its numbering would shift later experts.
            for place, key in enumerate(key for key, own in parts if own == pattern):
                if str(place) != re.findall(r"[._](\d+)\.", key)[-1]:
                    raise ValueError(f"{source} lacks parts of {name}: the one before {key}")

        def run(read: Callable[[str], Tensor]) -> dict[str, Tensor]:
            try:
                return self._run(self._rule_for(parts[0][1]), name, parts, read)
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"{source} lacks parts of {name}, or their shapes differ"
                ) from error

        own = {key: tensors[key] for key, _ in parts}
        if any(stored.is_packed for stored in own.values()):
            return _moved_rows(name, own, run)
        first = own[parts[0][0]]

        def lazy(target: str, shape: torch.Size) -> LazyTensor:
            def read(part: slice = ALL) -> Tensor:
                return run(lambda key: own[key].read())[target][part]

            nbytes = first.nbytes * shape.numel() // max(first.count, 1)
            return LazyTensor(tuple(shape), first.format, nbytes, read)

        on_meta = run(lambda key: torch.empty(own[key].shape, device="meta"))
        return {target: lazy(target, meta.shape) for target, meta in on_meta.items()}


def _moved_rows(
    name: str, parts: dict[str, LazyTensor], run: Callable[..., dict[str, Tensor]]
) -> dict[str, LazyTensor]:
    """Converts packed tensors, by tracing where the converter puts each of their rows."""
    key, first = next((key, part) for key, part in parts.items() if part.is_packed)
    refusal = ValueError(f"microscale cannot make {name} of the quantized {key}")
    if any((p.format, p.shape[-1]) != (first.format, first.shape[-1]) for p in parts.values()):
        raise refusal
    # Row r is traced as [2r, 2r + 1], so that any change within a row shows.
    heights = [part.count // part.shape[-1] for part in parts.values()]
    marks = torch.arange(2 * sum(heights), dtype=torch.float64).view(-1, 2).split(heights)
    traces = {k: m.view(*p.shape[:-1], 2) for (k, p), m in zip(parts.items(), marks, strict=True)}
    format = FORMATS[first.format].by_rows()

    def lazy(trace: Tensor) -> LazyTensor:
        rows = trace[..., 0].long() // 2
        if trace.ndim not in (2, 3) or not trace.equal(torch.stack([2 * rows, 2 * rows + 1], -1)):
            raise refusal

        def read(part: slice = ALL) -> AnyTensor:
            joined = concatenate([as_matrix(stored.read()) for stored in parts.values()], 0)
            if rows.ndim == 1:
                return take(joined, 0, rows[part])
            return stack(len(rows[part]), lambda expert: take(joined, 0, rows[part][expert]))

        nbytes = first.nbytes * rows.numel() // heights[0]
        return LazyTensor((*rows.shape, first.shape[-1]), format.name, nbytes, read)

    return {target: lazy(trace) for target, trace in run(traces.__getitem__).items()}


class Reverter(Converter):
    """Gives float tensors their published form again, since other engines know only that."""

    def __init__(self, skeleton: Any, tensors: Mapping[str, LazyTensor]) -> None:
        super().__init__(skeleton)
        rules = (self._whole or self)._converters
        reversed_rules = [rule.reverse_transform() for rule in reversed(rules)]
        groups: dict[str, _Group] = {}
        for name in sorted(tensors, key=self._rules.dot_natural_key):
            if self.expert_keys(name, always=False) is None:
                for rule in reversed_rules:
                    key, pattern = rule.rename_source_key(name)
                    if pattern is not None:
                        groups.setdefault(key, _Group(rule, key, [])).parts.append((name, pattern))
                        break
        self._groups = {name: group for group in groups.values() for name, _ in group.parts}
        # Packed tensors keep the model's own names, and so do the floats that are stored with them.
        self.unpublished = [
            name
            for name, group in self._groups.items()
            if any(tensors[other].is_packed for other, _ in group.parts)
        ]
        self.reverted_matrices: list[str] = []  # The keys of those that `revert` has made.
        self._waiting: dict[str, Tensor] = {}

    def reverts(self, name: str) -> bool:
        return name in self._groups and name not in self.unpublished

    def revert(self, name: str, values: Tensor) -> dict[str, Tensor]:
        """Returns the tensors to store by key, once everything that they are made of has come."""
        rule, key, parts = self._groups[name]
        self._waiting[name] = values
        if any(other not in self._waiting for other, _ in parts):
            return {}
        own = {other: self._waiting.pop(other) for other, _ in parts}
        try:
            made = self._run(rule, key, parts, own.__getitem__)
            stored = {self._in_file(key): tensor for key, tensor in made.items()}
            if self._restores(stored, own):
                self.reverted_matrices += [key for key, made in stored.items() if made.ndim >= 2]
                return stored
        except (RuntimeError, ValueError, NotImplementedError):
            pass  # Some converters have no true inverse.
        return {self.key(other): tensor for other, tensor in own.items()}

    def _restores(self, stored: dict[str, Tensor], original: dict[str, Tensor]) -> bool:
        keys = sorted(stored, key=self._rules.dot_natural_key)
        places = [self._in_model(key) for key in keys]
        parts = [(key, p) for key, (_, p) in zip(keys, places, strict=True) if p is not None]
        if len(parts) != len(keys):
            return False
        again = self._run(self._rule_for(parts[0][1]), places[0][0], parts, stored.__getitem__)
        return again.keys() == original.keys() and all(
            again[name].dtype == tensor.dtype and again[name].equal(tensor)
            for name, tensor in original.items()
        )
