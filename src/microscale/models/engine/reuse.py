"""Keeps prefixes and CUDA graphs between calls of `generate`.

Prefixes last while the model's values provably stay the same, and graphs while its addresses do.
"""

import contextlib
import itertools
import math
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.primitives import PAGE, Call, Linear, Moe
from ...tensor import QuantizedTensor, storage
from .graphs import Graphs, addresses, device_settings
from .prefixes import make_key
from .requests import Request, Runner
from .runner import LONG_PROMPT, PagedRunner
from .states import IDLE_BYTES, States

# Float weights are checksummed if they have at most _FREE_BYTES, plus one byte for every
# _MACS_PER_BYTE multiply-adds of the longest prompt. That costs about a twentieth of its prefill.
_FREE_BYTES, _MACS_PER_BYTE = 4 << 20, 4096
_SAMPLED_BYTES = 256
_GRAPH_SHARE = 1 / 8  # Shrinking the pools drops the graphs, so this part of the budget may stay.


class _Kept(NamedTuple):
    fingerprint: list[Any] | None
    states: States
    addresses: list[Any] | None
    graphs: Graphs


# These live beside their keys, so that no pickle or copy holds them, and die with them.
_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()
_serials: weakref.WeakKeyDictionary[QuantizedTensor, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


def forget_prefixes(model: Any) -> None:
    _kept.pop(model, None)


@contextlib.contextmanager
def reusing_prefixes(
    model: Any, runner: Runner, requests: list[Request], is_seeded: bool
) -> Iterator[None]:
    """Lends the runner what the model's last call left, and then keeps what this one leaves."""
    longest = max((len(request.prompt) for request in requests), default=0)
    if not isinstance(runner, PagedRunner):
        yield
        return
    # A reused prefix changes the shapes of the matmuls, and so the last bits of most results.
    is_wanted = longest >= LONG_PROMPT and (not is_seeded or _is_batch_invariant(runner))
    fingerprint = _fingerprint(runner, longest) if is_wanted else None
    runner.expects_more = fingerprint is not None
    places = addresses(runner.executor) if runner.has_graphs else None
    if fingerprint is None and places is None:
        if _has_moved(_kept.get(model), runner):
            forget_prefixes(model)
        yield
        return
    # Popping keeps other threads from using the same states.
    if (kept := _kept.pop(model, None)) is not None:
        has_same_values = fingerprint is not None and kept.fingerprint == fingerprint
        has_same_places = places is not None and kept.addresses == places
        if not has_same_values:
            kept.states.keep_only(())
        if has_same_values or has_same_places:
            runner.use(kept.states, kept.graphs if has_same_places else None)
    del kept
    yield
    # The fingerprint covers only the RoPE frequencies of short sequences.
    regime, states = runner.program.rope_regime(1), runner.states
    starts = tuple(make_key(regime, records, []) for records in (False, True))
    states.keep_only(starts if fingerprint else ())
    with torch.inference_mode():
        states.shrink(max(IDLE_BYTES, int(states.budget * _GRAPH_SHARE) if places else 0))
    runner.graphs.follow(states.moves)
    _kept[model] = _Kept(fingerprint, states, places, runner.graphs)


def _has_moved(kept: _Kept | None, runner: PagedRunner) -> bool:
    """Whether graphs were kept for a model that now runs without any, as after `model.cpu()`."""
    return kept is not None and kept.addresses is not None and not runner.has_graphs


def _is_batch_invariant(runner: PagedRunner) -> bool:
    matmuls = [op for _, op in runner.program.instructions if isinstance(op, Linear | Moe)]
    packed = [op for op in matmuls if isinstance(op, Moe) or not isinstance(op.weight, Tensor)]
    is_mxint8 = bool(packed) and all(op.activation_format == "mxint8" for op in packed)
    # A GPU's kernels choose their tiles and splits by the size of the batch.
    return is_mxint8 and runner.program.device.type == "cpu" and not runner.executor.in_pytorch


def _fingerprint(runner: PagedRunner, tokens: int) -> list[Any] | None:
    """Describes all that the states depend on, or returns None if that is unknown or too slow."""
    program, device = runner.program, runner.program.device
    operations = [op for _, op in program.instructions]
    if any(isinstance(op, Call) for op in operations):
        return None
    floats = {id(field): field for op in operations for field in op if isinstance(field, Tensor)}
    allowance = _FREE_BYTES + tokens * sum(map(_macs, operations[:-1])) // _MACS_PER_BYTE
    if sum(tensor.nbytes for tensor in floats.values()) > allowance:
        return None

    def describe(field: Any) -> Any:
        if isinstance(field, Tensor):
            return field.shape, field.dtype, _checksum(field)
        return _identity(field) if isinstance(field, QuantizedTensor) else field

    length = PAGE if program.rope_regime(PAGE) == program.rope_regime(1) else 2
    with torch.inference_mode():
        positions = torch.arange(length, device=device)
        ropes = [_checksum(rope(positions, [length] * length)) for rope in program.ropes]
    return [
        (device_settings(device), ropes),
        (program.kinds, program.routings, runner.executor.pools, runner.has_graphs),
        *((type(op), *map(describe, op)) for op in operations),
    ]


def _macs(op: Any) -> int:
    if isinstance(op, Moe):
        return op.routing.width // 2 * sum(math.prod(w.shape[1:]) for w in (op.gate_up, op.down))
    return math.prod(op.weight.shape) if isinstance(op, Linear) else 0


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _identity(tensor: QuantizedTensor) -> tuple[int, ...]:
    """A packed weight that changes becomes a new object. A sample catches writes to its buffers."""
    held = storage(tensor)
    parts = [x.flatten() for x in (held.codes, held.scales, held.global_scale) if x is not None]
    samples = (_checksum(part[:: len(part) // _SAMPLED_BYTES | 1].clone()) for part in parts)
    return _serials.setdefault(tensor, next(_counter)), *samples
