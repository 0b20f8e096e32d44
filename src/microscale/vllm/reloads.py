"""Follows vLLM's own reloads, which tell a model when they end but not when they begin."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.model_executor.model_loader.reload import direct, layerwise, lifecycle

_RELOADS = "microscale_reloads"  # The attribute of the model that holds its Reloads.
_DEFERRING = "online_process_loader"


class Reloads:
    """Calls `on_begin` whenever vLLM begins to reload this model, in either of its modes."""

    def __init__(self, model: Any, model_config: Any, on_begin: Callable[[], None]) -> None:
        self._model, self._model_config, self._on_begin = model, model_config, on_begin
        self._has_begun = False
        setattr(model, _RELOADS, self)
        _announce_reloads()

    @property
    def is_open(self) -> bool:
        """Whether vLLM has begun a reload that it has yet to end."""
        return self.is_layerwise or (self._has_begun and direct.direct_reload_active(self._model))

    @property
    def is_layerwise(self) -> bool:
        """Whether a reload is open in which vLLM holds tensors until their layer is complete."""
        return self._has_begun and not direct.reloads_directly(self._model)

    def begin(self) -> None:
        self._on_begin()
        self._has_begun = True

    def close(self) -> None:
        """Ends any reload, finished or not.

        vLLM would leave an unfinished one's layers on the meta device, and would count the
        tensors that they had been sent towards the next update.
        """
        was_layerwise, self._has_begun = self.is_layerwise, False
        if not was_layerwise:
            return
        layerwise.finalize_layerwise_processing(self._model, self._model_config)
        # A bias that was sent nothing keeps the reload's loader, which now drops what it is given.
        for param in self._model.parameters():
            while getattr(getattr(param, "weight_loader", None), "__name__", "") == _DEFERRING:
                param.weight_loader = param.weight_loader.__wrapped__


@functools.cache
def _announce_reloads() -> None:
    def announced(begin: Callable[[Any], None]) -> Callable[[Any], None]:
        def announce_and_begin(model: Any) -> None:
            if (reloads := getattr(model, _RELOADS, None)) is not None:
                reloads.begin()
            begin(model)

        return announce_and_begin

    # Callers import `start_reload` by name, so only the functions that it calls can be wrapped.
    lifecycle.begin_direct_reload = announced(lifecycle.begin_direct_reload)
    lifecycle.initialize_layerwise_reload = announced(lifecycle.initialize_layerwise_reload)
