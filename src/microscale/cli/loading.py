"""How `run` and `serve` load a model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import checkpoints
from ..models.adapters import check_adapter, with_adapters
from ..models.engine.options import check_cache_options, set_default_cache_format
from ..models.host_experts import host_experts
from ..models.recipe import asks_for_exact_activations
from ..models.summary import decoder_lines, headline
from ..verbs import open_to_load, prefers_mxint8
from .progress import progress_bar

_ROUNDED = "are rounded to mxint8, which is faster; --activation-format none keeps them exact."


@dataclasses.dataclass
class Loader:
    """Opens a model when it is made, so that a command can check its input before `load`."""

    name: str
    recipe: str | None
    requantize: bool
    activation_format: str | None
    kv_cache_format: str | None
    device: torch.device | str
    mxfp6_proposal: bool
    hub: checkpoints.HubOptions
    adapters: Sequence[str] = ()
    serves_base: bool = False
    experts_device: str | None = None

    def __post_init__(self) -> None:
        check_cache_options(self.kv_cache_format)
        self._adapter_hub = {"token": self.hub.token, "cache_dir": self.hub.cache_dir}
        for adapter in self.adapters:
            check_adapter(adapter, self.serves_base, **self._adapter_hub)
        self.source, self._activations = open_to_load(
            self.name,
            self.recipe,
            self.device,
            activation_format=self.activation_format,
            requantize=self.requantize,
            mxfp6_proposal=self.mxfp6_proposal,
            hub=self.hub,
            advises=True,
            experts_device=self.experts_device,
        )
        self.tokenizer = self.source.tokenizer()

    def load(self, read: Callable[..., Any] = checkpoints.load_weights) -> tuple[Any, str]:
        """Returns the model, and lines that say how it runs."""
        is_open = self.activation_format is None
        is_open &= not (self.recipe and asks_for_exact_activations(self.recipe))
        rounds = is_open and prefers_mxint8(self.source, self.device)
        offloads = checkpoints.offloads_experts(self.device, self.experts_device)
        if offloads:
            read = functools.partial(read, experts_device=self.experts_device)
        with progress_bar(f"Loading {self.name}") as progress:
            activations = "mxint8" if rounds else self._activations
            model = read(self.source, activations, self.device, progress=progress)
        note = f"\nActivations {_ROUNDED}" * rounds
        # On a GPU, rounding them would only add a launch to each linear layer.
        if offloads and is_open and prefers_mxint8(self.source, "cpu", "experts"):
            note = f"\nThe experts' activations {_ROUNDED}"
            for layer in host_experts(model):
                layer.activation_format = "mxint8"
        set_default_cache_format(model, self.kv_cache_format)
        if self.adapters:
            model = with_adapters(model, self.adapters, **self._adapter_hub)
        facts = "; ".join([headline(model), *decoder_lines(model)])
        return model, facts + note
