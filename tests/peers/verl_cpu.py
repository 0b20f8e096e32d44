"""A CPU platform for verl. verl imports this by name in every process, as the harness asks."""

import contextlib
import types

import torch
from verl.plugin.platform import PlatformBase, PlatformRegistry


class _DeviceId(str):
    """verl passes a device id to `Tensor.to`, and also formats it into "cpu:{id}"."""

    def __format__(self, spec):
        return "0"


def _nothing(*arguments, **options):
    return None


def _no_bytes(*arguments):
    return 0


_MODULE = types.SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    empty_cache=_nothing,
    ipc_collect=_nothing,
    manual_seed=torch.manual_seed,
    memory_allocated=_no_bytes,
    memory_reserved=_no_bytes,
    max_memory_allocated=_no_bytes,
    max_memory_reserved=_no_bytes,
    mem_get_info=lambda *_: (0, 0),
    get_device_name=lambda *_: "CPU",
)


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = _MODULE
    set_device = synchronize = set_allocator_settings = empty_cache = _nothing
    profiler_start = profiler_stop = cudart = _nothing
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self):
        return True

    def current_device(self):
        return _DeviceId("cpu")

    def device_count(self):
        return 1

    def get_device_capability(self, device_index=0):
        return None, None

    def communication_backend_name(self):
        return "gloo"

    def visible_devices_envvar(self):
        return "CPU_VISIBLE_DEVICES"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def ray_resource_name(self):
        return "GPU"

    def ray_noset_envvars(self):
        return []

    def is_ipc_supported(self):
        return False
