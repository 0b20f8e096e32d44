"""The lean decoder: keeps the sequences' cache, and takes their tokens through the layers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backends import backend_for, reference
from ..modules import PackedExperts
from .cache import Cache, Rotations, Tokens
from .graphs import Replayed
from .network import ExpertsBlock, Network
from .portable import PortableLayers
from .runner import PREFILL_TOKENS, Output, shared_length


def runs_natively(network: Network) -> bool:
    if network.device.type != "cpu":
        return False  # and a GPU machine need not have the native core
    from .native import can_run

    return can_run(network)


def replays_graphs(network: Network) -> bool:
    """Only the Triton kernels, with experts on one rank, never read their counts back."""
    blocks = [block for _, block in network.layers if isinstance(block, ExpertsBlock)]
    return (
        network.device.type == "cuda"
        and all(type(block.experts) is PackedExperts for block in blocks)
        and backend_for(network.device) is not reference
    )


class LeanRunner:
    def __init__(self, network: Network, records_experts: bool) -> None:
        self._network, self._rotations = network, Rotations(network)
        self._is_native, self._has_graphs = runs_natively(network), replays_graphs(network)
        self._routed = [block for _, block in network.layers if isinstance(block, ExpertsBlock)]
        self._records = records_experts and bool(self._routed)
        self._history: list[int] = []  # the tokens in the cache, if it has one sequence
        self._first_length = 0  # of the prompt that the oldest of those came in
        self._use_slots(1)

    def _use_slots(self, count: int) -> None:
        self._cache = Cache(self._network, count, self._is_native)
        self._replayed: Replayed | None = None
        self._layers = PortableLayers(self._network, self._cache)
        if self._is_native:
            from .native import NativeLayers

            self._layers = NativeLayers(self._network, self._cache)

    def _reserve(self, positions: int) -> None:
        try:
            if self._cache.reserve(positions):
                self._layers.cache_moved()
                self._replayed = Replayed(self._graph_step) if self._has_graphs else None
        except BaseException:  # such as Ctrl-C in a chat, with only some layers moved
            self._history = []
            self._use_slots(self._cache.slots)
            raise

    def can_batch(self, longest: float) -> bool:
        return True

    def start(self, prompts: list[list[int]]) -> Output:
        known = shared_length(self._history, prompts) * (not self._records)
        if known and self._rotations.differ(self._first_length, len(prompts[0])):
            known = 0
        self._first_length = self._first_length if known else len(prompts[0])
        if len(prompts) != self._cache.slots:
            self._use_slots(len(prompts))
        self._cache.lengths, self._history = [known] * len(prompts), self._history[:known]
        self._reserve(max(map(len, prompts)))
        slots_of: dict[tuple[int, ...], list[int]] = {}
        for slot, prompt in enumerate(prompts):
            slots_of.setdefault(tuple(prompt), []).append(slot)

        logits, chosen = [], []
        for runs in _chunks([(s[0], known, len(prompt) - known) for prompt, s in slots_of.items()]):
            found, picked = self._prefill(prompts, runs)
            logits.append(found)
            chosen.append(picked)
        for first, *others in slots_of.values():
            if others:
                self._cache.copy(first, others)
        self._history = list(prompts[0]) if len(prompts) == 1 else []

        places = {prompt: index for index, prompt in enumerate(slots_of)}
        order = [places[tuple(prompt)] for prompt in prompts]
        experts = None
        if self._records:
            each = torch.cat(chosen).split([len(prompt) for prompt in slots_of])
            experts = [each[index] for index in order]
        return Output(torch.cat(logits)[order], experts)

    def _prefill(
        self, prompts: list[list[int]], runs: list[tuple[int, int, int]]
    ) -> Sequence[Tensor]:
        ids, slots, positions, reaches, wanted = (list[int]() for _ in range(5))
        for slot, start, rows in runs:
            ids += prompts[slot][start : start + rows]
            slots += [slot] * rows
            positions += range(start, start + rows)
            reaches += [len(prompts[slot])] * rows
            wanted += [len(ids) - 1] * (start + rows == len(prompts[slot]))
            self._cache.lengths[slot] = start + rows
        inputs = self._inputs(ids, slots, positions, reaches)
        last_rows = torch.tensor(wanted, dtype=torch.int64, device=self._network.device)
        return self._forward(inputs[0], Tokens(*inputs[1:], runs, max(positions) + 1), last_rows)

    def step(self, sequences: list[int], ids: list[int]) -> Output:
        lengths = self._cache.lengths
        positions = [lengths[slot] for slot in sequences]
        self._reserve(max(positions) + 1)
        inputs = self._inputs(ids, sequences, positions, [position + 1 for position in positions])
        if self._replayed:
            logits, chosen = self._replayed(*inputs)
        else:
            places = Tokens(*inputs[1:], None, max(positions) + 1)
            logits, chosen = self._forward(inputs[0], places, None)
        for slot in sequences:
            lengths[slot] += 1
        self._history += ids if self._history else []
        return Output(logits, list(chosen.split(1)) if self._records else None)

    def _graph_step(self, ids: Tensor, *places: Tensor) -> Sequence[Tensor]:
        slots, positions, rotations = places
        return self._forward(
            ids, Tokens(slots, positions, rotations, None, self._cache.capacity), None
        )

    def _inputs(
        self, ids: list[int], slots: list[int], positions: list[int], reaches: list[int]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        lists = [ids, slots, positions]
        tokens, own_slots, places = torch.tensor(lists, device=self._network.device).unbind()
        return tokens, own_slots, places, self._rotations(places, reaches)

    def _forward(self, ids: Tensor, tokens: Tokens, wanted: Tensor | None) -> Sequence[Tensor]:
        """Logits for the `wanted` rows or all; and experts [rows, layers, k], if recorded."""
        network, layers = self._network, self._layers
        hidden = layers.embed(ids)
        if network.embedding_gain != 1:
            hidden *= network.embedding_gain
        count, top_k = (len(self._routed), self._routed[0].top_k) if self._records else (0, 0)
        chosen = ids.new_empty(count, len(ids), top_k)
        logits = layers.head(layers.run(hidden, tokens, wanted, chosen if self._records else None))
        if network.logit_divisor != 1:
            logits /= network.logit_divisor
        return logits, chosen.transpose(0, 1)


def _chunks(runs: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
    """Packs runs of (slot, first position, rows) into calls, cutting them where one is full."""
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
