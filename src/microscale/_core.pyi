# csrc/core/api.h documents these functions.
from typing import Any, TypeAlias

_Buffer: TypeAlias = Any  # a DLPack capsule, what `hold` made of one, or None
_Tensor: TypeAlias = tuple[str, tuple[int, int, int], _Buffer, _Buffer, _Buffer]
_Parts: TypeAlias = tuple[Any, ...]

def hold(capsule: Any, /) -> Any: ...
def available_isas() -> list[str]: ...
def select_isa(name: str, /) -> None: ...
def quantize(x: _Buffer, rule: str, out: _Tensor, threads: int, /) -> None: ...
def dequantize(tensor: _Tensor, out: _Buffer, threads: int, /) -> None: ...
def pack_panels(tensor: _Tensor, panels: _Tensor, threads: int, /) -> bool: ...
def unpack_panels(panels: _Tensor, rows: _Buffer, out: _Tensor, threads: int, /) -> None: ...
def multiply(
    x: _Tensor,
    activation_format: str,
    weights: _Tensor,
    ordinary: bool,
    ends: _Buffer,
    counts: _Buffer,
    bias: _Buffer,
    out: _Buffer,
    threads: int,
    /,
) -> None: ...
def moe(
    x: _Tensor,
    activation_format: str,
    gate_up: _Tensor,
    gate_up_ordinary: bool,
    gate_up_bias: _Buffer,
    down: _Tensor,
    down_ordinary: bool,
    down_bias: _Buffer,
    gate: tuple[str, float, float],
    top_k: int,
    expert_ids: _Buffer,
    expert_weights: _Buffer,
    out: _Buffer,
    threads: int,
    /,
) -> None: ...
def attention_block(
    stream: _Parts, attention: _Parts, cache: _Parts, tokens: _Parts, threads: int, /
) -> None: ...
def mlp_block(stream: _Parts, mlp: _Parts, threads: int, /) -> None: ...
def experts_block(stream: _Parts, experts: _Parts, chosen: _Buffer, threads: int, /) -> None: ...
def embed(table: _Tensor, ids: _Buffer, out: _Buffer, /) -> None: ...
def head_block(
    stream: _Parts, norm: _Parts, head: _Parts, logits: _Buffer, threads: int, /
) -> None: ...
def plain_head_block(
    stream: _Parts, norm: _Parts, head: _Buffer, logits: _Buffer, threads: int, /
) -> None: ...
def route_block(
    stream: _Parts, norm: _Parts, router: _Parts, *outputs_and_threads: Any
) -> None: ...
def find_route(
    expert_ids: _Buffer, top_k: int, firsts: _Buffer, order: _Buffer, counts: _Buffer, /
) -> None: ...
def gather_rows(
    source: _Parts, picks: _Buffer, out: _Parts, nbytes: int, threads: int, /
) -> None: ...
def sort_choices(ids: _Parts, top_k: int, first: int, *outputs: _Buffer) -> None: ...
