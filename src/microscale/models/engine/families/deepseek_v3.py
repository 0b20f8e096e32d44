"""DeepSeek-V3, Kimi-K2 and GLM-4.7-Flash: latent attention (MLA), and a sigmoid router with groups.

Attention is absorbed. kv_b_proj would expand every cached latent into each head's key and value.
Instead its key rows are applied to the query, and its value rows to the attention's result, so that
all heads attend to the latents themselves.
"""

from typing import Any

import torch
from torch import Tensor

from ....backends import primitives as p
from ....backends.primitives import Value
from ..builder import Builder
from ..registry import binds
from . import llama, lora, qwen_moe
from .common import causal_lm, check_attention

binds("deepseek_v3.DeepseekV3RMSNorm", "glm4_moe_lite.Glm4MoeLiteRMSNorm")(llama.rms_norm)
binds("deepseek_v3.DeepseekV3MLP", "glm4_moe_lite.Glm4MoeLiteMLP")(llama.mlp)
binds("deepseek_v3.DeepseekV3DecoderLayer", "glm4_moe_lite.Glm4MoeLiteDecoderLayer")(llama.layer)
binds("deepseek_v3.DeepseekV3Model", "glm4_moe_lite.Glm4MoeLiteModel")(llama.trunk)
binds("deepseek_v3.DeepseekV3ForCausalLM", "glm4_moe_lite.Glm4MoeLiteForCausalLM")(causal_lm)


@binds("deepseek_v3.DeepseekV3Attention", "glm4_moe_lite.Glm4MoeLiteAttention")
def attention(b: Builder, m: Any, x: Value, cos_sin: Value, window: int | None) -> Value:
    check_attention(m, window)
    rank, plain, rotated = m.kv_lora_rank, m.qk_nope_head_dim, m.qk_rope_head_dim
    q = b(m.q_proj if m.q_lora_rank is None else m.q_a_proj, x)
    kv = b(m.kv_a_proj_with_mqa, x)
    if m.q_lora_rank is not None:
        q = b(m.q_b_proj, b(m.q_a_layernorm, q))
    heads = q.width // m.qk_head_dim
    base, adapters = lora.terms(b, m.kv_b_proj)
    factors = [part for a, c, scaling in adapters for part in (a.weight, c.weight, scaling)]
    to_latent, to_values = b.derived(_split_by_head, base.weight, heads, plain, *factors)

    def rope(part: Value, start: int, groups: int) -> Value:
        # transformers also reorders interleaved pairs, in q and k alike, which changes no score.
        own = b.emit(p.Columns(part, start, rotated, groups))
        return b.emit(p.Rope(own, cos_sin, rotated, 0, bool(m.config.rope_interleave)))

    absorbed = b.emit(p.Linear(b.emit(p.Columns(q, 0, plain, heads)), to_latent))
    q = b.emit(p.Join(absorbed, rope(q, plain, heads), heads))
    latent = b(m.kv_a_layernorm, b.emit(p.Columns(kv, 0, rank)))
    k = b.emit(p.Join(latent, rope(kv, rank, 1)))
    attended = b.attention(q, k, None, k.width, m.scaling, window, value_dim=rank)
    return b(m.o_proj, b.emit(p.Linear(attended, to_values)))


def _split_by_head(weight: Tensor, heads: int, key_dim: int, *factors: Any) -> list[Tensor]:
    """Returns kv_b_proj's key rows as [heads, rank, key_dim], and its values' [heads, dim, rank].

    `factors` has A, B and the scaling of each LoRA adapter. A packed weight's blocks run along the
    rank, which the keys' matmul does not sum over, so the results are floats.
    """
    for a, c, scaling in zip(factors[::3], factors[1::3], factors[2::3], strict=True):
        weight = torch.addmm(weight.float(), c.float(), a.float(), alpha=scaling)
    if torch.equal(narrow := weight.bfloat16(), weight):  # This holds for every MX format.
        weight = narrow
    by_head = weight.unflatten(0, (heads, -1))
    parts = by_head[:, :key_dim].mT, by_head[:, key_dim:]
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


@binds("deepseek_v3.DeepseekV3TopkRouter", "glm4_moe_lite.Glm4MoeLiteTopkRouter")
def router(b: Builder, m: Any, x: Value) -> Value:
    logits = b.emit(p.Linear(x, m.weight))
    choice = m.e_score_correction_bias, m.num_group, m.topk_group
    return b.emit(
        p.Route(
            logits, m.top_k, "sigmoid", bool(m.norm_topk_prob), *choice, m.routed_scaling_factor
        )
    )


@binds("deepseek_v3.DeepseekV3MoE", "glm4_moe_lite.Glm4MoeLiteMoE")
def moe(b: Builder, m: Any, x: Value) -> Value:
    return b.emit(p.Add(qwen_moe.moe(b, m, x), b(m.shared_experts, x)))
