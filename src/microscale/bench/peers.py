"""The other libraries that benchmarks time: llama.cpp's CPU kernels, and torchao's MX tensors.

llama.cpp is called through ggml's public C interface. Its libraries come from GGML_LIB_DIR, or
from `pip install llama-cpp-python`, which compiles them for this processor.
"""

import ctypes
import functools
import importlib.util
import os
import platform
import subprocess
import sys
import weakref
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .report import Table

TORCHAO_ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn}
# These ggml type ids are fixed by GGUF. They are listed here so that gpu-check needs no gguf.
_TYPES = {"f32": 0, "q8_0": 8, "q6_k": 14, "i32": 26, "mxfp4": 39, "nvfp4": 40}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # Each has the result type, then the argument types.
    "ggml_init": (_P, _InitParams),
    "ggml_free": (None, _P),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "ggml_new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "ggml_mul_mat": (_P, _P, _P, _P),
    "ggml_mul_mat_id": (_P, _P, _P, _P, _P),
    "ggml_new_graph": (_P, _P),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_backend_cpu_init": (_P,),
    "ggml_backend_cpu_reg": (_P,),
    "ggml_backend_cpu_buffer_type": (_P,),
    "ggml_backend_cpu_set_n_threads": (None, _P, c_int),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_buft_name": (c_char_p, _P),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, _P, _P),
}
_DISCARD_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, _P)(lambda *_: None)


class Ggml:
    def __init__(self, folder: Path) -> None:
        suffix = "dylib" if platform.system() == "Darwin" else "so"
        ctypes.CDLL(str(folder / f"libggml-base.{suffix}"), ctypes.RTLD_GLOBAL)
        self.lib = ctypes.CDLL(str(folder / f"libggml-cpu.{suffix}"))
        if platform.machine() == "x86_64" and not self.lib.ggml_cpu_has_avx2():
            raise ValueError(f"{folder} was built without AVX2, so it is no fair peer; remove it")
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.lib, name)
            function.restype, function.argtypes = result, arguments
        self.uses_amx = bool(self.lib.ggml_cpu_has_amx_int8())
        self.lib.ggml_log_set(_DISCARD_LOG, None)
        self.backend = self.lib.ggml_backend_cpu_init()
        self.lib.ggml_backend_cpu_set_n_threads(self.backend, torch.get_num_threads())

    def quantize(self, x: Tensor, kind: str) -> Tensor:
        """Quantizes contiguous float32 [..., K] to uint8 blocks [..., bytes], on one thread."""
        k, type_id = x.shape[-1], _TYPES[kind]
        blocks = x.new_empty(*x.shape[:-1], self.lib.ggml_row_size(type_id, k), dtype=torch.uint8)
        rows = x.numel() // k
        self.lib.ggml_quantize_chunk(type_id, x.data_ptr(), blocks.data_ptr(), 0, rows, k, None)
        return blocks

    def dequantize(self, blocks: Tensor, kind: str, out: Tensor) -> Tensor:
        decode = getattr(self.lib, f"dequantize_row_{kind}")
        decode(_P(blocks.data_ptr()), _P(out.data_ptr()), c_int64(out.numel()))
        return out

    def buffer_type(self, name: bytes | None) -> int:
        """Returns the ggml buffer type with `name` in its name if there is one, else the plain."""
        if name:
            address = self.lib.ggml_backend_reg_get_proc_address(
                self.lib.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
            )
            extra, index = ctypes.CFUNCTYPE(ctypes.POINTER(_P), _P)(address)(None), 0
            while extra[index]:
                if name in self.lib.ggml_backend_buft_name(extra[index]):
                    return int(extra[index])
                index += 1
        return int(self.lib.ggml_backend_cpu_buffer_type())


@functools.cache
def _load_ggml() -> Ggml | None:
    if folder := os.environ.get("GGML_LIB_DIR"):
        return Ggml(Path(folder))
    spec = importlib.util.find_spec("llama_cpp")
    return Ggml(Path(spec.origin).parent / "lib") if spec and spec.origin else None


@functools.cache
def llama_cpp_uses_amx() -> bool:
    """If so, PyTorch's bfloat16 GEMMs must wait until it has finished in this process.

    They reset the tile registers, which llama.cpp sets up only once. This raises an error for a
    build that would crash anyway, which another process finds out by running this module.
    """
    if not (ggml := _load_ggml()) or not ggml.uses_amx:
        return False
    if subprocess.run([sys.executable, "-m", __name__], capture_output=True).returncode:
        raise ValueError(
            "llama.cpp's AMX kernels crash, as they do when GCC 12 compiles them; run "
            '`CXXFLAGS="-fno-tree-dse -fno-dse" pip install --force-reinstall --no-deps '
            "--no-cache-dir llama-cpp-python`"
        )
    return True


def find_ggml(table: Table) -> Ggml | None:
    """Returns llama.cpp's kernels if they are installed, and otherwise adds a note to `table`."""
    if not (ggml := _load_ggml()):
        table.notes.append("llama.cpp is left out: `pip install llama-cpp-python` adds it.")
    return ggml


def has_torchao(table: Table) -> bool:
    """Returns whether torchao is installed, and otherwise adds a note to `table`."""
    if not (spec := importlib.util.find_spec("torchao")):
        table.notes.append("torchao is left out: `pip install torchao` adds it.")
    return spec is not None


def torchao_quantize(x: Tensor, format: str) -> Any:
    """Returns an MXTensor, quantized by torchao's default scale rule, which is `floor`."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(x, TORCHAO_ELEMENTS[format], block_size=32)


class _Context:
    """Owns some ggml tensors and their memory."""

    def __init__(self, ggml: Ggml) -> None:
        self.ggml, self.lib = ggml, ggml.lib
        self.handle = self.lib.ggml_init(_InitParams(8 << 20, None, True))
        self._contents: list[tuple[int, Tensor]] = []
        weakref.finalize(self, self.lib.ggml_free, self.handle)

    def add(self, kind: str, contents: Tensor, *lengths: int) -> int:
        tensor: int = self.lib.ggml_new_tensor_3d(self.handle, _TYPES[kind], *lengths)
        self._contents.append((tensor, contents.contiguous()))
        return tensor

    def allocate(self, buffer: bytes | None = None) -> None:
        kind = self.ggml.buffer_type(buffer)
        memory = self.lib.ggml_backend_alloc_ctx_tensors_from_buft(self.handle, kind)
        weakref.finalize(self, self.lib.ggml_backend_buffer_free, memory)
        while self._contents:
            tensor, contents = self._contents.pop()
            self.lib.ggml_backend_tensor_set(tensor, contents.data_ptr(), 0, contents.nbytes)


class GgmlWeights(_Context):
    """Copies of quantized weights [N, bytes] or [experts, N, bytes], loaded as llama.cpp would."""

    def __init__(self, ggml: Ggml, blocks: Tensor, kind: str, k: int, copies: int = 1) -> None:
        super().__init__(ggml)
        self.n, self.nbytes = blocks.shape[-2], blocks.nbytes
        experts = len(blocks) if blocks.ndim == 3 else 1
        self.copies = [self.add(kind, blocks, k, self.n, experts) for _ in range(copies)]
        # Of the types that are timed here, x86-64 builds repack only MXFP4. The others go to AMX
        # where the processor has it, which takes single matrices of whole pairs of tiles.
        suits_amx = experts == 1 and self.n % 32 == 0
        self.allocate(b"REPACK" if kind == "mxfp4" else b"AMX" if suits_amx else None)


class GgmlMatmul(_Context):
    """A graph that quantizes x [M, K] and multiplies it by the first `copies` of the weights."""

    def __init__(
        self, x: Tensor, weights: GgmlWeights, copies: int = 1, expert_ids: Tensor | None = None
    ) -> None:
        super().__init__(weights.ggml)
        self._weights, (m, k), used = weights, x.shape, weights.copies[:copies]
        if expert_ids is None:
            a = self.add("f32", x.float(), k, m, 1)
            self._outputs = [self.lib.ggml_mul_mat(self.handle, w, a) for w in used]
        else:
            a = self.add("f32", x.float(), k, 1, m)
            ids = self.add("i32", expert_ids.int(), expert_ids.shape[1], m, 1)
            self._outputs = [self.lib.ggml_mul_mat_id(self.handle, w, a, ids) for w in used]
        self._rows = m if expert_ids is None else expert_ids.numel()
        self._graph = self.lib.ggml_new_graph(self.handle)
        for output in self._outputs:
            self.lib.ggml_build_forward_expand(self._graph, output)
        self.allocate()

    def run(self) -> None:
        self.lib.ggml_backend_graph_compute(self.ggml.backend, self._graph)

    def result(self) -> Tensor:
        self.run()
        out = torch.empty(self._rows, self._weights.n)
        self.lib.ggml_backend_tensor_get(self._outputs[0], out.data_ptr(), 0, out.nbytes)
        return out


if __name__ == "__main__" and (_ggml := _load_ggml()):
    _x = torch.ones(32, 32)
    GgmlMatmul(_x, GgmlWeights(_ggml, _ggml.quantize(_x, "q8_0"), "q8_0", 32)).run()
