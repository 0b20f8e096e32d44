"""`microscale bench codec`: quantize and dequantize."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import FORMATS
from ..ops.codec import dequantize, quantize
from .measure import PAST_CACHE_BYTES, Job, normal, sqnr, time_jobs
from .peers import TORCHAO_ELEMENTS, find_ggml, has_torchao, torchao_quantize
from .report import Table

_COLUMNS = 8192


class _Codec(NamedTuple):
    kernel: str
    format: str
    x: Tensor
    encode: Callable[[Tensor], Any]
    decode: Callable[[Any], Tensor]


def run(quick: bool) -> Iterator[Table]:
    bf16 = normal(64 if quick else PAST_CACHE_BYTES // 4 // _COLUMNS, _COLUMNS)
    x = bf16.float()
    sample = x[: len(x) // 16]  # The other libraries, which are slow, and the SQNR use only this.
    table = Table(f"Codecs on float32 {list(x.shape)}; GB/s counts the float32 side")

    codecs = [
        _Codec("microscale", name, x, partial(quantize, format=name), dequantize)
        for name in FORMATS
    ]
    if peer := find_ggml(table):
        for kind in ("mxfp4", "nvfp4", "q8_0"):
            decode = partial(peer.dequantize, kind=kind, out=torch.empty_like(sample))
            encode = partial(peer.quantize, kind=kind)
            codecs.append(_Codec("llama.cpp, 1 thread", kind, sample, encode, decode))
    if has_torchao(table):
        for name in TORCHAO_ELEMENTS:
            encode = partial(torchao_quantize, format=name)
            codecs.append(_Codec("torchao", name, sample, encode, lambda q: q.dequantize(x.dtype)))

    jobs = [Job(x.amax), Job(bf16.float), Job(partial(torch.empty_like(x).copy_, bf16))]
    for codec in codecs:
        encoded = codec.encode(codec.x)
        jobs += [Job(partial(codec.encode, codec.x)), Job(partial(codec.decode, encoded))]
    read, cast, copy, *times = time_jobs(jobs, 0 if quick else 20)

    for codec, encoding, decoding in zip(codecs, times[::2], times[1::2], strict=True):
        fraction = codec.x.nbytes / x.nbytes
        table.add(
            kernel=codec.kernel,
            format=codec.format,
            quantize_gb_per_s=codec.x.nbytes / encoding / 1e9,
            over_read=fraction * read / encoding,
            dequantize_gb_per_s=codec.x.nbytes / decoding / 1e9,
            over_cast=fraction * cast / decoding,
            sqnr_db=sqnr(sample, codec.decode(codec.encode(sample))),
        )
    table.add(kernel="PyTorch read (amax)", quantize_gb_per_s=x.nbytes / read / 1e9, over_read=1.0)
    for kernel, seconds in (("PyTorch cast", cast), ("PyTorch cast, memory reused", copy)):
        speed = x.nbytes / seconds / 1e9
        table.add(kernel=kernel, format="bf16", dequantize_gb_per_s=speed, over_cast=cast / seconds)
    table.notes.append(
        "A cast into fresh memory can be mostly page faults; microscale asks for huge pages."
    )
    yield table
