"""Finds every MoE language architecture in the installed transformers, and builds tiny ones.

Nothing here uses microscale, so the tests can hold microscale against it.
"""

import contextlib
import copy
import dataclasses
import functools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 256
HIDDEN = 128
EXPERTS = 6

# The first pattern that matches a setting's whole name gives its size. The widths differ from
# one another, so that no expert matrix is square and one width cannot pass for another.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|(out|text|projection|vision|audio)_hidden_size|ple_embed_dim": HIDDEN,
    r"(adapter_(in|out)|(vision_)?output|projector_(input|output))_dim|adapter_input_size": HIDDEN,
    r"moe_intermediate_size|expert_ffn_hidden_size": 96,
    r".*shared?_.*(intermediate_size|dim)|moe_hidden_size": 64,
    r".*intermediate_size.*|.*(ffn|mlp)_(hidden_size|dim)": 160,
    r"(projector|router|merged)_hidden_size|projection_hidden_dim|[qo]_lora_rank|kv_lora_rank": 64,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|zero_expert_num": 2,
    r"n_groups?|num_expert_group|o_groups|hc_(mult|count)|hc_sinkhorn_iters": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*num_key_value_heads|linear_num_key_heads|kv_n_heads": 2,
    r"mamba_(n|num)_heads|index_(n|num)_heads|index_(topk|pool_size)": 8,
    r".*attention_heads(_per_layer)?|(linear_)?(n|num)_(value_)?heads": 4,
    r"qk_head_dim": 64,
    r".*head_dim|kv_channels|mamba_d_head|query_pre_attn_scalar|hidden_size_per_layer_input": 32,
    r"mamba_dt_rank|.*_lowrank|.*_(gate|norm)_rank|downsample_hidden_size|output_channels": 32,
    r"rotary_dim|mamba_d_state|ssm_state_size|num_position_embeddings|rel_extent": 16,
    r"sliding_window(_size)?|(attention_|mamba_)?chunk_size|block_size": 8,
    r"pos_emb_(height|width)|posemb_grid_size|floor_scale|log_scaling_n_floor": 4,
    r"index_(compression|num_local_tokens|num_sink_tokens|kpool)": 2,
    r"max_position_embeddings|max_seq_len|position_embedding_size": 256,
    r"num_hidden_layers|n_layers|num_layers|depth|encoder_layers": 2,
}
# Real limits are 7 to 10, which activations of about 1 would never reach.
_LIMITS = {"swiglu_limit": 0.75, "mlp_gate_softcap": 1.5, "mlp_up_softcap": 1.25}
# Some defaults leave these unset, which switches the experts off.
_EXPERT_SETTINGS = r"num_experts(_per_tok)?|n_routed_experts|top_k_experts|moe_intermediate_size"
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# What the rules cannot guess, by the `model_type` of a config or a sub-config.
_LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
_DENSE_THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [6, 6, 4]}}
_PARTIAL_MROPE = {
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
}
_QWEN4_INDEXER = {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2}
_QWEN4_INDEXER |= {"indexer_n_heads": 4, "indexer_head_dim": 32}
_SAM = {"global_attn_indexes": [1], "image_size": 64, "downsample_channels": [32, HIDDEN]}
_EXCEPTIONS = {
    "aria": {"projector_patch_to_query_dict": {49: 4}},
    "bailing_hybrid": {"swiglu_limits": [0, 0.75, 1.0], "swiglu_limits_shared": [0, 1.0, 0.5]},
    "cohere2_moe": {"logit_scale": 0.75},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 2.0, "kv_n_heads": 2},
        "ffn_config": {"moe_top_k": 2, "ffn_hidden_size": 96},
    },
    "deepseek_ocr2_sam_vision_model": _SAM,
    "deepseek_ocr2_text": _DENSE_THEN_SPARSE,
    "deepseek_v2": {"first_k_dense_replace": 1},
    "deepseek_v4": {
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "partial_rotary_factor": 0.5,
    },
    "diffusion_gemma_text": {"global_head_dim": 64},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "head_dim": 64,
        "swa_head_dim": 64,
        "swa_qk_nope_head_dim": 32,
        "swa_v_head_dim": 32,
        **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 2),
        **dict.fromkeys(["swa_q_lora_rank", "swa_kv_lora_rank"], 32),
    },
    "ernie4_5_vl_moe_text": _MROPE | {"moe_intermediate_size": [96, 32]},
    "flint": {"mlp_only_layers": [0]},
    "gemma4": {"vision_config": {"patch_size": 4}},
    "gemma4_text": {
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
    },
    "glm4v_moe_text": _PARTIAL_MROPE,
    "glm_moe_dsa": {
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "indexer_types": ["full", "full", "shared"],
    },
    "granitemoehybrid": _LINEAR_THEN_FULL,
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": EXPERTS, "moe_topk": 2},
    "hy_v4_vl_text": _MROPE,
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_num_passes": 2,
    },
    "inkling_text": {"log_scaling_n_floor": 4, "logits_mup_width_multiplier": 2.0},
    "inkling_vision": {"num_hidden_layers": 3, "patch_size": 2},  # Fewer layers would need SciPy.
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"mlp_only_layers": [0], "kv_source_layers": None, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "llama4_vision_model": {"image_size": 28, "intermediate_size": 4 * HIDDEN},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"],
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 2,
        **_DENSE_THEN_SPARSE,
    },
    "mistral_large4_text": {"kv_source_layers": None},
    "muse_spark_text": {"output_multiplier": 0.75},
    "muse_spark_audio": {"patch_sizes": (4, 4), "hidden_sizes": (32, 64), "depths": (1, 1)},
    "qwen3_5_moe_text": _PARTIAL_MROPE,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_text": _MROPE,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 240},
    "qwen3_omni_moe_vision_encoder": {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe_text": _MROPE,
    "qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
    "qwen4_exp_text": _PARTIAL_MROPE | _QWEN4_INDEXER,
    "qwen4_moe_text": _PARTIAL_MROPE | _QWEN4_INDEXER,
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 224},
    "step3p5": {
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "sliding_window": 8,
        "swiglu_limits": [0, 0, 0.75],
        "swiglu_limits_shared": [0, 0, 1.0],
    },
    "step3p5_vision": {"image_size": 56, "mlp_ratio": 1.25},
    "unlimited_ocr_sam_vision_model": _SAM,
}


def _generators(auto):
    return getattr(modeling_auto, f"MODEL_FOR_{auto}_MAPPING_NAMES")


def model_class(model_type):
    """The class of the whole model, with its towers if it has any."""
    names = _generators("CAUSAL_LM") | _generators("MULTIMODAL_LM")
    return getattr(transformers, names[model_type])


def _size(name):
    return next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)


def _layer_lists(values):
    """Shortens the per-layer lists to the first layer of each kind, and to two layers at least."""
    count = values.get("num_hidden_layers") or len(values.get("layers_block_type") or ())
    lists = {k: v for k, v in values.items() if isinstance(v, list) and len(v) == count > 2}
    kept, seen = [], set()
    for layer, kind in enumerate(
        zip(*(v for v in lists.values() if len(set(v)) <= 4), strict=True)
    ):
        if not seen.issuperset(enumerate(kind)):
            kept.append(layer)
            seen.update(enumerate(kind))
    kept += [count - 1] * (len(kept) < 2)
    return {name: [_size(name) or v[layer] for layer in kept] for name, v in lists.items()}


def _shrunk(default, changes):
    """A small config of the same class as `default`."""
    stored = vars(default)
    values = {
        field.name: stored.get(field.name, stored.get(default.attribute_map.get(field.name)))
        for field in dataclasses.fields(default)
    }
    settings, marks = {}, iter(range(VOCABULARY - 1, 0, -1))
    for name, value in values.items():
        if name in _TOKENS | _LIMITS:
            settings[name] = (_TOKENS | _LIMITS)[name]
        elif re.search("_token_i(d|ndex)$", name) and value is not None:
            settings[name] = next(marks)
        elif value is None and re.fullmatch(_EXPERT_SETTINGS, name):
            settings[name] = _size(name)
        elif type(value) is int and value > 0 and _size(name):
            settings[name] = min(value, _size(name)) if value <= 2 else _size(name)
    # Latent attention has a key for every head, and so have the towers.
    if "kv_lora_rank" in values or ("num_key_value_heads" in values and not _has_experts(default)):
        settings["num_key_value_heads"] = 4
    lists = _layer_lists(values | {"layers_block_type": stored.get("layers_block_type")})
    own = {k: v for k, v in changes.items() if k not in default.sub_configs or v is None}
    exceptions = copy.deepcopy(_EXCEPTIONS.get(default.model_type, {}))
    for given in (lists, exceptions, own):
        settings |= given
        names = [k for k in given if k in lists or re.search("_types$|^swiglu_limits", k)]
        lists = lists | {k: given[k] for k in names}
        for count in [len(given[k]) for k in names if given[k]][:1]:
            settings["num_hidden_layers"] = given.get("num_hidden_layers", count)
    for name, kinds in lists.items():  # The last layer is repeated to fill a deeper model.
        if kinds:
            count = settings["num_hidden_layers"]
            settings[name] = (list(kinds) + [kinds[-1]] * count)[:count]
    for name in default.sub_configs.keys() - own.keys():
        part, given = values.get(name), exceptions.get(name, {}) | changes.get(name, {})
        if part is not None or given:
            settings[name] = _shrunk(part or default.sub_configs[name](), given)
    return type(default)(**settings)


def config(model_type, **changes):
    """A change goes to the text config, and to the outer config too if that has the setting.

    A dictionary under a sub-config's name, such as `vision_config`, changes that sub-config.
    """
    default = transformers.CONFIG_MAPPING[model_type]()
    if "text_config" in default.sub_configs:
        outer = {k: v for k, v in changes.items() if k in vars(default)}
        text = {k: v for k, v in changes.items() if k not in default.sub_configs}
        changes = outer | {"text_config": text | changes.get("text_config", {})}
    return _shrunk(default, changes)


@torch.no_grad()
def build(model_type, seed=0, **changes):
    """A float32 model in which no weight has a value, such as 0 or 1, that would hide a fault.

    Token ids from 3 to 199 are ordinary. The ids that mark images and audio are above them.
    """
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = model_class(model_type)(config(model_type, **changes)).float().eval()
        tensors = {id(t): (name, t) for name, t in model.state_dict(keep_vars=True).items()}
        for name, tensor in tensors.values():
            if name.endswith("tid2eid"):  # DeepSeek-V4's first layers route by token id.
                experts = model.config.n_routed_experts
                tensor.copy_(torch.rand(len(tensor), experts).argsort()[:, : tensor.shape[1]])
            elif not tensor.is_floating_point():
                continue
            elif tensor.ndim > 1 and tensor.shape[-1] >= 32 and "bias" not in name:
                tensor.normal_(std=0.08)
            else:
                tensor.add_(torch.randn_like(tensor), alpha=0.05 if "bias" in name else 0.15)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(3, 25).view(2, 11), use_cache=False).logits.float()


def _has_experts(config):
    """Takes a config, or its class. An outer class may leave a sub-config's class open."""
    if not dataclasses.is_dataclass(config):
        return False
    parts = [getattr(config, name, None) or kind for name, kind in config.sub_configs.items()]
    names = [field.name for field in dataclasses.fields(config)]
    return any(re.search("expert|moe", name) for name in names) or any(map(_has_experts, parts))


@functools.cache
def architectures():
    """Every type of causal or multimodal LM whose config, or a sub-config, speaks of experts."""
    found = []
    for model_type in _generators("CAUSAL_LM") | _generators("MULTIMODAL_LM"):
        config = transformers.CONFIG_MAPPING[model_type]
        if transformers.AutoConfig in config.sub_configs.values():
            with contextlib.suppress(Exception):  # A few classes have no valid defaults.
                config = config()
        found += [model_type] * _has_experts(config)
    return sorted(found)
