"""Runs a Program over paged states, and decides which prefixes to save and to wait for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends import backend_for
from ...backends.primitives import PAGE, Attention, Call, Stateful, Step
from .eval_mode import eval_mode
from .fallback import stack_routing
from .graphs import Graphs, bucket
from .options import default_budget
from .prefixes import PrefixIndex, make_key, shortened
from .program import Executor, Program
from .requests import STEP_TOKENS, Admission, Output, Sequence
from .states import IDLE_BYTES, Match, States

LONG_PROMPT = 64  # From this length on, a prompt is worth keeping for a later request.
# A chat template may end a prompt with a few tokens that the next turn's history leaves out.
_TEMPLATE_TAIL = 8
# PyTorch's attention pads a batch of decoding sequences to the longest. Past this many keys and
# values in a layer, it takes them one by one, which costs a GPU far more than a CPU.
_PADDED_ON_CPU, _PADDED_ON_GPU = 1 << 24, 1 << 28
# A GPU's own kernels would finish a shorter step of prefill before Python had launched the next.
# On an H100, a long prompt is three times as fast in these steps as in steps of 512.
_STEP_TOKENS_ON_GPU = 2048


@dataclass(slots=True)
class _Place:
    row: int  # In the page tables.
    key: bytes  # Of the tokens that it had when it was admitted.
    stops: list[int]  # The lengths at which its prefix is still to be saved, the longest first.
    claims: list[bytes] = field(default_factory=list)


def replays_graphs(program: Program) -> bool:
    return program.device.type == "cuda" and backend_for(program.device).FITS_CUDA_GRAPHS


class PagedRunner:
    def __init__(self, program: Program, model: Any, budget: int | None, share: float = 1) -> None:
        self.program, self.executor, self.step_tokens = program, Executor(program), STEP_TOKENS
        self.expects_more = True  # Whether requests that are not yet known may reuse a prefix.
        self._budget = budget or int(share * default_budget(program.device))
        self._is_hard, self._idle_bytes = bool(budget), IDLE_BYTES
        has_calls = any(isinstance(op, Call) for _, op in program.instructions)
        self._modules = list(model.modules()) if has_calls else []
        self.has_graphs = replays_graphs(program)
        self._is_recurrent = any(kind.is_recurrent for kind in program.kinds)
        self._has_windows = any(kind.window for kind in program.kinds)
        self._has_only_windows = all(kind.window for kind in program.kinds)
        widths = (
            op.kv_heads * (op.head_dim + op.value_dim)
            for _, op in program.instructions
            if isinstance(op, Attention)
        )
        most = _PADDED_ON_CPU if program.device.type == "cpu" else _PADDED_ON_GPU
        self._padded: float = most // max(widths, default=1)  # In positions.
        stateful = {type(op) for op in self.executor.in_pytorch if isinstance(op, Stateful)}
        if Attention not in stateful and (self.has_graphs or program.device.type != "cpu"):
            self._padded = math.inf
        elif not stateful:
            self._padded = 0
        if program.device.type == "cuda" and not has_calls and not stateful:
            self.step_tokens = _STEP_TOKENS_ON_GPU
        self._is_in_forward = False
        self.recover()

    def keep_prefixes(self) -> None:
        """Lets prefixes that no sequence uses fill the whole budget."""
        self._idle_bytes = self.states.idle_bytes = self._budget

    def use(self, states: States, graphs: Graphs | None = None) -> None:
        """Takes over states without open sequences, whose prefixes this same model has computed.

        `graphs` were captured on those states, and on weights at the present addresses.
        """
        self.states, self.graphs = states, graphs or Graphs()
        states.budget, states.is_hard = self._budget, self._is_hard
        states.idle_bytes = self._idle_bytes
        with torch.inference_mode():
            states.shrink(self._budget)

    def recover(self) -> None:
        # A forward pass writes nothing that a saved prefix reads. Elsewhere, trust nothing.
        is_sound, self._is_in_forward = self._is_in_forward, False
        if is_sound:
            for place in self._places.values():
                self.states.close(place.row)
        else:
            program = self.program
            self.use(States(program.kinds, self.executor.pools, program.device, self.has_graphs))
        self._places: dict[Sequence, _Place] = {}
        self._fresh: PrefixIndex[dict[Sequence, None]] = PrefixIndex()  # Waiting, by prompt.
        self._keys: dict[Sequence, bytes] = {}  # Their keys.
        self._claims: dict[bytes, Sequence] = {}  # Who is computing the prefix with this key.

    def add(self, sequence: Sequence) -> None:
        prompt = len(sequence.request.prompt)
        # Most answers stop early, so only a budget that the caller set must hold the longest.
        length = sequence.longest - 1 if self._is_hard else prompt
        limit = self._budget if self._is_hard else 2 * self._budget
        if (needed := self.states.bytes_needed(length)) > limit:
            what = f"a prompt of {prompt} tokens"
            what += f" with {sequence.longest - prompt} new ones" * self._is_hard
            source = "kv_cache_bytes is" if self._is_hard else "the free memory is"
            raise ValueError(f"{what} needs {needed} bytes of KV cache, but {source} {limit}")
        if len(sequence.tokens) == prompt:
            key = self._keys[sequence] = self._key(sequence, prompt)
            if key not in self._fresh.items:
                self._fresh.put(key, {})
            self._fresh.items[key][sequence] = None

    def admit(self, sequence: Sequence) -> Admission:
        length, is_fresh = len(sequence.tokens), sequence in self._keys
        key = self._keys[sequence] if is_fresh else self._key(sequence, length)
        if is_fresh and key in self._claims:
            return Admission.DEFERRED
        # The last token must run, to give logits, and so must those before a scored one.
        reusable = sequence.unscored[0] if sequence.unscored else length - 1
        match = self.states.find(shortened(key, self._shareable(sequence, reusable)))
        if reusable - match.length >= PAGE and shortened(key, match.length + PAGE) in self._claims:
            return Admission.DEFERRED
        if (row := self.states.open(match, length)) is None:
            return Admission.FULL
        self._unlist(sequence)
        experts = match.prefix.experts if match.prefix else None
        sequence.done = sequence.reused = match.length
        sequence.experts = [] if experts is None else [experts[: match.length]]
        stops = self._stops(key, match, length, reusable) if is_fresh else []
        self._places[sequence] = _Place(row, key, stops)
        self._claim(sequence)
        return Admission.ADMITTED

    def _stops(self, key: bytes, match: Match, length: int, reusable: int) -> list[int]:
        """Chooses where to save a prompt: at its end, and where other prompts branch off."""
        stops = {match.shared}
        for shared, _ in self._fresh.nearest(key):
            if shared < match.length + PAGE:
                break
            # Prompts that branch off a scored one are scored from the same place, as a rule.
            stops.add(shared if reusable == length - 1 else min(shared, reusable))
        if self._is_recurrent and self.expects_more and length >= LONG_PROMPT:
            stops.add(length - _TEMPLATE_TAIL)
        chosen = [match.length]
        for stop in sorted(stops):  # Each may cost a snapshot and a step, so keep them apart.
            chosen += [stop] * (chosen[-1] + PAGE <= stop < length)
        return [length, *chosen[:0:-1]]

    def _claim(self, sequence: Sequence) -> None:
        """Makes requests wait that need the same next tokens, or have the very same prompt."""
        place = self._places[sequence]
        for key in place.claims:
            if self._claims.get(key) is sequence:
                del self._claims[key]
        place.claims = [place.key, shortened(place.key, sequence.done + PAGE)] * bool(place.stops)
        self._claims.update(dict.fromkeys(place.claims, sequence))

    def reserve(self, sequence: Sequence, rows: int) -> int:
        start = sequence.done
        if rows == 1 and start % PAGE:
            return 1
        place = self._places[sequence]
        # A recurrent state is known only after a chunk. And a NaN can spread to earlier rows of its
        # chunk, but leave every window before the last row could show it.
        if place.stops and (self._is_recurrent or self._has_only_windows):
            rows = min(rows, place.stops[-1] - start)
        while not self.states.extend(place.row, start, start + rows):
            if rows <= PAGE:
                return 0
            rows = max(rows // 2, PAGE)
        return rows

    def run(self, batch: list[tuple[Sequence, int]]) -> Output:
        self.states.clock += 1
        self._is_in_forward = True
        scoring = {
            s: range(s.unscored[0], min(s.unscored.stop, s.done + rows))
            for s, rows in batch
            if s.unscored
        }
        logits, experts = self._forward(batch, scoring)
        self._is_in_forward = False
        parts = logits[len(batch) :].split(list(map(len, scoring.values()))) if scoring else ()
        scored = tuple(pair for pair in zip(scoring, parts, strict=True) if len(pair[1]))
        ready, first = [], 0
        for index, (sequence, rows) in enumerate(batch):
            place = self._places[sequence]
            sequence.done += rows
            if experts is not None and sequence.request.records_experts:
                sequence.experts.append(experts[first : first + rows])
            first += rows
            if sequence.done == len(sequence.tokens):
                ready.append((sequence, index))
            if place.stops and place.stops[-1] <= sequence.done:
                twins = self._pass_stops(sequence, bool(logits[index, 0].isnan()))
                ready += [(twin, index) for twin in twins]
            if self._has_windows and (rows > 1 or sequence.done % PAGE == 0):
                self.states.slide(place.row, sequence.done)
        return Output(logits, ready, scored)

    def _pass_stops(self, sequence: Sequence, has_nan: bool) -> list[Sequence]:
        """Saves the prefixes just computed, and returns waiting sequences with the same prompt.

        Those sample from this one's logits, and then continue from its saved prompt.
        """
        place, twins = self._places[sequence], []
        while place.stops and place.stops[-1] <= sequence.done:
            length = place.stops.pop()
            equals = () if place.stops else self._fresh.items.get(place.key, ())
            twins = [twin for twin in equals if not twin.unscored]
            # A NaN can spread to earlier rows of its chunk, which other prompts may share.
            if not has_nan and (place.stops or twins or not self._is_recurrent):
                self._save(sequence, shortened(place.key, length), length, goes_on=True)
        self._claim(sequence)
        for twin in twins:
            self._unlist(twin)
            twin.done = twin.reused = sequence.done
            twin.experts = list(sequence.experts)
        return twins

    def release(self, sequence: Sequence, is_reusable: bool) -> None:
        self._unlist(sequence)
        if place := self._places.get(sequence):
            length = sequence.done
            # Logits have not yet shown that a half-done prompt is free of NaN.
            is_whole = length + 1 >= len(sequence.tokens) and not place.stops
            if is_reusable and is_whole and 0 < length == self._shareable(sequence, length):
                self._save(sequence, self._key(sequence, length), length, goes_on=False)
            place.stops = []
            self._claim(sequence)
            self.states.close(self._places.pop(sequence).row)

    def _save(self, sequence: Sequence, key: bytes, length: int, goes_on: bool) -> None:
        experts = np.concatenate(sequence.experts)[:length] if sequence.experts else None
        self.states.save(self._places[sequence].row, key, length, experts, goes_on)

    def _unlist(self, sequence: Sequence) -> None:
        if (key := self._keys.pop(sequence, None)) is not None:
            del self._fresh.items[key][sequence]
            if not self._fresh.items[key]:
                self._fresh.pop(key)

    def _key(self, sequence: Sequence, length: int) -> bytes:
        request = sequence.request
        regime = self.program.rope_regime(len(request.prompt))
        return make_key(regime, request.records_experts, sequence.tokens[:length])

    def _shareable(self, sequence: Sequence, length: int) -> int:
        """Leaves out the new tokens, if they changed RoPE's frequencies."""
        prompt, regime = len(sequence.request.prompt), self.program.rope_regime
        return length if length <= prompt or regime(length) == regime(prompt) else prompt

    def all_logits(self, sequence: Sequence) -> Iterator[Tensor]:
        """Yields the logits of every position, a chunk at a time. Nothing else may be running."""
        row = self.states.open(Match(0, None, 0), len(sequence.tokens))
        assert row is not None  # Under the default budget, a lone sequence always fits.
        self._places[sequence] = _Place(row, b"", [])
        while left := len(sequence.tokens) - sequence.done:
            rows = self.reserve(sequence, min(left, self.step_tokens))
            logits, _ = self._forward(
                [(sequence, rows)], {sequence: range(sequence.done, sequence.done + rows)}
            )
            yield logits[1:]
            sequence.done += rows
            self.states.slide(row, sequence.done)
        self.release(sequence, is_reusable=False)

    def _forward(
        self, batch: list[tuple[Sequence, int]], scoring: dict[Sequence, range]
    ) -> tuple[Tensor, np.ndarray | None]:
        """Returns logits, and any routed experts [rows, layers, k].

        The logits are each sequence's last, and then those at the positions in `scoring`.
        """
        ids, positions, owners, lengths, rows, scored = (list[int]() for _ in range(6))
        runs, records = [], False
        for index, (sequence, count) in enumerate(batch):
            start, prompt = sequence.done, len(sequence.request.prompt)
            runs.append((len(ids), count, start))
            rows.append(self._places[sequence].row)
            scored += (len(ids) + position - start for position in scoring.get(sequence, ()))
            records |= sequence.request.records_experts
            ids += sequence.tokens[start : start + count]
            positions += range(start, start + count)
            owners += [index] * count
            # A new token's length is what it was when it first ran, even if it is recomputed.
            lengths += [prompt] * (min(start + count, prompt) - start)
            lengths += range(max(start, prompt) + 1, start + count + 1)

        device, longest = self.program.device, max(positions) + 1
        columns = torch.from_numpy(np.array([ids, positions, owners], np.int64)).to(device).unbind()
        tables = [torch.from_numpy(table).to(device) for table in self.states.tables(rows, longest)]
        ropes = [rope(columns[1], lengths) for rope in self.program.ropes]
        step = Step(columns[0], columns[1], columns[2], tables, self.states.pools, runs)
        logit_rows = None
        if scored or len(ids) > len(batch):
            last = [first + count - 1 for first, count, _ in runs]
            logit_rows = torch.tensor(last + scored, device=device)
        elif bucket(len(batch)) * bucket(longest) <= self._padded:
            step = step._replace(runs=None)
        with eval_mode(self._modules):
            if self.has_graphs and step.runs is None:
                self.graphs.follow(self.states.moves)
                logits, routing = self.graphs(self.executor, step, ropes, records)
            else:
                logits, routing = self.executor(step, ropes, logit_rows, records)
        return logits, stack_routing(routing)
