"""Runs an Engine inside each verl worker, and passes it the trainer's weights."""

import asyncio
import os
from collections.abc import AsyncIterable, Iterator
from typing import Any, ClassVar

from verl.utils.device import get_device_name, get_torch_device
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.base import BaseRollout

from ...models.generation import Generation, stop_tokens
from ...models.sampling import PROCESSED, RAW
from ..engine import Engine
from ..lora import base_name
from . import MERGE_REMEDY, check_version, gets_adapters, wants_dither
from .patches import shed_patches


class Adapter(BaseRollout):  # type: ignore[misc]
    """verl's rollout interface to an Engine. Each worker holds the entire quantized model."""

    in_this_process: ClassVar["Adapter | None"] = None

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any = None, replica_rank: int = -1
    ) -> None:
        check_version()
        super().__init__(config, model_config, device_mesh)
        config = self.config
        _check_settings(config, self.model_config)
        workers = config.tensor_model_parallel_size * config.data_parallel_size
        workers *= config.pipeline_model_parallel_size
        replica, local_rank = divmod(int(os.environ.get("RANK", 0)), workers)
        self.replica_rank = replica if replica_rank < 0 else replica_rank
        self.is_leader_rank = local_rank == 0
        dtype = PrecisionType.to_dtype(config.dtype)
        path = self.model_config.local_path
        dither = wants_dither(config, self.model_config)
        self.engine = Engine(path, config.quantization, get_device_name(), dtype, dither=dither)
        self.global_steps: int | None = None
        self._gets_adapters = self.lacks_adapters = gets_adapters(self.model_config)
        Adapter.in_this_process = self

    async def resume(self, tags: list[str]) -> None:
        """Does nothing: weights are allocated as they arrive, and the KV cache as it fills."""

    async def release(self) -> None:
        self.free(weights=self.config.free_cache_engine)

    def free(self, weights: bool) -> None:
        # verl sends the weights beneath unmerged adapters at most once, so those must stay.
        self.engine.release(weights=weights and not self._gets_adapters)
        get_torch_device().empty_cache()

    async def update_weights(
        self, weights: Any, wire_format: str = "named_tensors", **options: Any
    ) -> None:
        if wire_format != "named_tensors":
            raise ValueError(f"weights come as {wire_format}, but must be whole named tensors")
        is_remote = isinstance(weights, AsyncIterable)  # The trainer is in another process.
        pairs = _awaited(weights, asyncio.get_running_loop()) if is_remote else weights
        settings, config = options.get("peft_config"), None
        if settings is not None and options.get("base_sync_done"):
            import peft

            config = peft.PeftConfig.from_peft_type(**settings)
        elif settings is not None:
            pairs = ((base_name(name), values) for name, values in pairs)
        if is_remote:
            await asyncio.to_thread(self.engine.update_weights, pairs, peft_config=config)
        else:
            self.engine.update_weights(pairs, peft_config=config)
        self.lacks_adapters = self._gets_adapters and config is None
        self.global_steps = options.get("global_steps")


def free(worker: Any, weights: bool) -> None:
    """Frees a worker's KV cache, and if asked the weights that verl will send again."""
    _adapter_of(worker).free(weights)


def sample(
    worker: Any,
    prompts: list[list[int]],
    extra_stop_ids: tuple[int, ...],
    stops_at_eos: bool,
    **options: Any,
) -> tuple[Generation, int | None]:
    """Runs one batch in a worker. Also returns the training step that the weights are from."""
    adapter = _adapter_of(worker)
    if adapter.lacks_adapters:
        raise RuntimeError("the policy's LoRA adapters have not come; update the weights first")
    shed_patches(adapter.engine.model)
    stops = [*extra_stop_ids, *(stop_tokens(adapter.engine.model, None) if stops_at_eos else ())]
    return adapter.engine.generate(prompts, stop_token_ids=stops, **options), adapter.global_steps


def _adapter_of(worker: Any) -> Adapter:
    if Adapter.in_this_process is None:
        raise RuntimeError(f"this {type(worker).__name__} holds no microscale rollout")
    return Adapter.in_this_process


def _awaited(weights: AsyncIterable[Any], loop: asyncio.AbstractEventLoop) -> Iterator[Any]:
    """Iterates an async stream from another thread. It never reads ahead: items share a buffer."""
    stream = aiter(weights)

    async def following() -> Any:
        return await anext(stream, None)

    return iter(lambda: asyncio.run_coroutine_threadsafe(following(), loop).result(), None)


def _check_settings(config: Any, model_config: Any) -> None:
    if config.quantization is None:
        raise ValueError("set actor_rollout_ref.rollout.quantization to a recipe, such as mxfp8")
    if config.logprobs_mode not in (PROCESSED, RAW):
        raise ValueError(
            f"logprobs_mode is {config.logprobs_mode}, but must be {PROCESSED} or {RAW}"
        )
    if gets_adapters(model_config):
        if not model_config.lora_rank:
            raise ValueError(
                f"model.lora.rank gives Megatron's adapters, not peft's; {MERGE_REMEDY}"
            )
        if (backend := config.checkpoint_engine.backend) != "naive":
            raise ValueError(
                f"the {backend} checkpoint engine sends no LoRA adapters; {MERGE_REMEDY}"
            )
    if config.full_determinism:
        raise ValueError("full_determinism is set, but batches here depend on when requests come")
