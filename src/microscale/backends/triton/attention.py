"""Launches RoPE with the write to the KV cache, and paged attention, and chooses their tiles."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from .. import primitives as p
from ..gpus import GpuTarget
from . import runtime
from .fusion import FusedAttention, Heads
from .kernels.attention import AttentionPlan, attention_kernel, merge_kernel
from .kernels.rope import HeadPlan, rope_kernel
from .values import Held

# These bound one head at one position. Sixteen wider ones would outgrow shared memory.
MAX_KEY_BYTES, MAX_VALUE_BYTES = 1152, 1024
_ROPE_ELEMENTS = 512
_MAX_SPLITS, _LEAST_SPLIT = 32, 128
_PROGRAMS_PER_SM = 2  # The context is split until there are this many.
_PARTIAL_ROWS = 256  # This bounds rows times splits, and so the memory of partial results.
_MERGED_COLUMNS = 128


def stored_width(op: p.Attention) -> int:
    return op.head_dim if op.is_latent else op.head_dim + op.value_dim


def _head_plan(heads: Heads) -> HeadPlan:
    count, block = heads.x.width // heads.head_dim, triton.next_power_of_2(heads.head_dim)
    tile = min(max(_ROPE_ELEMENTS // block, 1), triton.next_power_of_2(count))
    norm, rope = heads.norm, heads.rope
    return HeadPlan(
        *(count, heads.head_dim, tile, block),
        *((True, float(norm.epsilon), float(norm.offset)) if norm else (False, 0.0, 0.0)),
        *((rope.start, rope.cos_sin.width // 2, rope.is_interleaved) if rope else (0, 0, False)),
    )


def _paging(op: p.Attention, step: p.Step) -> tuple[Any, ...]:
    pool, table = step.pools[op.pool], step.tables[op.table].contiguous()
    indices = step.positions.contiguous(), step.sequences.contiguous()
    return pool, *indices, table, *table.shape, pool.shape[0]


def _launch_rope(
    values: Mapping[p.Value, Held],
    parts: Mapping[str, Heads | None],
    out: Tensor,
    paging: tuple[Any, ...] = (None,) * 7,
    stored: int = 0,
) -> None:
    tensors, constants, tiles = [], dict[str, Any](), []
    for name in "QKV":
        heads = parts.get(name)
        x, plan = heads and values[heads.x], heads and _head_plan(heads)
        tensors += [x and x.buffer, heads.norm.weight if heads and heads.norm else None]
        constants |= {name: x and x.view, f"{name}_PLAN": plan}
        tiles.append(triton.cdiv(plan.heads, plan.tile) if plan else 0)
        if name != "V":
            cos_sin = values[heads.rope.cos_sin] if heads and heads.rope else None
            tensors.append(cos_sin and cos_sin.buffer)
            constants[f"{name}_COS_SIN"] = cos_sin and cos_sin.view
    runtime.launch(
        rope_kernel,
        (out.shape[0], sum(tiles)),
        *(out, *tensors, *paging),
        **constants,
        Q_TILES=tiles[0],
        K_TILES=tiles[1],
        STORED=stored,
    )


def rope(heads: Heads, values: Mapping[p.Value, Held], dtype: torch.dtype) -> Held:
    out = values[heads.x].empty(heads.x.width, dtype)
    _launch_rope(values, {"Q": heads}, out)
    return Held(out)


@functools.cache
def _plan(
    op: p.Attention, heads: int, is_decoding: bool, target: GpuTarget
) -> tuple[AttentionPlan, dict[str, int]]:
    """Returns the plan and the launch options. Only the sizes in `op` matter."""

    def block(count: int) -> int:
        return max(triton.next_power_of_2(count), 16)

    group, item = heads // op.kv_heads, op.cache_dtype.itemsize
    first = op.value_dim if op.is_latent else op.head_dim
    if not op.is_latent and first > 32 and first <= block(first) * 3 // 4:
        first = block(first) // 2
    second = block(op.head_dim - first) if first < op.head_dim else 0
    key_bytes = (block(first) + second) * item
    row_bytes = key_bytes + (0 if op.is_latent else block(op.value_dim) * item)

    # Wide heads leave registers for only 16 queries, and so does float32, without tensor cores.
    most = 64 if item == 2 and max(key_bytes, block(op.value_dim) * item) <= 384 else 16
    tile_heads = min(triton.next_power_of_2(group), 16 if is_decoding else most)
    tokens = 1 if is_decoding else most // tile_heads
    keys = 16 if item == 4 else 64 if row_bytes <= 512 else 32 if row_bytes <= 1280 else 16
    queries, terms = max(tokens * tile_heads, 16), 4 // item
    room = target.shared_bytes - queries * terms * (key_bytes + keys * item) - 4096
    # Only wgmma, which reads keys from shared memory, has the registers for 64 by 64 scores.
    if room < 2 * keys * row_bytes or (queries == 64 and target.capability != 90):
        keys = max(keys // 2, 16)
    plan = AttentionPlan(
        *(op.kv_heads, group, op.head_dim, op.value_dim, stored_width(op), op.window or 0),
        *(first, block(first), second, block(op.value_dim), queries, keys),
        *(tokens, tile_heads, terms, _LEAST_SPLIT),
    )
    # A key's address comes from the page table, so each buffer of keys takes two pipeline stages.
    # wgmma adds a buffer of its own.
    buffers = min(room // (keys * row_bytes) - 1, 2 if queries == 16 else 1)
    stages = 2 * max(buffers, 0) + 1 if target.capability else 1
    return plan, {"num_warps": 8 if row_bytes > 1024 else 4, "num_stages": stages}


def attention(
    fused: FusedAttention, values: Mapping[p.Value, Held], step: p.Step, dtype: torch.dtype
) -> Held:
    op, q, paging = fused.attention, values[fused.q.x], _paging(fused.attention, step)
    rows, heads = q.buffer.shape[0], op.q.width // op.head_dim
    changed = fused.q if fused.q.norm or fused.q.rope else None
    q = Held(q.empty(op.q.width, torch.float32)) if changed else q
    parts = {"Q": changed, "K": fused.k, "V": fused.v}
    _launch_rope(values, parts, q.buffer, paging, stored_width(op))

    sequences = rows if step.runs is None else len(step.runs)
    target = runtime.target_of(q.buffer.device)
    sizes = op._replace(q=p.Value(0, 0), k=None, v=None, pool=0, table=0, sinks=None)
    plan, options = _plan(sizes, heads, sequences == rows, target)
    head_tiles = op.kv_heads * triton.cdiv(plan.group, plan.tile_heads)
    programs = max((sequences + (rows - sequences) // plan.tokens) * head_tiles, 1)
    longest = step.tables[op.table].shape[1] * p.PAGE
    useful = triton.cdiv(min(longest, op.window or longest), plan.least_split)
    wanted = _PROGRAMS_PER_SM * target.sms // programs
    splits = max(min(wanted, useful, _PARTIAL_ROWS // max(rows, 1), _MAX_SPLITS), 1)

    out, count = q.empty(heads * op.value_dim, dtype), rows * heads * splits if splits > 1 else 1
    partial = [out.new_empty(count, width, dtype=torch.float32) for width in (op.value_dim, 1)]
    runtime.launch(
        attention_kernel,
        (rows, head_tiles, splits),
        *(q.buffer, op.sinks, out, *partial, *paging, rows, splits, float(op.scale)),
        Q=q.view,
        PLAN=plan,
        **options,
    )
    if splits > 1:
        columns = min(plan.block_value, _MERGED_COLUMNS)
        runtime.launch(
            merge_kernel,
            (rows * heads, triton.cdiv(op.value_dim, columns)),
            *(*partial, out, splits),
            VALUE_DIM=op.value_dim,
            MAX_SPLITS=_MAX_SPLITS,
            BLOCK=columns,
        )
    return Held(out)
