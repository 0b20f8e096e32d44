"""The fast decoder: chunked prefill and batched decode over its own KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backends import backend_for
from ...backends.interface import MoeBlock
from ..modules import PackedExperts
from .cache import KvCache, RopeTable, Tokens
from .forward import NativeLayers, PortableLayers, native_kernels
from .graphs import GraphedStep
from .network import Network
from .runner import PREFILL_TOKENS, Output, cached_prefix_length


def runs_natively(network: Network) -> bool:
    return native_kernels(network) is not None


def replays_graphs(network: Network) -> bool:
    """Whether decode can use CUDA graphs. Expert parallelism cannot: it syncs with the host."""
    blocks = [block for _, block in network.layers if isinstance(block, MoeBlock)]
    return (
        network.device.type == "cuda"
        and all(type(block.experts) is PackedExperts for block in blocks)
        and backend_for(network.device).FITS_CUDA_GRAPHS
    )


class FastRunner:
    def __init__(self, network: Network, records_experts: bool) -> None:
        self._network, self._rope = network, RopeTable(network)
        self._kernels, self._has_graphs = native_kernels(network), replays_graphs(network)
        self._routed = [block for _, block in network.layers if isinstance(block, MoeBlock)]
        self._records = records_experts and bool(self._routed)
        self._history: list[int] = []  # the tokens in the KV cache, if it holds one sequence
        self._first_length = 0  # the prompt length that set the cached keys' RoPE frequencies
        self._use_slots(1)

    def _use_slots(self, count: int) -> None:
        self._cache = KvCache(self._network, count, self._kernels is not None)
        self._graphed: GraphedStep | None = None
        self._layers = PortableLayers(self._network, self._cache)
        if self._kernels is not None:
            self._layers = NativeLayers(self._network, self._cache, self._kernels)

    def _reserve(self, positions: int) -> None:
        try:
            if self._cache.reserve(positions):
                self._layers.cache_moved()
                self._graphed = GraphedStep(self._graph_step) if self._has_graphs else None
        except BaseException:  # Ctrl-C in a chat may leave only some layers reallocated.
            self._history = []
            self._use_slots(self._cache.slots)
            raise

    def can_batch(self, longest: float) -> bool:
        return True

    def prefill(self, prompts: list[list[int]]) -> Output:
        cached = cached_prefix_length(self._history, prompts) * (not self._records)
        if cached and self._rope.differ(self._first_length, len(prompts[0])):
            cached = 0
        self._first_length = self._first_length if cached else len(prompts[0])
        if len(prompts) != self._cache.slots:
            self._use_slots(len(prompts))
        self._cache.lengths, self._history = [cached] * len(prompts), self._history[:cached]
        self._reserve(max(map(len, prompts)))
        slots_of: dict[tuple[int, ...], list[int]] = {}
        for slot, prompt in enumerate(prompts):
            slots_of.setdefault(tuple(prompt), []).append(slot)

        logits, expert_ids = [], []
        pending = [(slots[0], cached, len(prompt) - cached) for prompt, slots in slots_of.items()]
        for runs in _chunks(pending):
            chunk_logits, chunk_ids = self._prefill(prompts, runs)
            logits.append(chunk_logits)
            expert_ids.append(chunk_ids)
        for first, *others in slots_of.values():
            if others:
                self._cache.copy(first, others)
        self._history = list(prompts[0]) if len(prompts) == 1 else []

        indices = {prompt: index for index, prompt in enumerate(slots_of)}
        order = [indices[tuple(prompt)] for prompt in prompts]
        experts = None
        if self._records:
            each = torch.cat(expert_ids).split([len(prompt) for prompt in slots_of])
            experts = [each[index] for index in order]
        return Output(torch.cat(logits)[order], experts)

    def _prefill(
        self, prompts: list[list[int]], runs: list[tuple[int, int, int]]
    ) -> Sequence[Tensor]:
        ids, slots, positions, sequence_lengths, logit_rows = (list[int]() for _ in range(5))
        for slot, start, rows in runs:
            ids += prompts[slot][start : start + rows]
            slots += [slot] * rows
            positions += range(start, start + rows)
            sequence_lengths += [len(prompts[slot])] * rows
            logit_rows += [len(ids) - 1] * (start + rows == len(prompts[slot]))
            self._cache.lengths[slot] = start + rows
        inputs = self._inputs(ids, slots, positions, sequence_lengths)
        last_rows = torch.tensor(logit_rows, dtype=torch.int64, device=self._network.device)
        return self._forward(Tokens(*inputs, runs, max(positions) + 1), last_rows)

    def decode(self, sequences: list[int], ids: list[int]) -> Output:
        lengths = self._cache.lengths
        positions = [lengths[slot] for slot in sequences]
        self._reserve(max(positions) + 1)
        inputs = self._inputs(ids, sequences, positions, [position + 1 for position in positions])
        if self._graphed:
            logits, expert_ids = self._graphed(*inputs)
        else:
            logits, expert_ids = self._forward(Tokens(*inputs, None, max(positions) + 1))
        for slot in sequences:
            lengths[slot] += 1
        self._history += ids if self._history else []
        return Output(logits, list(expert_ids.split(1)) if self._records else None)

    def _graph_step(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self._forward(Tokens._make((*inputs, None, self._cache.capacity)))

    def _inputs(
        self, ids: list[int], slots: list[int], positions: list[int], sequence_lengths: list[int]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rows = torch.tensor([ids, slots, positions], device=self._network.device).unbind()
        return rows[0], rows[1], rows[2], self._rope(rows[2], sequence_lengths)

    def _forward(self, tokens: Tokens, logit_rows: Tensor | None = None) -> Sequence[Tensor]:
        """Returns logits for `logit_rows` (or all rows), and any expert ids [rows, layers, k]."""
        network, layers, ids = self._network, self._layers, tokens.ids
        hidden = layers.embed(ids)
        if network.embedding_multiplier != 1:
            hidden *= network.embedding_multiplier
        count, top_k = (len(self._routed), self._routed[0].top_k) if self._records else (0, 0)
        expert_ids = ids.new_empty(count, len(ids), top_k)
        hidden = layers.run(hidden, tokens, logit_rows, expert_ids if self._records else None)
        logits = layers.head(hidden)
        if network.logit_divisor != 1:
            logits /= network.logit_divisor
        return logits, expert_ids.transpose(0, 1)


def _chunks(runs: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
    """Packs runs of (slot, start, rows) into prefill chunks, and splits a run that does not fit."""
    chunks: list[list[tuple[int, int, int]]] = []
    room = 0
    for slot, start, rows in runs:
        while rows:
            if room == 0:
                chunks.append([])
                room = PREFILL_TOKENS
            taken = min(rows, room)
            chunks[-1].append((slot, start, taken))
            start, rows, room = start + taken, rows - taken, room - taken
    return chunks
