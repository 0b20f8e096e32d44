"""Takes the weights that vLLM loads or is sent. Packed layers get theirs, and vLLM the rest."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import AnyTensor, Checkpoint, no_progress
from ..display import listed
from ..models.layers import from_moe_order, owner_of
from ..ops.codec import dequantize
from ..rollout.loader import Received, WeightLoader, complete_tensors
from ..rollout.lora import unwrapped
from .layers import Packing
from .methods import ExpertsMethod, LinearMethod
from .source import Source

# A state dict entry's name, its values, and their first row if they are only a run of experts.
Entries = Iterator[tuple[str, AnyTensor, int]]


class Receiver:
    """Stands in for a model's `load_weights`, through which vLLM and trainers send every update.

    An update may take several calls. It ends when vLLM runs its hooks after loading.
    """

    def __init__(self, model: Any, source: Source, packing: Packing, device: torch.device) -> None:
        self._source, self._packing, self._device = source, packing, device
        self._load_floats = model.load_weights
        self._model_hook = getattr(model, "process_weights_after_loading", lambda: None)
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(getattr(layer, "quant_method", None), LinearMethod | ExpertsMethod)
        ]
        self._received, self._written = Received(), set[str]()
        model.load_weights, model.process_weights_after_loading = self.load_weights, self.finish

    def load_weights(
        self, weights: Checkpoint | Iterable[tuple[str, AnyTensor]]
    ) -> set[str] | None:
        """Returns vLLM's names for the parameters that were loaded, as its own models do."""
        entries = self._read(weights) if isinstance(weights, Checkpoint) else self._sent(weights)
        ours = set[str]()
        with self._forgetting_on_error(), torch.no_grad():
            theirs = self._load_floats(self._floats(entries, ours))
        return None if theirs is None else ours | set(theirs)

    def finish(self) -> None:
        has_begun = self._written or self._received.seen or self._received.parts
        with self._forgetting_on_error():
            self._received.check_nothing_waits()
            if has_begun and (missing := self._packing.shards.keys() - self._written):
                raise ValueError(
                    f"the weights lack {listed(missing)}, so the model holds a mixture of old and "
                    "new; send all of them"
                )
        self._forget()
        for layer in self._layers:
            layer.quant_method.refresh(layer)
        self._model_hook()

    def _read(self, checkpoint: Checkpoint) -> Entries:
        for name, stored in checkpoint.in_turn(no_progress):
            shards = self._packing.shards.get(name)
            if shards and len(stored.shape) == 3:  # With expert parallelism, few are this rank's.
                rows = torch.cat([shard.placements[name].rows()[0] for shard in shards])
                first, last = (int(row) // stored.shape[1] for row in rows.aminmax())
                yield name, stored.read(slice(first, last + 1)), first * stored.shape[1]
            elif name not in self._packing.unused:
                yield name, stored.read(), 0

    def _sent(self, weights: Iterable[tuple[str, AnyTensor]]) -> Entries:
        # With vLLM's own LoRA, trainers name base weights as its wrappers hold them.
        named = ((key.replace(".base_layer.", "."), values) for key, values in unwrapped(weights))
        loader, received = self._loader, self._received
        updates = loader.located(named, received)
        for name, values in complete_tensors(loader, updates, self._device, received):
            if loader.first_names[name] not in self._packing.unused:
                yield loader.first_names[name], values, 0

    @functools.cached_property
    def _loader(self) -> WeightLoader:
        source = self._source
        return WeightLoader(source.skeleton, source.recipe, source.settings.dither)

    def _floats(self, entries: Entries, loaded: set[str]) -> Iterator[tuple[str, Tensor]]:
        for name, values, first_row in entries:
            if name in self._packing.shards:
                # A tied weight may come under each of its names.
                for shard in () if name in self._written else self._packing.shards[name]:
                    shard.write(name, values, first_row)
                self._written.add(name)
                loaded.update(self._packing.parameters[name])
                continue
            if not isinstance(values, Tensor):
                values = from_moe_order(dequantize(values), *owner_of(self._source.skeleton, name))
            yield from self._source.published(name, values)

    @contextlib.contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """Lets the next update start afresh, after one that failed."""
        try:
            yield
        except BaseException:
            self._forget()
            raise

    def _forget(self) -> None:
        self._received, self._written = Received(), set()
        for shards in self._packing.shards.values():
            for shard in shards:
                shard.discard_staged()
