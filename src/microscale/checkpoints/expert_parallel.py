"""Loads a model with its experts sharded over the ranks of a process group."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import get_activation_format
from ..models.distributed import distribute
from ..models.experts import Llama4Block, bias_names, is_experts, layout_of
from ..models.layers import owner_of
from ..parallel.communicator import Communicator
from ..parallel.dispatcher import TokenDispatcher
from ..tensor import unprepared
from ..transformers_private import NAME_KEY
from .checkpoint import AnyTensor, Checkpoint, Progress, no_progress
from .loading import load_weights
from .transforms import with_experts

_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts")


def load_expert_parallel(
    source: Checkpoint,
    activation_format: str | None,
    device: torch.device | str,
    group: Any,
    progress: Progress = no_progress,
) -> Any:
    """Loads like `load_weights`, but with only this rank's share of the experts.

    The all-to-all sends tokens in the activation format, if there is one. Every rank raises if one
    fails, or if they do not all load the same model.
    """
    comm = Communicator(group)
    with comm.raise_on_all_ranks():
        experts, top_k = _routing(source, comm.world_size)
        format = get_activation_format(activation_format or source.record.activation_format)
        dispatcher = TokenDispatcher(comm, experts, format)
        check = ReplicaCheck(source, comm, dispatcher.partition.expert_ranges)
    check.compare_headers()
    with comm.raise_on_all_ranks():
        check.hash_other_experts()
        model = load_weights(check.own_part(), activation_format, device, progress)
    check.compare_values()
    distribute(model, dispatcher, top_k)
    return model


def _routing(source: Checkpoint, ranks: int) -> tuple[int, int]:
    """Returns the number of experts in each layer, and the router's top-k."""
    stacks = [source.tensors[name] for name, w in source.packable.items() if w.kind == "experts"]
    if not stacks or not all(stored.is_packed for stored in stacks):
        raise ValueError(
            f"expert parallelism needs packed experts, which {source.name} lacks; "
            "a recipe such as mxfp4_moe packs them"
        )
    counts = {stored.shape[0] for stored in stacks}
    modules = [module for module in source.skeleton.modules() if is_experts(module)]
    for module in modules:
        _check_shardable(module, source.name)
    config = source.skeleton.config.get_text_config()
    top_k = next((getattr(config, key) for key in _TOP_K_KEYS if hasattr(config, key)), None)
    if layout_of(modules[0]).block_adapter is Llama4Block:
        top_k = 1  # Each choice is a row of its own.
    if len(counts) > 1 or not isinstance(top_k, int):
        raise ValueError(f"the layers of {source.name} do not all route alike")
    if min(counts) < ranks:
        raise ValueError(f"{source.name} has {min(counts)} experts, too few for {ranks} ranks")
    return min(counts), top_k


def _check_shardable(experts: nn.Module, source: str) -> None:
    """Raises unless these experts are an MLP whose own tensors all have a row for each expert."""
    layout, kind = layout_of(experts), type(experts).__name__
    if len(layout.weights) != 2:
        raise ValueError(f"expert parallelism cannot split the {kind} of {source}; load it whole")
    own = [*experts.named_parameters(recurse=False), *experts.named_buffers(recurse=False)]
    if extra := sorted({name for name, _ in own} - {*layout.weights, *bias_names(experts)}):
        raise ValueError(
            f"expert parallelism cannot split {kind}.{extra[0]} of {source}; load it whole"
        )


_REMEDY = "every rank must load the same checkpoint, with the same recipe and dtype"
# These settings only say where a configuration came from, so ranks may differ in them.
_PROVENANCE = (NAME_KEY, "transformers_version", "architectures", "auto_map")


class ReplicaCheck:
    """Checks that ranks load the same model. Each `compare` raises on all ranks or on none."""

    def __init__(self, source: Checkpoint, comm: Communicator, runs: Sequence[range]) -> None:
        self._source, self._comm, self._runs = source, comm, runs
        self._stacks = {n for n in source.tensors if is_experts(owner_of(source.skeleton, n)[0])}
        self._replica, self._header = _replica_id(source), _header(source)
        self._peers = [comm.rank]  # The ranks that read the same files as this rank.
        self._hashes: dict[str, str] = {}

    def compare_headers(self) -> None:
        gathered = self._comm.gather("comparing checkpoints", [self._replica, self._header])
        keys = dict.fromkeys(key for _, header in gathered for key in header)
        _compare([{key: header.get(key, "none") for key in keys} for _, header in gathered])
        self._peers = [
            rank
            for rank, (replica, _) in enumerate(gathered)
            if rank == self._comm.rank or (replica is not None and replica == self._replica)
        ]

    def own_part(self) -> Checkpoint:
        """Returns the checkpoint with this rank's experts only. Tensors are hashed when read."""
        part = with_experts(self._source, self._runs[self._comm.rank])
        is_one_replica = len(self._peers) == self._comm.world_size
        tensors = {
            name: stored.mapped(functools.partial(self._hashed, name, self._comm.rank))
            for name, stored in part.tensors.items()
            if not (is_one_replica and name in self._stacks)
        }
        return dataclasses.replace(part, tensors=part.tensors | tensors)

    def hash_other_experts(self) -> None:
        others = [rank for rank in range(self._comm.world_size) if rank not in self._peers]
        for rank in others[self._peers.index(self._comm.rank) :: len(self._peers)]:
            for name, stored in with_experts(self._source, self._runs[rank]).tensors.items():
                if name in self._stacks:
                    self._hashed(name, rank, stored.read())

    def compare_values(self) -> None:
        _compare(self._comm.gather("comparing weights", self._hashes))

    def _hashed(self, name: str, rank: int, values: AnyTensor) -> AnyTensor:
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
    """Returns the settings, formats and shapes, which can be compared without reading tensors."""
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
    """Returns a hash of the recipe and of the files' identities, or None if there are no files."""
    if not source.files:
        return None
    # The device number is left out, since a shared file system has a different one on each host.
    statuses = sorted((file.absolute_path.resolve(), file.status) for file in source.files)
    facts = [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in statuses]
    return hashlib.sha256(repr((facts, source.record.origin)).encode()).hexdigest()


def _hash(values: AnyTensor) -> str:
    parts: list[Tensor | None]
    if isinstance(values, Tensor):
        parts = [values]
    else:
        public = unprepared(values)
        global_scale = public.global_scale  # A container may store it per matrix or per row.
        per_row = None if global_scale is None else global_scale.expand(*public.shape[:-1], 1)
        parts = [public.codes, public.scales, per_row]
    digest = hashlib.sha256()
    for part in parts:
        if part is not None and part.numel():
            digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"the hash {digest.hexdigest()[:16]}"
