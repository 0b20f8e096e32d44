"""Whole tensors and whole scale groups, from the pieces that a trainer sends."""

import copy
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..checkpoints.checkpoint import AnyTensor, format_name
from ..checkpoints.finite import check_values
from ..checkpoints.values import concatenate, stack
from ..ops.codec import amax_of
from ..tensor import QuantizedTensor
from .intake import Intake, Piece


def whole_tensors(
    intake: Intake, pieces: Iterator[Piece], device: torch.device
) -> Iterator[tuple[str, AnyTensor]]:
    """Quantized where the plan says so. A stack's experts are quantized as they come."""
    matrices: dict[tuple[str, int], dict[int, Piece]] = {}
    experts: dict[str, dict[int, AnyTensor]] = {}
    for piece in sharing_scales(intake, pieces, device):
        name, expert, matrix, count = piece.place
        if expert is None:
            yield name, _finished(intake, piece, device)
            continue
        own = matrices.setdefault((name, expert), {})
        if len(own) + 1 < count:
            own[matrix] = piece._replace(values=copy_of(piece.values))
            continue
        parts = matrices.pop((name, expert)) | {matrix: piece}
        joined = _joined([parts[index] for index in range(count)])
        values = _finished(intake, joined, device)
        done = experts.setdefault(name, {})
        done[expert] = copy_of(values) if values is piece.values else values
        if len(done) == len(intake.slots[name]):
            yield name, stack(len(done), experts.pop(name).pop)


def sharing_scales(
    intake: Intake, pieces: Iterator[Piece], device: torch.device | None = None
) -> Iterator[Piece]:
    """Quantizes each scale group once all of it has come. Other pieces pass as they are.

    So does a matrix that comes quantized, which keeps its own global scale.
    """
    waiting: dict[frozenset[str], list[Piece]] = {}
    amaxes: dict[frozenset[str], Tensor | None] = {}  # a tied weight may come again later
    for piece in pieces:
        group = intake.scale_groups.get(intake.first_names[piece.place.name])
        if group is None:
            yield piece
            continue
        members = waiting.setdefault(group, [])
        if group not in amaxes:
            if {intake.first_names[member.place.name] for member in (*members, piece)} != group:
                members.append(piece._replace(values=copy_of(piece.values)))
                continue
            amaxes[group] = _amax_of_floats([*members, piece])
        members.append(piece)
        while members:
            key, place, values = members.pop(0)
            values = values if device is None else values.to(device)
            values = intake.quantized(key, place, values, intake.recipe.scale_rule, amaxes[group])
            yield Piece(key, place, values)
    for key, _, _ in itertools.chain(*waiting.values()):
        raise ValueError(
            f"{key} shares its global scale with a matrix that the weights lack; "
            "send a layer's matrices in one call"
        )


def _amax_of_floats(pieces: list[Piece]) -> Tensor | None:
    floats = [piece.values for piece in pieces if isinstance(piece.values, Tensor)]
    return amax_of(floats) if floats else None


def _finished(intake: Intake, piece: Piece, device: torch.device) -> AnyTensor:
    key, place, values = piece
    if place.name in intake.formats:
        return intake.quantized(key, place, values.to(device), intake.recipe.scale_rule)
    check_values(key, values)
    return values


def _joined(parts: list[Piece]) -> Piece:
    """An expert's gate and up, as the one matrix that a fresh model would quantize."""
    first, key = parts[0], " or ".join(part.key for part in parts)
    if len(parts) == 1:
        return first
    if len({isinstance(part.values, Tensor) for part in parts}) > 1:
        raise ValueError(f"{key} is quantized and the other is not; send them alike")
    values = concatenate([part.values for part in parts], 0)
    if format_name(values) != format_name(first.values) and isinstance(values, QuantizedTensor):
        raise ValueError(f"{key} ends inside a block of {format_name(first.values)}; send floats")
    return Piece(key, first.place, values)


def copy_of(values: AnyTensor) -> AnyTensor:
    return values.clone() if isinstance(values, Tensor) else copy.deepcopy(values)
