"""The server that verl's agents call. It batches their requests for the workers."""

import asyncio
import random
from typing import Any, NamedTuple

import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, RolloutReplica, TokenOutput

from ...models.engine.scheduler import check_prompts
from ...models.generation import Generation
from ...models.sampling import Sampling
from . import set_server
from .adapter import free, sample

_BATCHING_SECONDS = 0.02  # A batch starts once no request has arrived for this long.


class _Settings(NamedTuple):
    """The sampling settings that requests must share to be batched together."""

    sampling: Sampling
    extra_stop_ids: tuple[int, ...]
    stops_at_eos: bool  # If True, the model's own stop tokens also end a sequence.


class _Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    wants_logprobs: bool
    reply: asyncio.Future[Any]


class Server:
    """A Ray actor that batches requests, and splits each batch among the `workers` that sample."""

    def __init__(
        self,
        config: Any,
        hf_config: Any,
        workers: list[Any],
        replica_rank: int,
        is_hybrid: bool = False,
    ) -> None:
        self._is_hybrid = is_hybrid  # If True, the workers also train, and need the memory back.
        self._config, self._hf_config, self._workers = config, hf_config, workers
        # Seed each batch here, since workers with equal seeds would repeat each other's samples.
        self._seeds = random.Random(f"{config.seed} {replica_rank}")
        self._waiting: dict[_Settings, list[_Request]] = {}
        self._serving: asyncio.Task[None] | None = None
        self._is_paused = self._rejects = False

    async def generate(
        self, prompt_ids: Any, sampling_params: dict[str, Any], request_id: str, **others: Any
    ) -> Any:
        if media := [key for key in ("image_data", "video_data", "audio_data") if others.get(key)]:
            raise ValueError(f"the request has {media[0]}, but microscale samples from text alone")
        settings, request = self._read(prompt_ids, dict(sampling_params))
        if self._rejects:
            return _aborted()
        self._waiting.setdefault(settings, []).append(request)
        self._serve_soon()
        return await request.reply

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Aborts queued requests, but finishes a running batch. New ones wait or are rejected."""
        self._is_paused, self._rejects = True, reject_request
        while self._waiting:
            for request in self._waiting.popitem()[1]:
                _answer(request, _aborted())
        await self._drain()

    async def resume_generation(self) -> None:
        self._is_paused = self._rejects = False
        self._serve_soon()

    async def sleep(self) -> None:
        """Frees the workers' memory. A trainer that shares it sends the weights before sampling."""
        if self._config.free_cache_engine:
            await self._drain()
            await self._free(weights=self._is_hybrid)

    async def clear_kv_cache(self) -> None:
        await self._free(weights=False)

    release_kv_cache = clear_kv_cache

    async def _do_nothing(self, **options: Any) -> None:
        """Does nothing: memory is allocated on demand, and the workers have their own profiler."""

    wake_up = resume_kv_cache = start_profile = stop_profile = _do_nothing

    async def _drain(self) -> None:
        if self._serving is not None:
            await asyncio.shield(self._serving)

    async def _free(self, weights: bool) -> None:
        await asyncio.gather(*(w.__ray_call__.remote(free, weights) for w in self._workers))

    def _read(self, prompt_ids: Any, params: dict[str, Any]) -> tuple[_Settings, _Request]:
        """Parses and validates a request on arrival, so a bad one cannot fail a whole batch."""
        config, (prompt,) = self._config, check_prompts([prompt_ids], self._hf_config)
        room = config.prompt_length + config.response_length - len(prompt)
        most = min(config.response_length, room)
        most = params.pop("max_tokens", params.pop("max_new_tokens", most))
        if config.max_model_len is not None:
            if len(prompt) >= config.max_model_len:
                raise ValueError(f"the prompt's {len(prompt)} tokens fill max_model_len")
            most = min(most, config.max_model_len - len(prompt))
        top_k = params.pop("top_k", -1)
        sampling = Sampling(
            params.pop("temperature", 1.0),
            top_k if top_k > 0 else None,
            params.pop("top_p", 1.0),
            logprobs_mode=config.logprobs_mode,
        )
        stops = tuple(params.pop("stop_token_ids", None) or ())
        settings = _Settings(sampling, stops, not params.pop("ignore_eos", config.ignore_eos))
        wants_logprobs = bool(params.pop("logprobs", False))
        if params.setdefault("repetition_penalty", config.repetition_penalty) == 1:
            del params["repetition_penalty"]
        if params:
            raise ValueError(f"the request sets {params}, which microscale cannot honour")
        reply = asyncio.get_running_loop().create_future()
        return settings, _Request(prompt, max(most, 1), wants_logprobs, reply)

    def _serve_soon(self) -> None:
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        seen = 0
        while self._waiting and not self._is_paused:
            count = sum(map(len, self._waiting.values()))
            if seen != count < self._config.max_num_seqs:
                seen = count
                await asyncio.sleep(_BATCHING_SECONDS)
                continue
            settings = next(iter(self._waiting))
            requests, most = self._waiting.pop(settings), self._config.max_num_seqs
            if requests[most:]:
                self._waiting[settings], seen = requests[most:], count - most
            # Sorting sends equal prompts to the same worker, which prefills them once.
            requests = sorted(requests[:most], key=lambda request: request.prompt)
            size = -(-len(requests) // len(self._workers))
            batches = [requests[first : first + size] for first in range(0, len(requests), size)]
            pairs = zip(self._workers, batches, strict=False)
            await asyncio.gather(*(self._run(worker, settings, batch) for worker, batch in pairs))

    async def _run(self, worker: Any, settings: _Settings, requests: list[_Request]) -> None:
        try:
            generation, step = await worker.__ray_call__.remote(
                sample,
                [request.prompt for request in requests],
                settings.extra_stop_ids,
                settings.stops_at_eos,
                max_new_tokens=max(request.max_new_tokens for request in requests),
                seed=self._seeds.getrandbits(63),
                routed_experts=self._config.enable_rollout_routing_replay,
                **vars(settings.sampling),
            )
            replies = [_output(generation, row, r, step) for row, r in enumerate(requests)]
        except Exception as error:
            replies = [error] * len(requests)
        for request, reply in zip(requests, replies, strict=True):
            _answer(request, reply)


class Replica(RolloutReplica):  # type: ignore[misc]
    async def launch_servers(self) -> None:
        if self.is_reward_model or self.is_teacher_model:
            raise ValueError("microscale samples from the policy, not a reward or teacher model")
        server = ray.remote(Server).options(num_cpus=0, max_concurrency=self.max_concurrency)
        # verl hands a replica the model's settings as they were composed, with nothing loaded.
        hf_config = omega_conf_to_dataclass(self.model_config).hf_config
        is_hybrid = self.rollout_mode is RolloutMode.HYBRID
        handle = server.remote(self.config, hf_config, self.workers, self.replica_rank, is_hybrid)
        self.servers = [handle]
        # verl's load balancer uses the address only as a key. Nothing listens on a port.
        address = f"microscale-{self.rollout_mode.value}-{self.replica_rank}{self.name_suffix}"
        set_server(self, handle, address)


def _output(generation: Generation, row: int, request: _Request, step: int | None) -> Any:
    tokens, experts = generation.token_ids[row][: request.max_new_tokens], generation.routed_experts
    processed = len(request.prompt) + len(tokens) - 1
    return TokenOutput(
        token_ids=tokens,
        log_probs=generation.logprobs[row][: len(tokens)] if request.wants_logprobs else None,
        routed_experts=experts[row][:processed].numpy() if experts else None,
        stop_reason="completed",
        extra_fields={"global_steps": step},
    )


def _aborted() -> Any:
    return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": None})


def _answer(request: _Request, reply: Any) -> None:
    if not request.reply.done():  # The caller may have cancelled the request.
        is_error = isinstance(reply, Exception)
        (request.reply.set_exception if is_error else request.reply.set_result)(reply)
