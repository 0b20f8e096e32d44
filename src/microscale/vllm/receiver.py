"""Takes the weights that vLLM loads or is sent. Packed layers get theirs, and vLLM the rest."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.model_executor.utils import is_weights_pre_processed, weights_already_processed

from ..checkpoints import AnyTensor, Checkpoint, no_progress
from ..checkpoints.values import check_values
from ..display import listed
from ..models.layers import from_moe_order, owner_of
from ..models.towers import in_tower
from ..ops.codec import dequantize
from ..rollout.loader import Received, WeightLoader, complete_tensors
from ..rollout.lora import NamedTensors, base_name, plain_name, unwrapped
from ..rollout.weights import check_fits, untied
from .fingerprints import fingerprint
from .layers import Packing
from .methods import ExpertsMethod, LinearMethod
from .reloads import Reloads
from .source import Source

# A state dict entry's name, its values, and their first row if they are only a run of experts.
Entries = Iterator[tuple[str, AnyTensor, int]]


@dataclass
class _Update:
    """What has come of one set of weights."""

    is_folder: bool = False  # A folder is known to be whole once it has been opened.
    received: Received = field(default_factory=Received)
    written: set[str] = field(default_factory=set)
    fingerprints: dict[str, list[int]] = field(default_factory=dict)  # Those of tied weights.
    needs_warning: bool = False  # Whether the model would now run on only a part of the update.


class Receiver:
    """Stands in for a model's `load_weights`, through which vLLM and trainers send every update.

    An update may take several calls. It begins with a reload of vLLM's, or with a call that
    repeats a tensor, since some callers use nothing but `load_weights`. It takes effect once every
    weight has come, and is checked when vLLM runs its hooks after loading.
    """

    def __init__(
        self, model: Any, model_config: Any, source: Source, packing: Packing, like: Tensor
    ) -> None:
        self._model, self._source, self._packing, self._like = model, source, packing, like
        self._load_floats = model.load_weights
        self._model_hook = getattr(model, "process_weights_after_loading", lambda: None)
        self._layers = [
            layer
            for layer in model.modules()
            if isinstance(getattr(layer, "quant_method", None), LinearMethod | ExpertsMethod)
        ]
        self._update, self._reloads = _Update(), Reloads(model, model_config, self._forget)
        self._has_started, self._has_dummies = False, True
        model.load_weights, model.process_weights_after_loading = self.load_weights, self.finish
        if hasattr(model, "compute_logits"):  # Unlike `forward`, it is outside CUDA graphs.
            model.compute_logits = self._warning_of_mixtures(model.compute_logits)

    def load_weights(self, weights: Checkpoint | NamedTensors) -> set[str] | None:
        """Returns vLLM's names for the parameters that were loaded, as its own models do."""
        ours = set[str]()
        with self._forgetting_on_error(), torch.no_grad():
            if isinstance(weights, Checkpoint):
                self._update.is_folder, entries = True, self._read(weights)
            else:
                entries = self._sent(self._begin_if_repeated(weights))
            theirs = self._load_floats(self._floats(entries, ours))
            if not self._update.is_folder:
                self._apply_if_whole()
        return None if theirs is None else ours | set(theirs)

    def finish(self) -> None:
        """vLLM calls this after loading, and also just to have derived tensors remade."""
        if not is_weights_pre_processed():
            try:
                if self._has_started and not self._update.is_folder:
                    self._check_complete()
                self._has_dummies &= not self._has_started and not self._update.is_folder
            finally:
                self._has_started = True
                self._forget()
        self._refresh()
        self._model_hook()

    def _read(self, checkpoint: Checkpoint) -> Entries:
        for name, stored in checkpoint.in_turn(no_progress):
            shards = self._packing.shards.get(name)
            if shards and len(stored.shape) == 3:  # With expert parallelism, few are this rank's.
                rows = torch.cat([shard.placements[name].rows()[0] for shard in shards])
                first, last = (int(row) // stored.shape[1] for row in rows.aminmax())
                values, first_row = stored.read(slice(first, last + 1)), first * stored.shape[1]
            elif name not in self._packing.unused:
                values, first_row = stored.read(), 0
            else:
                continue
            if self._has_started:
                check_values(name, values)
            yield name, values, first_row

    def _begin_if_repeated(self, weights: NamedTensors) -> NamedTensors:
        """Returns the same weights. Only the first of a stream can be seen before any is used."""
        ahead = pairs = weights.items() if isinstance(weights, Mapping) else weights
        if not isinstance(pairs, Collection):
            ahead = list(itertools.islice(pairs := iter(pairs), 1))
            pairs = itertools.chain(ahead, pairs)
        # What is not a named tensor is left for `unwrapped` to refuse.
        names = (pair[0] for pair in ahead if isinstance(pair, tuple | list) and pair)
        keys = (base_name(plain_name(name)) for name in names if isinstance(name, str))
        if any(self._loader.has_come(key, self._update.received) for key in keys):
            self._forget()
        return pairs

    def _sent(self, weights: NamedTensors) -> Entries:
        # With vLLM's own LoRA, trainers name base weights as its wrappers hold them.
        named = ((base_name(key), values) for key, values in unwrapped(weights))
        loader, update = self._loader, self._update
        updates = loader.located(named, update.received)
        for name, values in complete_tensors(loader, updates, self._like.device, update.received):
            if (first := loader.first_names[name]) in self._packing.unused:
                continue
            if len(self._source.tied_names[first]) > 1:
                own = fingerprint(values, self._like.dtype)
                if update.fingerprints.setdefault(first, own) != own:
                    raise untied(name, loader)
            if first not in update.written:
                # vLLM holds floats until their layer is complete, and the sender may reuse them.
                is_held = self._reloads.is_layerwise and first not in self._packing.shards
                yield first, values.clone() if is_held and isinstance(values, Tensor) else values, 0

    def _floats(self, entries: Entries, loaded: set[str]) -> Iterator[tuple[str, Tensor]]:
        for name, values, first_row in entries:
            self._update.written.add(name)
            shards = self._packing.shards.get(name)
            if not shards and not isinstance(values, Tensor):
                values = from_moe_order(dequantize(values), *owner_of(self._source.skeleton, name))
            if isinstance(values, Tensor):
                check_fits(name, values, self._like.dtype)
                if not shards:
                    yield from self._source.published(name, values)
            for shard in shards or ():
                shard.write(name, values, first_row)
                loaded.update(self._packing.parameters[name])

    def _apply_if_whole(self) -> None:
        """Remakes the tensors that derive from weights, since the caller may never ask for that."""
        update = self._update
        is_whole = not self._lacking()
        self._has_dummies &= not is_whole
        update.needs_warning = not is_whole and bool(update.received.seen or update.received.parts)
        if is_whole and self._reloads.is_open:
            self._refresh()  # vLLM's own hooks must wait for the end of its reload.
        elif is_whole:
            with weights_already_processed():
                finalize_model_weights(self._model)

    def _refresh(self) -> None:
        for layer in self._layers:
            layer.quant_method.refresh(layer)

    def _check_complete(self) -> None:
        update, loader = self._update, self._loader
        update.received.check_nothing_waits()
        loader.check_complete(update.received.seen, self._spared())
        if missing := self._packing.shards.keys() - update.written:
            raise ValueError(f"the weights lack {listed(missing)}; send all of them")
        if dummies := self._dummies():
            raise ValueError(
                f"the weights lack {listed(dummies)}, for which vLLM has only dummy values; send "
                "state_dict() in place of named_parameters()"
            )

    def _spared(self) -> set[str]:
        """verl writes the tensors that are buffers in vLLM by itself, without `load_weights`."""
        return self._elsewhere | (self._buffers & dict(self._model.named_buffers()).keys())

    def _dummies(self) -> set[str]:
        """The stored buffers that still have the dummy values that vLLM started with."""
        if not self._has_dummies:
            return set()
        stored = {self._loader.first_names[name] for name in self._buffers}
        return stored - self._spared() - self._update.written

    def _lacking(self) -> set[str]:
        return (self._needed - self._update.written) | self._dummies()

    @functools.cached_property
    def _buffers(self) -> set[str]:
        return {n for n, p in self._loader.params.items() if not isinstance(p, nn.Parameter)}

    @functools.cached_property
    def _loader(self) -> WeightLoader:
        source = self._source
        return WeightLoader(source.skeleton, source.recipe, source.settings.dither)

    @functools.cached_property
    def _elsewhere(self) -> set[str]:
        """The entries that this rank has no use for, such as those of other pipeline stages."""
        modules = self._model.named_modules(remove_duplicate=False)
        absent = [name for name, module in modules if isinstance(module, PPMissingLayer)]
        tied = self._source.tied_names.items()
        others = {first for first, names in tied if all(in_tower(n, absent) for n in names)}
        return self._packing.unused | (others - self._packing.shards.keys())

    @functools.cached_property
    def _needed(self) -> set[str]:
        """The entries that every update must write."""
        needed = self._loader.needed_from_any_policy() - self._elsewhere
        return needed | self._packing.shards.keys()

    def _warning_of_mixtures(self, compute_logits: Any) -> Any:
        """A caller of `load_weights` alone never says that it is done, so it gets no error."""

        @functools.wraps(compute_logits)
        def warn_and_compute(*args: Any, **kwargs: Any) -> Any:
            if self._update.needs_warning:
                self._update.needs_warning = False
                warnings.warn(
                    "vLLM is running a mixture of old and new weights, since an update lacks "
                    f"{listed(self._lacking())}; send all of them",
                    stacklevel=1,
                )
            return compute_logits(*args, **kwargs)

        return warn_and_compute

    @contextlib.contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """Lets the next update start afresh, after one that failed."""
        try:
            yield
        except BaseException:
            self._forget()
            raise

    def _forget(self) -> None:
        self._update = _Update()
        for shards in self._packing.shards.values():
            for shard in shards:
                shard.discard_staged()
        self._reloads.close()
