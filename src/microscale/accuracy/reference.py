"""The original model's predictions on some text, and a packed model's distance from them."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from ..checkpoints import Checkpoint, Progress
from ..models.generation import window_logits
from ..models.packing import embedding_weight
from ..models.routed_experts import recording_routing
from .layerwise import Call, Layerwise
from .passes import Passes, batches_of
from .text import window_length

_PART_TOKENS = 8192  # tokens per pass through the model; each pass reloads every layer
_TRIAL_TOKENS = 8
_RUN = 128  # neighbouring tokens correlate, so the standard error is taken over runs this long


@dataclass(frozen=True)
class Distance:
    """A model's distance from the original. KL is in nats, over the next-token distribution."""

    tokens: int
    kl: float
    kl_standard_error: float
    kl_p99: float
    perplexity: float
    original_perplexity: float
    same_top_token: float
    routing_changed: float | None  # None without experts, and with a quantized KV cache


class Reference:
    """Runs the original model once on the text, so that other models can be measured against it.

    The final hidden states and expert ids are kept on disk; logits would be 50 times as large.
    """

    @torch.no_grad()
    def __init__(
        self,
        source: Checkpoint,
        windows: Iterable[Tensor],
        count: int,
        device: torch.device | str,
        progress: Progress,
    ) -> None:
        self._runner = Layerwise(source, device)
        self._folder, self._count = tempfile.TemporaryDirectory(), count
        self._is_batched = True
        windows, done = iter(windows), 0
        while part := list(itertools.islice(windows, _PART_TOKENS // window_length(source))):
            self._run_part(torch.stack(part), done, progress)
            self.last_ids, done = part[-1], done + len(part)

    def _run_part(self, ids: Tensor, first: int, progress: Progress) -> None:
        """Runs windows [count, length], and stores them under the numbers from `first` on."""
        runner, batches = self._runner, batches_of(ids) if self._is_batched else list(ids.split(1))
        # A candidate runs one window at a time. Batching is the same only if a window's result
        # does not depend on its neighbours, so the first part tries a few tokens both ways.
        few, is_trial = ids[:1, :_TRIAL_TOKENS], first == 0 and self._is_batched
        trials = [few, torch.cat([few, few.flip(1)])] if is_trial else []
        # For each batch, each experts module's choices in each of its calls.
        routing: list[dict[tuple[int, int], list[Tensor]]] = [{} for _ in batches + trials]

        def run(batch: int, call: Call) -> Any:
            with recording_routing(call.layer) as choices:
                result = call.run()
            for place, calls in enumerate(choices):
                routing[batch].setdefault((call.index, place), []).extend(calls)
            return result

        count, steps = len(runner.layers), itertools.count(1)
        with contextlib.closing(Passes(runner, batches + trials)) as passes:
            while (index := passes.layer) is not None:
                runner.load(index)
                passes.advance(run)
                progress(first * count + min(next(steps), count) * len(ids), self._count * count)
            runner.load(None)
            states = passes.states
        if is_trial and _differ(states[-2][0], states[-1][0]):
            self._is_batched = False
            return self._run_part(ids, first, progress)
        for batch, hidden, routed in zip(batches, states, routing, strict=False):
            choices = _by_window([routed[key] for key in sorted(routed)], batch)
            for row in range(len(batch)):
                kept = {"ids": batch[row], "hidden": hidden[row]}
                kept |= {f"routing {i}": chosen[row] for i, chosen in enumerate(choices)}
                kept = {key: values.contiguous().clone() for key, values in kept.items()}
                self._path(first + row).write_bytes(save(kept))
            first += len(batch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._folder.cleanup()

    def _path(self, window: int) -> Path:
        return Path(self._folder.name) / str(window)

    @torch.no_grad()
    def measure(
        self, model: Any, progress: Progress, kv_cache_format: str | None = None
    ) -> Distance:
        """With a `kv_cache_format`, the model runs through the engine, which gives no routing."""
        divergences, losses, original_losses, agreements, changes = [], [], [], [], []
        device = embedding_weight(model).device
        for window in range(self._count):
            kept = load(self._path(window).read_bytes())
            hidden = kept.pop("hidden").to(self._runner.device)  # The model's may be another.
            kept = {key: values.to(device) for key, values in kept.items()}
            ids = kept.pop("ids")
            expected = self._runner.logits(hidden[None], ids[None])[0].to(device).log_softmax(-1)
            with recording_routing(None if kv_cache_format else model) as choices:
                if kv_cache_format:
                    (found,) = window_logits(model, [ids], kv_cache_format)
                else:
                    found = model(input_ids=ids[None], use_cache=False).logits[0]
            found = found.float().log_softmax(-1)

            losses.append(-float(found[:-1].gather(1, ids[1:, None]).mean()))
            original_losses.append(-float(expected[:-1].gather(1, ids[1:, None]).mean()))
            agreements.append(float((found.argmax(-1) == expected.argmax(-1)).float().mean()))
            excess = found.neg_().add_(expected).masked_fill_(expected == -math.inf, 0)
            divergences += excess.mul_(expected.exp_()).sum(-1).clamp(min=0).tolist()
            routing = _by_window(choices, ids[None])
            for index, (chosen,) in enumerate(routing if len(routing) == len(kept) else ()):
                is_kept = (chosen[:, :, None] == kept[f"routing {index}"][:, None, :]).any(2)
                changes.append(1 - float(is_kept.float().mean()))
            progress(window + 1, self._count)

        kl = torch.tensor(divergences, dtype=torch.float64)
        if kl.isnan().any():
            raise ValueError("a model's logits hold a NaN; check its weights")
        runs = torch.stack([run.mean() for run in kl.tensor_split(max(len(kl) // _RUN, 2))])
        return Distance(
            tokens=len(kl),
            kl=float(kl.mean()),
            kl_standard_error=float(runs.std()) / math.sqrt(len(runs)),
            kl_p99=float(kl.kthvalue(math.ceil(0.99 * len(kl))).values),
            perplexity=math.exp(fmean(losses)),
            original_perplexity=math.exp(fmean(original_losses)),
            same_top_token=fmean(agreements),
            routing_changed=fmean(changes) if changes else None,
        )


def _by_window(choices: list[list[Tensor]], ids: Tensor) -> list[Tensor]:
    """Joins each module's expert ids as [windows, calls × length, k], if it saw every token.

    Experts that are only for images see none, and a layer in a loop is called several times.
    """
    return [
        torch.cat([chosen.view(*ids.shape, -1) for chosen in calls], 1)
        for calls in choices
        if calls and all(len(chosen) == ids.numel() for chosen in calls)
    ]


def _differ(one: Tensor, other: Tensor) -> bool:
    """Whether most tokens' states differ by more than rounding. A near tie may reroute a few."""
    return bool(((one - other).norm(dim=-1) / one.norm(dim=-1)).median() > 1e-4)
