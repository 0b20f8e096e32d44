"""A second device, "sim", whose tensors hold real values and follow CUDA's rules.

It is PyTorch's PrivateUse1 backend over host memory. Its tensors are of the plain class, so the
package takes the paths that it takes on a GPU. Each kernel relabels its operands as the CPU's, runs
the CPU's kernel, and relabels the results. Importing this module changes the whole process.

It does not model speed, the limits of memory, CUDA graphs, or the dtypes that CUDA's kernels lack.
"""

import contextlib
import ctypes
import functools
import threading
import traceback
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils.dlpack import from_dlpack, to_dlpack

aten = torch.ops.aten


class SimulationError(AssertionError):
    """The code would fail on a GPU, or give a wrong number there."""


faults = []  # The engine catches some errors and falls back, so each is also kept here.
_TRACED = ("microscale.", "transformers.")


def fail(message):
    faults.append(f"{message}, at {_caller()}")
    raise SimulationError(faults[-1])


def _caller():
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    own = [f for f in frames if f.f_globals.get("__name__", "").startswith(_TRACED)]
    return " < ".join(f"{f.f_globals['__name__']}:{f.f_lineno}" for f in own[:3]) or "the test"


# Memory

_DL_CPU, _DL_EXT_DEV = 1, 12  # DLPack's device types. PyTorch reads the second as PrivateUse1.
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, device_type):
    capsule = to_dlpack(tensor)
    # A DLTensor starts with its data pointer, which the device's type and index follow.
    address = _capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = device_type, 0
    return from_dlpack(capsule)


def is_simulated(value):
    return isinstance(value, Tensor) and value.device.type == "sim"


def host_view(value):
    """Returns the same memory as CPU tensors. Only a kernel may look at it this way."""
    if type(value) in (list, tuple):
        return type(value)(map(host_view, value))
    return _relabelled(value, _DL_CPU) if is_simulated(value) else value


def device_view(value):
    if isinstance(value, list | tuple):
        return tuple(map(device_view, value))
    return _relabelled(value, _DL_EXT_DEV) if isinstance(value, Tensor) else value


pinned = weakref.WeakSet()  # The storages that were allocated as pinned.


def _is_pinned(tensor):
    return tensor.untyped_storage() in pinned


def _pinning(factory):
    @functools.wraps(factory)
    def allocate(*arguments, pin_memory=False, **options):
        tensor = factory(*arguments, **options)
        if pin_memory:
            pinned.add(tensor.untyped_storage())
        return tensor

    return allocate


def _clone_storage(storage):
    """`deepcopy` calls this. PyTorch's own needs an allocator, which a Python backend lacks."""
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole.clone().untyped_storage()


# Transfers and streams


class Transfer(NamedTuple):
    is_read_back: bool  # The host waits for the device. Otherwise it is a copy to the device.
    nbytes: int
    is_pinned: bool
    caller: str


_logs = []


@contextlib.contextmanager
def transfers():
    """Yields a list that collects every transfer between the host and the device."""
    _logs.append(log := [])
    try:
        yield log
    finally:
        _logs.pop()


def _record(is_read_back, nbytes=0, is_pinned=False):
    for log in _logs:
        log.append(Transfer(is_read_back, nbytes, is_pinned, _caller()))


class Stream:
    """An asynchronous copy stays in flight until the host waits for it, as late as CUDA allows."""

    def __init__(self):
        self.in_flight = []  # For each copy, its pinned source and the bytes that this held.

    def synchronize(self, copies=None):
        for copy in list(self.in_flight if copies is None else copies):
            self.in_flight = [other for other in self.in_flight if other is not copy]
            if copy:
                source, sent = copy
                copy.clear()
                if _bytes(source) != sent:
                    fail("a pinned buffer was overwritten while a copy from it was in flight")


def _bytes(tensor):
    return tensor.detach().flatten().clone().view(torch.uint8).numpy().tobytes()


class Event:
    def __init__(self):
        self._stream, self._copies = Stream(), []

    def record(self, stream):
        self._stream, self._copies = stream, list(stream.in_flight)

    def synchronize(self):
        self._stream.synchronize(self._copies)


class _Current(threading.local):
    def __init__(self):
        self.stream = Stream()


_current = _Current()


@contextlib.contextmanager
def on_stream(stream):
    earlier, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = earlier


class _Runtime(backend_registration._DummyBackendModule):
    """This is `torch.sim`, the counterpart of `torch.cuda`."""

    Event = Event

    def current_stream(self, device=None):
        return _current.stream

    def get_rng_state(self, device=None):
        return torch.get_rng_state()  # The kernels draw from the CPU's generator.

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _read_back(nbytes=0, is_pinned=False):
    _record(True, nbytes, is_pinned)
    _current.stream.synchronize()


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):  # The dispatcher unwraps a Python number's tensor.
        return target.fill_(source)
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.is_cpu and source.numel():
        _read_back(source.nbytes, _is_pinned(target))
    elif source.is_cpu and source.numel():
        _record(False, source.nbytes, _is_pinned(source))
        if non_blocking and _is_pinned(source):
            _current.stream.in_flight.append([source, _bytes(source)])
    host_view(target).copy_(host_view(source))
    return target


# Kernels

_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# These change only a tensor's sizes and strides, so the CPU's kernels take any device's tensors.
_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"set_", "is_set_to"}
_UNTAGGED_READS = {"_unique", "unique_dim_consecutive"}
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)


def _tensors(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value


class _Kernel:
    """Runs one operator on the device."""

    def __init__(self, op):
        self.op, self.name = op, op._opname
        arguments = op._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.outs = [argument.name for argument in arguments if argument.is_out]
        returns_argument = any(value.alias_info for value in op._schema.returns)
        self.returned = (self.outs or self.written[:1]) if returns_argument else []
        self.operands = [a.name for a in arguments if isinstance(a.type, torch.TensorType)]
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.may_read_back = self.name in _UNTAGGED_READS or not tags.isdisjoint(op.tags)

    def __call__(self, *arguments, **options):
        given = dict(zip(self.names, arguments, strict=False)) | options
        self._check_devices(given)
        if self._reads_back(given):
            _read_back()
        options = {name: host_view(value) for name, value in options.items()}
        if options.get("device"):
            options["device"] = "cpu"
        # A view of foreign memory cannot grow, so an empty `out` is replaced.
        grown = [name for name in self.outs if isinstance(given[name], Tensor)]
        grown = [name for name in grown if not given[name].numel()]
        options |= {name: torch.empty(0, dtype=given[name].dtype) for name in grown}
        # A number arrives in place of the tensor that wrapped it, and needs another overload.
        has_numbers = not all(isinstance(given[name], Tensor | None) for name in self.operands)
        op = self.op.overloadpacket if has_numbers else self.op
        result = op(*host_view(arguments), **options)
        for name in grown:
            given[name].set_(device_view(options[name]))
        if result is None or not self.returned:
            return device_view(result)
        written = [given[name] for name in self.returned]
        return tuple(written) if isinstance(result, tuple) else written[0]

    def _check_devices(self, given):
        """CUDA takes CPU tensors only as scalars that it reads, and as indices into its own."""
        for name, value in given.items():
            for tensor in _tensors([value]):
                if is_simulated(tensor):
                    continue
                if self.name in _INDEXING and name == "indices":
                    _record(False, tensor.nbytes)
                elif tensor.ndim or name in self.written:
                    fail(f"{self.name} mixes devices: its {name} is on {tensor.device}")
        if given.get("generator") is not None:
            fail(f"{self.name} mixes devices: its generator is on the CPU")

    def _reads_back(self, given):
        if self.name in _INDEXING:  # A mask's indices are counted on the host.
            masks = [t for t in _tensors(given["indices"]) if t.dtype == torch.bool]
            values = given.get("values")
            is_fill = values is not None and not is_simulated(values)
            return any(map(is_simulated, masks)) and not is_fill
        if self.name == "histc":
            return given.get("min", 0) == given.get("max", 0)
        return self.may_read_back and given.get("output_size") is None


def _resize(tensor, size, memory_format=None):
    resized = host_view(tensor).clone().resize_(size, memory_format=memory_format)
    return tensor if tensor.shape == resized.shape else tensor.set_(device_view(resized))


def _histc(values, bins=100, min=0, max=0):
    """CUDA's counts integers too, which transformers relies on."""
    return _Kernel(aten.histc.default)(values.double(), bins, min, max).to(values.dtype)


def _lazy_kernel(op):
    kernel = functools.cache(lambda: _Kernel(op))
    return lambda *arguments, **options: kernel()(*arguments, **options)


def _register():
    backend_registration._setup_privateuseone_for_python_backend("sim", _Runtime())
    library = torch.library.Library("aten", "IMPL")
    special = {"copy_": _copy, "resize_": _resize, "histc": _histc}
    # A convolution has no CPU kernel of its own, but picks one by the device.
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for qualified in (*names, "aten::convolution"):
        namespace, _, label = qualified.partition("::")
        if namespace != "aten" or label in special:
            continue
        name, _, overload = label.partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        kernel = functools.partial(op.redispatch, _CPU_KEYS) if name in _VIEWS else _lazy_kernel(op)
        library.impl(label, kernel, "PrivateUse1")
    for label, kernel in special.items():
        library.impl(label, kernel, "PrivateUse1")
    torch.empty = _pinning(torch.empty)  # PyTorch has no pinned allocator without a real GPU.
    torch.UntypedStorage.clone = _clone_storage
    return library


_library = _register()  # Its kernels last as long as it does.
SIM = torch.device("sim", 0)
