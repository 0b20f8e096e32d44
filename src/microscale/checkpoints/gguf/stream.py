"""Writes a GGUF file's tensors before its header, since their types can depend on their values.

Room is left at the front, and a key full of spaces takes up what the header does not need.
"""

from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from torch import Tensor

from .blocks import TensorType

_PADDING_KEY = "microscale.padding"
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


class Stream:
    def __init__(self, writer: gguf.GGUFWriter, file: BinaryIO, room: int) -> None:
        """`room` bounds the bytes that the header gains after the metadata that it has now."""
        self._writer, self._file = writer, file
        writer.add_key_value(_PADDING_KEY, "", gguf.GGUFValueType.STRING)
        self._start = writer.ggml_pad(_header_size(writer) + room, _ALIGNMENT)
        file.seek(self._start)

    def add(self, name: str, shape: tuple[int, ...], kind: TensorType, data: Tensor) -> None:
        # Signed, since the package would look up the block size of uint8 data by its type id.
        self._writer.add_tensor_info(name, shape, np.dtype(np.int8), data.nbytes, kind.id)  # type: ignore[arg-type]
        # A lone value is contiguous at any stride, but can be viewed as bytes only at 1.
        flat = data.contiguous().as_strided((data.numel(),), (1,))
        self._file.write(flat.view(torch.uint8).numpy().data)
        self._writer.write_padding(self._file, data.nbytes)

    def finish(self, scratch: Path) -> None:
        writer = self._writer
        writer.kv_data[0][_PADDING_KEY].value = " " * (self._start - _header_size(writer))
        try:
            writer.write_header_to_file(scratch)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        header = scratch.read_bytes()
        assert len(header) == self._start, "the header would not end where the tensors begin"
        self._file.seek(0)
        self._file.write(header)
        self._file.flush()


def _header_size(writer: gguf.GGUFWriter) -> int:
    keys = sum(_size(key) + 4 + _size(item.value) for key, item in writer.kv_data[0].items())
    tensors = sum(_size(key) + 16 + 8 * len(info.shape) for key, info in writer.tensors[0].items())
    return 24 + keys + tensors


def _size(value: Any) -> int:
    """All our numbers have 32 bits."""
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, list):
        return 12 + sum(map(_size, value))
    return 1 if isinstance(value, bool) else 4
