"""Stands in for torch.cuda's graphs and streams, on CPU tensors.

A graph replays the operators and Triton launches that it recorded, on the memory that they had, and
runs none of the Python around them. It keeps alive only what was allocated during its capture. So a
moved tensor gives a wrong result, and a freed one raises.
"""

import contextlib
import sys
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from microscale.models.engine import runner

READS_BACK = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}


class Address:
    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        assert self.storage() is not None, "the graph points at freed memory"
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


def storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.work, self.memory = cuda, [], []

    def capture_begin(self, pool, capture_error_mode):
        assert self.cuda.current is not self.cuda.default, "the default stream cannot capture"
        users = [graph() for graph in pool.graphs]
        assert not users or any(users), "the pool was freed with its last graph"
        pool.graphs.append(weakref.ref(self))
        self.cuda.captures.append(pool)
        self.cuda.capturing = self.__enter__()

    def capture_end(self):
        self.cuda.capturing = self.__exit__(None, None, None)
        if self.cuda.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        for storage in self.memory:  # A real capture computes nothing.
            storage.fill_(255)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = arguments, options or {}
        assert function.overloadpacket.__name__ not in READS_BACK, "a capture cannot read back"
        result = function(*arguments, **given[1])
        old = set(map(id, held := storages(given)))
        new = [storage for storage in storages(result) if id(storage) not in old]
        self.memory += new
        if new or (function._schema.is_mutable and held):
            self.record(function, given, result if new else ())
        return result

    def record(self, function, given, result):
        self.work.append((function, *tree_map_only(torch.Tensor, Address, (given, result))))

    def replay(self):
        self.cuda.replays += 1
        for function, *addresses in self.work:
            (arguments, options), targets = tree_map_only(Address, Address.tensor, addresses)
            results = tree_leaves(function(*arguments, **options))
            for target, result in zip(tree_leaves(targets), results, strict=False):
                target.copy_(result)


class Stream:
    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class Cuda:
    """Makes every engine replay graphs. `captures` has the memory pool of each capture."""

    def __init__(self, monkeypatch):
        self.current = self.default = Stream()
        self.captures, self.replays, self.capturing, self.fails = [], 0, None, False
        for name, stand_in in {
            "CUDAGraph": lambda: Graph(self),
            "Stream": Stream,
            "stream": self.stream,
            "current_stream": lambda: self.current,
            "device": contextlib.nullcontext,
            "graph_pool_handle": lambda: SimpleNamespace(graphs=[]),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(runner, "replays_graphs", lambda program: True)
        for name in ("tolist", "numpy"):  # These do not pass through the dispatcher.
            monkeypatch.setattr(torch.Tensor, name, self.refused(getattr(torch.Tensor, name)))
        if runtime := sys.modules.get("microscale.backends.triton.runtime"):
            monkeypatch.setattr(runtime, "launch", self.recorded(runtime.launch))

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def refused(self, method):
        def checking(*arguments, **options):
            assert not self.capturing, "a capture cannot read back"
            return method(*arguments, **options)

        return checking

    def recorded(self, launch):
        def recording(*arguments, **options):
            if not (graph := self.capturing):
                return launch(*arguments, **options)
            graph.record(launch, (arguments, options), ())

        return recording
