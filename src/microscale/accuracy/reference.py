"""The original model's predictions on some text, and a packed model's distance from them."""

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
from ..models.packing import embedding_weight
from ..models.routed_experts import recording_routing
from .layerwise import Layerwise
from .text import window_length

_PART_TOKENS = 8192  # tokens per pass through the model; each pass reloads every layer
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
    routing_changed: float | None  # None without experts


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
        self._runner = runner = Layerwise(source, window_length(source), device)
        self._folder, self._count = tempfile.TemporaryDirectory(), count
        windows, done = iter(windows), 0
        while part := list(itertools.islice(windows, _PART_TOKENS // window_length(source))):
            ids, routing = torch.stack(part), []
            hidden = runner.embed(ids)
            for index, layer in enumerate(runner.layers):
                with runner.layer(index) as run, recording_routing(layer) as choices:
                    runner.advance(run, hidden)
                routing += [torch.cat(calls).view(*ids.shape, -1) for calls in choices]
                progress(
                    done * len(runner.layers) + (index + 1) * len(ids), count * len(runner.layers)
                )
            for row in range(len(ids)):
                kept = {"ids": ids[row], "hidden": hidden[row]}
                kept |= {f"routing {i}": chosen[row] for i, chosen in enumerate(routing)}
                self._path(done + row).write_bytes(save({k: v.clone() for k, v in kept.items()}))
            self.last_ids, done = ids[-1], done + len(ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._folder.cleanup()

    def _path(self, window: int) -> Path:
        return Path(self._folder.name) / str(window)

    @torch.no_grad()
    def measure(self, model: Any, progress: Progress) -> Distance:
        divergences, losses, original_losses, agreements, changes = [], [], [], [], []
        device = embedding_weight(model).device
        for window in range(self._count):
            kept = {k: v.to(device) for k, v in load(self._path(window).read_bytes()).items()}
            ids = kept.pop("ids")
            expected = self._runner.logits(kept.pop("hidden")[None])[0].log_softmax(-1)
            with recording_routing(model) as choices:
                found = model(input_ids=ids[None], use_cache=False).logits[0]
            found = found.float().log_softmax(-1)

            losses.append(-float(found[:-1].gather(1, ids[1:, None]).mean()))
            original_losses.append(-float(expected[:-1].gather(1, ids[1:, None]).mean()))
            agreements.append(float((found.argmax(-1) == expected.argmax(-1)).float().mean()))
            excess = found.neg_().add_(expected).masked_fill_(expected == -math.inf, 0)
            divergences += excess.mul_(expected.exp_()).sum(-1).clamp(min=0).tolist()
            for index, (chosen,) in enumerate(choices if len(choices) == len(kept) else ()):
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
