"""The keys and tensors that other writers add, and the values at which they change no logit.

Anything else is refused, even if llama.cpp ignores it today: it says that the model computes
something which we would leave out.
"""

import math
import warnings
from typing import Any

from ...display import listed
from ..checkpoint import LazyTensor

_AT_ANY_VALUE = (
    "tensor_data_layout",
    "attention.layer_norm_epsilon",  # every norm here is an RMSNorm
    "rope.dimension_sections",  # M-RoPE's positions are all the same for text
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",  # YaRN has taken it already
    *("pooling_type", "classifier.", "embedding_length_out"),  # for embeddings and reranking
    "ssm.",  # of a Granite hybrid without Mamba layers; their tensors would be refused
)
# llama.cpp takes zero for "not set" in most keys.
_AT_FIXED_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "use_parallel_residual": (False,),
    "rope.scaling.attn_factor": (1,),
    **dict.fromkeys(
        (
            *("expert_count", "expert_used_count", "leading_dense_block_count"),
            *("expert_shared_count", "expert_shared_feed_forward_length", "nextn_predict_layers"),
            *("attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.alpha"),
            *("attn_logit_softcapping", "router_logit_softcapping", "final_logit_softcapping"),
        ),
        (0,),
    ),
    **dict.fromkeys(
        (
            *("expert_group_count", "expert_group_used_count", "expert_weights_scale"),
            *("moe_every_n_layers", "interleave_moe_layer_step"),
            *("embedding_scale", "residual_scale", "logit_scale"),
        ),
        (0, 1),
    ),
}
_SOFTMAX, _SOFTMAX_OF_TOP_K = 1, 3  # values of expert_gating_func
_FOR_ACTIVATIONS = (".input_scale", ".k_scale", ".v_scale")
_OTHER_HEADS = ("cls.", "dense_2.", "dense_3.")


def is_neutral(key: str, value: Any, config: Any) -> bool:
    """Whether a key that `config` was not made from agrees with it."""
    rope, is_sliding = config.rope_parameters, config.model_type == "gpt_oss"
    if key in _AT_ANY_VALUE or f"{key.partition('.')[0]}." in _AT_ANY_VALUE:
        return True
    if key.startswith("rope.scaling.yarn_") and rope["rope_type"] != "yarn":
        return True
    if key.endswith("_swa") and not is_sliding:
        return True
    if key == "attention.sliding_window":
        return isinstance(value, int) and (value == 0 or value >= config.max_position_embeddings)
    allowed = (_AT_FIXED_VALUES | _following(config)).get(key, ())
    if isinstance(value, float):
        return any(math.isclose(value, a, rel_tol=1e-6) for a in allowed if not isinstance(a, list))
    return value in allowed


def _following(config: Any) -> dict[str, tuple[Any, ...]]:
    """The neutral values that depend on the model."""
    rope, layers = config.rope_parameters, config.num_hidden_layers
    renormalizes = getattr(config, "norm_topk_prob", True)
    has_experts = hasattr(config, "num_experts_per_tok")
    swa = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    alternating = [index % 2 == 0 for index in range(layers)]
    return {
        "attention.scale": (0, config.head_dim**-0.5),
        "attention.rope_pattern": ([True] * layers,),
        "attention.sliding_window_pattern": (
            (2, alternating) if config.model_type == "gpt_oss" else (1, [False] * layers)
        ),
        **dict.fromkeys(swa, (config.head_dim,)),
        "expert_feed_forward_length": (0, config.intermediate_size),
        "expert_gating_func": (0, _SOFTMAX, *[_SOFTMAX_OF_TOP_K] * renormalizes),
        "expert_weights_norm": (renormalizes,) if has_experts else (False, True),
        "rope.freq_base_swa": (rope["rope_theta"],),
        "rope.scaling.yarn_beta_fast": (32,),
        "rope.scaling.yarn_beta_slow": (1,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        "rope.scaling.yarn_log_multiplier": (0,),
        "rope.scaling.yarn_truncate": (rope.get("truncate", True),),
        # The converter puts either a multiplier of YaRN's own gain here, or that gain.
        "rope.scaling.yarn_attn_factor": (1, 1 + 0.1 * math.log(rope.get("factor", 1))),
    }


def without_unused(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Leaves out the tensors that the logits do not pass through, and says so."""
    scales = [key for key in tensors if key.endswith(_FOR_ACTIVATIONS)]
    heads = [key for key in tensors if key.startswith(_OTHER_HEADS)]
    if scales:
        warnings.warn(f"scales for activations, such as {scales[0]}, are left out", stacklevel=1)
    if heads:
        warnings.warn(f"{listed(heads)}, for embedding or reranking, is left out", stacklevel=1)
    unused = {*scales, *heads}
    return {key: stored for key, stored in tensors.items() if key not in unused}


def is_identity(key: str, stored: LazyTensor) -> bool:
    """Whether this is a bias of zeros, or a factor of ones."""
    if stored.is_packed or not key.endswith((".bias", ".scale", "rope_freqs.weight")):
        return False
    return bool((stored.read() == (0 if key.endswith(".bias") else 1)).all())
