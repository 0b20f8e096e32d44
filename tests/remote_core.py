"""A stand-in for microscale._core that forwards each call to tests/native/server.cpp."""

import struct
import subprocess
from functools import partial
from types import SimpleNamespace

import torch

# In the order of the C++ enum Dtype.
DTYPES = [None, torch.float32, torch.bfloat16, torch.float16, torch.uint8, torch.int64]


class RemoteCore:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.isas = self.process.stdout.readline().decode().split()

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0

    def available_isas(self):
        return self.isas

    def hold(self, capsule):
        return torch.utils.dlpack.from_dlpack(capsule)

    def compile(self, source):
        return SimpleNamespace(run=partial(self.call, "run_program", source))

    def __getattr__(self, name):
        return partial(self.call, name)

    def call(self, name, *arguments):
        buffers = []
        self.process.stdin.write(encode((name, *arguments), buffers))
        self.process.stdin.flush()
        result, error_length = struct.unpack("<qq", self.read(16))
        error = self.read(error_length).decode()
        for buffer in buffers:
            buffer[:] = self.read(len(buffer))
        if error:
            raise ValueError(error)
        return result

    def read(self, size):
        data = self.process.stdout.read(size)
        assert len(data) == size, "the core's server died; its standard error says why"
        return data


def encode(value, buffers):
    match value:
        case tuple():
            return b"".join(encode(part, buffers) for part in value)
        case list():
            return encode((len(value), *value), buffers)
        case bool():
            return struct.pack("<?", value)
        case int():
            return struct.pack("<q", value)
        case float():
            return struct.pack("<d", value)
        case str():
            return struct.pack("<q", len(value.encode())) + value.encode()
        case None:
            return struct.pack("<qq", 0, 0)
    tensor = torch.utils.dlpack.from_dlpack(value)
    header = struct.pack("<qq", DTYPES.index(tensor.dtype), tensor.numel())
    if tensor.numel() == 0:
        return header
    buffers.append(memoryview(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()))
    return header + buffers[-1]
