"""Runs verl's own workers, managers and client on a CPU. Import this before verl.

Ray is never started. `ray.remote` and `.options` are Ray's own, and only the transport is replaced:
an actor is an event loop in a thread, and arguments and results are pickled as Ray pickles them.

    with without_ray():
        run = start(compose(folder, "rollout.name=microscale", "rollout.quantization=mxfp8"))
        run.checkpoints.update_weights(1)
        asyncio.run(run.client.generate("id", prompt_ids=[5], sampling_params={}))
"""

# ruff: noqa: E402

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

_PATHS = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
os.environ.update(
    PYTHONPATH=os.pathsep.join(dict.fromkeys(os.path.realpath(path) for path in _PATHS if path)),
    VERL_USE_EXTERNAL_MODULES="peers.verl_cpu",
    VERL_PLATFORM="cpu",
    VERL_ENGINE_DEVICE="cuda",  # verl lists its FSDP engine only under accelerators.
    GLOO_SOCKET_IFNAME="lo",
)

import hydra
import ray
import torch
import verl
import verl.workers.engine
from ray import cloudpickle
from torch.distributed.fsdp import _init_utils
from verl.checkpoint_engine import CheckpointEngineManager
from verl.models.transformers import monkey_patch
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import LLMServerManager

# verl patches a class that TRL 1.20 no longer has, so it must run as if TRL were not installed.
monkey_patch.is_trl_available = lambda: False
# FSDP1 expects that only a GPU's tensors can be broadcast, but gloo broadcasts the CPU's.
_init_utils._check_module_states_for_sync_module_states = lambda states: None

ROLE = "actor_rollout"
_TIMEOUT = 300
_actors, _numbers = {}, itertools.count()


def compose(folder, *overrides):
    """Returns verl's PPO configuration. Overrides are relative to `actor_rollout_ref`."""
    needed = [
        f"model.path={folder}",
        "+model.override_config.attn_implementation=sdpa",  # FlashAttention needs a GPU.
        "actor.ppo_micro_batch_size_per_gpu=1",  # These two have no default.
        "rollout.log_prob_micro_batch_size_per_gpu=1",
    ]
    given = []
    for override in (*needed, *overrides):
        setting = override.lstrip("+")
        given.append(f"{override.removesuffix(setting)}actor_rollout_ref.{setting}")
    configs = Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(configs), version_base=None):
        return hydra.compose("ppo_trainer", given)


def start(config):
    """Starts one replica's workers and then the managers, in the order of verl's trainer.

    One worker runs in this process, and several run in one each. As in verl, they end up asleep.
    Several need tied embeddings, or verl loads on the meta device, which transformers refuses.
    """
    own = config.actor_rollout_ref
    count = own.rollout.tensor_model_parallel_size * own.rollout.data_parallel_size
    worker = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config=own, role=ROLE)
    colocated = create_colocated_worker_cls({ROLE: worker})
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    shared |= {"RAY_LOCAL_WORLD_SIZE": str(count), "WG_BACKEND": "ray"}
    handles = [
        colocated.cls.options(runtime_env={"env_vars": shared | {"RANK": str(rank)}}).remote()
        for rank in range(count)
    ]
    store = Path(os.environ["VERL_HARNESS_FOLDER"], f"store{next(_numbers)}")
    ray.get([handle.__ray_call__.remote(_join_group, store) for handle in handles])
    group = RayWorkerGroup(worker_handles=handles, ray_cls_with_init=colocated).spawn([ROLE])[ROLE]
    group.init_model()
    servers = LLMServerManager.create(config=config, worker_group=group)
    checkpoints = CheckpointEngineManager(
        omega_conf_to_dataclass(own.rollout.checkpoint_engine), group, servers.get_replicas()
    )
    checkpoints.sleep_replicas()

    def on_workers(function):
        """Returns function(worker) of each ActorRolloutRefWorker."""
        # Another process could not import a test's module, so its functions go by value.
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        calls = (h.__ray_call__.remote(lambda w: function(w.worker_dict[ROLE])) for h in handles)
        return ray.get(list(calls))

    return SimpleNamespace(
        workers=group,
        servers=servers,
        client=servers.get_client(),
        checkpoints=checkpoints,
        on_workers=on_workers,
    )


def _join_group(worker, store):
    """verl would ask for gloo twice on this platform, and meet on a port of every interface."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    ranks = {"rank": worker.rank, "world_size": worker.world_size}
    torch.distributed.init_process_group("gloo", f"file://{store}", **ranks)


@contextlib.contextmanager
def without_ray():
    """Replaces Ray's transport. On exit, ends the actors and restores the environment."""
    context = SimpleNamespace(
        get_job_id=lambda: "01000000",
        get_node_id=lambda: "1" * 56,
        get_accelerator_ids=lambda: {"GPU": [os.environ.get("RANK", "0")]},
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, VERL_HARNESS_FOLDER=folder),
        mock.patch.object(ray.actor.ActorClass, "_remote", _create_actor),
        mock.patch.object(ray.util, "get_node_ip_address", lambda: "127.0.0.1"),
        mock.patch.multiple(
            ray,
            init=mock.Mock(side_effect=AssertionError("Ray must not start")),
            get=_get,
            get_actor=_get_actor,
            get_runtime_context=lambda: context,
        ),
    ):
        try:
            yield
        finally:
            while _actors:
                _actors.popitem()[1].stop()
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


def _create_actor(actor_class, args=(), kwargs=None, name=None, runtime_env=None, **options):
    kind, variables = actor_class.__ray_actor_class__, (runtime_env or {}).get("env_vars", {})
    host = _Process if int(variables.get("WORLD_SIZE", 1)) > 1 else _Thread
    name = name or f"actor{next(_numbers)}"
    if name in _actors:
        raise ValueError(f"the name {name} is taken")
    _actors[name] = host(cloudpickle.dumps((kind, args, kwargs or {})), variables)
    return Handle(name)


def _get_actor(name, namespace=None):
    if name not in _actors:
        raise ValueError(f"no actor is named {name}")
    return Handle(name)


def _get(refs, timeout=None):
    if not isinstance(refs, list):
        return cloudpickle.loads(refs.future.result(timeout or _TIMEOUT))
    # One rank's error must show at once, since the others would wait for it in a collective.
    for done in concurrent.futures.as_completed([ref.future for ref in refs], timeout or _TIMEOUT):
        done.result()
    return [_get(ref) for ref in refs]


class Handle:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, method):
        if method.startswith("_") and method != "__ray_call__":
            raise AttributeError(method)

        def remote(*args, **kwargs):
            return _Ref(_actors[self._name].submit(cloudpickle.dumps((method, args, kwargs))))

        return SimpleNamespace(remote=remote)


class _Ref:
    def __init__(self, future):
        self.future = future

    def __await__(self):
        # As in Ray, a caller that gives up does not cancel the call.
        pickled = yield from asyncio.shield(asyncio.wrap_future(self.future)).__await__()
        return cloudpickle.loads(pickled)


class _Thread:
    """An actor on its own event loop. Calls start in order, and a plain method blocks the rest."""

    def __init__(self, constructor, variables):
        os.environ.update(variables)
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.made = concurrent.futures.Future()
        self.loop.call_soon_threadsafe(self._make, constructor)

    def _make(self, constructor):
        try:
            kind, args, kwargs = cloudpickle.loads(constructor)
            self.made.set_result(kind(*args, **kwargs))
        except Exception as error:  # As in Ray, each call raises it.
            self.made.set_exception(error)

    async def _call(self, message):
        actor, (method, args, kwargs) = self.made.result(), cloudpickle.loads(message)
        if method == "__ray_call__":
            result = args[0](actor, *args[1:], **kwargs)
        else:
            result = getattr(actor, method)(*args, **kwargs)
            result = await result if inspect.iscoroutine(result) else result
        return cloudpickle.dumps(result)

    def submit(self, message):
        return asyncio.run_coroutine_threadsafe(self._call(message), self.loop)

    def stop(self):
        self.loop.call_soon_threadsafe(self.loop.stop)


class _Process:
    """An actor in another process, from which no other actor can be reached."""

    def __init__(self, constructor, variables):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=[theirs, constructor, variables])
        self.process.start()
        theirs.close()
        self.pending, self.lock = {}, threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self):
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, result, error = cloudpickle.loads(self.pipe.recv_bytes())
                future = self.pending.pop(number)
                future.set_exception(error) if error else future.set_result(result)
        while self.pending:
            self.pending.popitem()[1].set_exception(RuntimeError("the actor died"))

    def submit(self, message):
        with self.lock:
            future = self.pending[number := next(_numbers)] = concurrent.futures.Future()
            self.pipe.send((number, message))
        return future

    def stop(self):
        self.process.kill()
        self.process.join()


def _serve(pipe, constructor, variables):
    def reply(number, future):
        if error := future.exception():
            error.add_note("".join(traceback.format_exception(error)))
        with lock:
            pipe.send_bytes(cloudpickle.dumps((number, None if error else future.result(), error)))

    torch.set_num_threads(1)
    with without_ray(), contextlib.suppress(EOFError):
        actor, lock = _Thread(constructor, variables), threading.Lock()
        while True:
            number, message = pipe.recv()
            actor.submit(message).add_done_callback(functools.partial(reply, number))
