"""The routing steps of an expert-parallel dispatch. csrc/core/api.h describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from . import native
from .native import buffer


def find_route(ids: Tensor, firsts: Tensor) -> tuple[Tensor, list[int]]:
    (tokens, top_k), ranks = ids.shape, firsts.shape[0] - 1
    order, counts = firsts.new_empty(tokens * min(top_k, ranks)), firsts.new_empty(ranks)
    native.core.find_route(buffer(ids.long()), top_k, *map(buffer, (firsts, order, counts)))
    sent = counts.tolist()
    return order[: sum(sent)], sent


def gather_rows(source: Tensor, span: slice, picks: Tensor, out: Tensor, first: int) -> None:
    nbytes, threads = span.stop - span.start, torch.get_num_threads()
    columns = _columns(source, span.start), _columns(out, first)
    native.core.gather_rows(columns[0], buffer(picks), columns[1], nbytes, threads)


def sort_choices(rows: Tensor, span: slice, experts: range) -> tuple[Tensor, ...]:
    count, top_k = rows.shape[0], (span.stop - span.start) // torch.int32.itemsize
    shapes = [(count * top_k,), (count, top_k), (len(experts),), (len(experts),)]
    picks, places, counts, ends = outputs = [rows.new_empty(s, dtype=torch.int64) for s in shapes]
    ids = _columns(rows, span.start)
    native.core.sort_choices(ids, top_k, experts.start, *map(buffer, outputs))
    return picks[: ends.tolist()[-1] if experts else 0], places, counts, ends


def _columns(matrix: Tensor, first: int) -> tuple[Any, int, int]:
    return buffer(matrix), matrix.shape[0], first
