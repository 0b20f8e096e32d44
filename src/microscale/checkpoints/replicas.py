"""Checks that the ranks of a process group all load the same model.

Each rank hashes the tensors that it loads. Ranks that apply one recipe to the same files share a
replica, and need no more. Where there are several replicas, the ranks of each divide among them
the experts that none of them holds, so that each replica's experts are read once in all.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.layers import is_experts, owner_of
from ..parallel.wire import Wire
from .checkpoint import Checkpoint, Values
from .transforms import with_experts

_REMEDY = "every rank must load the same checkpoint, with the same recipe and dtype"
# These say where a configuration came from, and change no result.
_PROVENANCE = ("_name_or_path", "transformers_version", "architectures", "auto_map")


class ReplicaCheck:
    """The two `compare` methods are collective, and raise on every rank or on none."""

    def __init__(self, source: Checkpoint, wire: Wire, runs: Sequence[range]) -> None:
        self._source, self._wire, self._runs = source, wire, runs
        self._stacks = {n for n in source.tensors if is_experts(owner_of(source.skeleton, n)[0])}
        self._replica, self._header = _replica_id(source), _header(source)
        self._peers = [wire.rank]  # the ranks that share this one's replica
        self._hashes: dict[str, str] = {}

    def compare_headers(self) -> None:
        heard = self._wire.gather("comparing checkpoints", [self._replica, self._header])
        keys = dict.fromkeys(key for _, header in heard for key in header)
        _compare([{key: header.get(key, "none") for key in keys} for _, header in heard])
        self._peers = [
            rank
            for rank, (replica, _) in enumerate(heard)
            if rank == self._wire.rank or (replica is not None and replica == self._replica)
        ]

    def own_part(self) -> Checkpoint:
        """With this rank's experts only. Its tensors are hashed as they are read."""
        part = with_experts(self._source, self._runs[self._wire.rank])
        is_one_replica = len(self._peers) == self._wire.ranks
        tensors = {
            name: stored.mapped(functools.partial(self._hashed, name, self._wire.rank))
            for name, stored in part.tensors.items()
            if not (is_one_replica and name in self._stacks)
        }
        return dataclasses.replace(part, tensors=part.tensors | tensors)

    def hash_other_experts(self) -> None:
        others = [rank for rank in range(self._wire.ranks) if rank not in self._peers]
        for rank in others[self._peers.index(self._wire.rank) :: len(self._peers)]:
            for name, stored in with_experts(self._source, self._runs[rank]).tensors.items():
                if name in self._stacks:
                    self._hashed(name, rank, stored.read())

    def compare_values(self) -> None:
        _compare(self._wire.gather("comparing weights", self._hashes))

    def _hashed(self, name: str, rank: int, values: Values) -> Values:
        run = self._runs[rank]
        which = f", experts {run[0]} to {run[-1]}" if name in self._stacks else ""
        self._hashes[f"values of {name}{which}"] = _hash(values)
        return values


def _compare(reports: Sequence[dict[str, str]]) -> None:
    first: dict[str, tuple[int, str]] = {}
    for rank, report in enumerate(reports):
        for key, value in report.items():
            other, expected = first.setdefault(key, (rank, value))
            if value != expected:
                raise ValueError(
                    f"the ranks disagree on the {key}: rank {other} has {expected:.80}, "
                    f"and rank {rank} has {value:.80}; {_REMEDY}"
                )


def _header(source: Checkpoint) -> dict[str, str]:
    """What can be compared before any tensor is read."""
    settings = _flattened(source.skeleton.config.to_dict())
    return {f"setting {key}": value for key, value in settings.items()} | {
        f"tensor {name}": f"{stored.format} {list(stored.shape)}"
        for name, stored in source.tensors.items()
    }


def _flattened(settings: dict[Any, Any]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": text for inner, text in _flattened(value).items()}
        elif key not in _PROVENANCE:
            flat[str(key)] = json.dumps(value, default=str)
    return flat


def _replica_id(source: Checkpoint) -> str | None:
    """Equal only for one recipe over the very same files, or None if those cannot be found."""
    if not source.files:
        return None
    # A shared file system has another device number on each machine, so that is left out.
    statuses = sorted((file.absolute_path.resolve(), file.status) for file in source.files)
    facts = [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses]
    return hashlib.sha256(repr((facts, source.record.origin)).encode()).hexdigest()


def _hash(values: Values) -> str:
    parts: list[Tensor | None]
    if isinstance(values, Tensor):
        parts = [values]
    else:
        public = values._public()
        whole = public.global_scale  # which a container may hold once, or once for each row
        per_row = None if whole is None else whole.expand(*public.shape[:-1], 1)
        parts = [public.codes, public.scales, per_row]
    digest = hashlib.sha256()
    for part in parts:
        if part is not None and part.numel():
            digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"the hash {digest.hexdigest()[:16]}"
