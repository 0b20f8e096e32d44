"""Runs an Engine inside each verl worker, and passes it the trainer's weights."""

import asyncio
import os
from collections.abc import AsyncIterable, Iterator
from typing import Any, ClassVar

from verl.utils.device import get_device_name
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.base import BaseRollout

from ...models.generation import Generation, stop_tokens
from ..engine import Engine

_MERGE = "set actor_rollout_ref.model.lora.merge=True, so that verl sends whole weights"


class Adapter(BaseRollout):  # type: ignore[misc]
    """verl's rollout interface to an Engine. Each worker holds the entire quantized model."""

    in_this_process: ClassVar["Adapter | None"] = None

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any = None, replica_rank: int = -1
    ) -> None:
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
        self.engine = Engine(path, config.quantization, get_device_name(), dtype)
        self.global_steps: int | None = None
        Adapter.in_this_process = self

    # These hooks offload nothing: the weights stay loaded, and the KV cache lasts for one batch.

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass

    async def update_weights(
        self, weights: Any, wire_format: str = "named_tensors", **options: Any
    ) -> None:
        if wire_format != "named_tensors":
            raise ValueError(f"weights come as {wire_format}, but must be whole named tensors")
        if options.get("peft_config") is not None:
            raise ValueError(f"adapters come apart from their weights; {_MERGE}")
        if isinstance(weights, AsyncIterable):  # The trainer is in another process.
            pairs = _awaited(weights, asyncio.get_running_loop())
            await asyncio.to_thread(self.engine.update_weights, pairs)
        else:
            self.engine.update_weights(weights)
        self.global_steps = options.get("global_steps")


def sample(
    worker: Any,
    prompts: list[list[int]],
    extra_stop_ids: tuple[int, ...],
    stops_at_eos: bool,
    **options: Any,
) -> tuple[Generation, int | None]:
    """Runs one batch in a worker. Also returns the training step that the weights are from."""
    adapter = Adapter.in_this_process
    if adapter is None:
        raise RuntimeError(f"this {type(worker).__name__} holds no microscale rollout")
    stops = [*extra_stop_ids, *(stop_tokens(adapter.engine.model, None) if stops_at_eos else ())]
    return adapter.engine.generate(prompts, stop_token_ids=stops, **options), adapter.global_steps


def _awaited(weights: AsyncIterable[Any], loop: asyncio.AbstractEventLoop) -> Iterator[Any]:
    """Iterates an async stream from another thread. It never reads ahead: items share a buffer."""
    stream = aiter(weights)

    async def following() -> Any:
        return await anext(stream, None)

    return iter(lambda: asyncio.run_coroutine_threadsafe(following(), loop).result(), None)


def _check_settings(config: Any, model_config: Any) -> None:
    if config.quantization is None:
        raise ValueError("set actor_rollout_ref.rollout.quantization to a recipe, such as mxfp8")
    has_adapters = model_config.lora_rank or model_config.lora.get("rank")
    if has_adapters and not model_config.lora.get("merge", False):
        raise ValueError(f"the policy has LoRA adapters; {_MERGE}")
    if config.full_determinism:
        raise ValueError("full_determinism is set, but batches here depend on when requests come")
