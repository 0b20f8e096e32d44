"""GGUF files as other programs write them, each with the model whose logits it must give."""

import json
import math

import gguf
import numpy as np
import torch
import transformers
import zoo
from tiny_models import blocky, sentencepiece_tokenizer, trained_tokenizer

import microscale as mx

F32 = gguf.GGMLQuantizationType.F32
TOKENIZER = trained_tokenizer()


def rewrite(source, target, change=None, drop=("microscale.",), more=(), **options):
    """As another program would write it. change(name, data, type) gives a list of the same."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture", *drop)):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in dict(more).items():
        kind = gguf.GGUFValueType.get_type(value)
        is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for tensor in reader.tensors:
        entry = (tensor.name, np.array(tensor.data), tensor.tensor_type)
        for name, data, kind in change(*entry) if change else [entry]:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def variant(architecture, keys=None, drop=(), change=None, then=None, record=False, **settings):
    """Keys lack the architecture's name. then(model) makes the model what the file has become."""

    def write(folder):
        model = blocky(architecture, **settings)
        mx.save(model, folder / "ours.gguf", tokenizer=TOKENIZER)
        name = gguf.GGUFReader(folder / "ours.gguf").fields["general.architecture"].contents()

        def full(key):
            return key if key.startswith(("tokenizer.", "prism.")) else f"{name}.{key}"

        more = {full(key): value for key, value in (keys or {}).items()}
        dropped = [*map(full, drop), *more, *["microscale."] * (not record)]
        path = rewrite(folder / "ours.gguf", folder / "theirs.gguf", change, dropped, more)
        with torch.no_grad():
            if then:
                then(model)
        return model, path

    return write


def adding(tensors):
    extra = [(name, np.asarray(values, np.float32), F32) for name, values in tensors.items()]
    return lambda *entry: [entry, *extra] if entry[0] == "output_norm.weight" else [entry]


def without(suffix):
    return lambda *entry: [] if entry[0].endswith(suffix) else [entry]


def zeroing(suffix):
    def then(model):
        for name, parameter in model.named_parameters():
            if name.endswith(suffix):
                parameter.zero_()

    return then


def fusing_qkv():
    held = {}

    def change(name, data, kind):
        layer, _, rest = name.partition(".attn_")
        if rest[:2] not in ("q.", "k.", "v."):
            return [(name, data, kind)]
        fused = f"{layer}.attn_qkv{rest[1:]}"
        held.setdefault(fused, []).append(data)
        if len(held[fused]) < 3:
            return []
        parts = held.pop(fused)
        return [(fused, parts[0] if rest.endswith("scale") else np.concatenate(parts), kind)]

    return change


def reversing_head(name, data, kind):
    return [(name, data[::-1].copy() if name == "output.weight" else data, kind)]


def with_reversed_head(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def with_rope(**rope):
    def then(model):
        model.config.rope_parameters = {"rope_type": "default", "rope_theta": 1e4} | rope
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    return then


def llama3(original, factor=8.0, low=1.0, high=4.0):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": original}
    return rope | {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}


LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
TIED = {"tie_word_embeddings": True}
ACCEPTED = {
    "no shared expert": variant("qwen3_moe", {"expert_shared_feed_forward_length": 0}),
    "neutral routing": variant(
        "olmoe",
        {"expert_shared_count": 0, "expert_weights_scale": 1.0, "expert_weights_norm": False}
        | {"leading_dense_block_count": 0, "expert_feed_forward_length": 64}
        | {"nextn_predict_layers": 0, "expert_gating_func": 0},
    ),
    "old llama": variant(
        "llama",
        {"tensor_data_layout": "Meta AI original pth", "attention.layer_norm_epsilon": 1e-5}
        | {"rope.scale_linear": 1.0, "attention.sliding_window": 64, "vocab_size": 440}
        | {"attention.clamp_kqv": 0.0, "attention.max_alibi_bias": 0.0},
    ),
    "granite hybrid without mamba": variant(
        "granitemoe",
        {"attention.head_count_kv": [2, 2], "ssm.conv_kernel": 4, "ssm.state_size": 128}
        | {"rope.scaling.finetuned": True, "expert_shared_feed_forward_length": 0},
    ),
    "granite's defaults": variant(
        "granitemoe",
        {"residual_scale": 0.0},
        ["attention.scale", "embedding_scale"],
        attention_multiplier=32**-0.5,
        embedding_multiplier=1.0,
        residual_multiplier=1.0,
    ),
    "no dense width": variant("qwen3_moe", drop=["feed_forward_length"]),
    "no expert width": variant("qwen3_moe", drop=["expert_feed"], intermediate_size=128),
    "gpt-oss": variant(
        "gpt_oss",
        {"rope.scaling.yarn_truncate": False, "rope.scaling.yarn_beta_fast": 32.0}
        | {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": 150000.0},
    ),
    "yarn's defaults": variant(
        "qwen3",
        {"rope.scaling.yarn_ext_factor": 1.0, "rope.scaling.yarn_truncate": True}
        | {"rope.scaling.yarn_attn_factor": 1 + 0.1 * math.log(4)},
        rope_parameters=YARN | {"rope_theta": 1e4},
    ),
    "no scaling": variant(
        "llama",
        {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}
        | {"rope.scaling.original_context_length": 16},
    ),
    "a factor without a type": variant(
        "llama", {"rope.scaling.factor": 2.0}, then=with_rope(**LINEAR)
    ),
    "the oldest factor": variant("llama", {"rope.scale_linear": 2.0}, then=with_rope(**LINEAR)),
    "another llama3 ramp": variant("llama", rope_parameters=llama3(32, 4.0, 0.5, 3.0)),
    "a ramp of one point": variant("mixtral", rope_parameters=llama3(32, 8.0, 1.0, 2.0)),
    "a ramp of no points": variant("granitemoe", rope_parameters=llama3(32, 8.0, 1.0, 1.1)),
    "factors of one": variant(
        "llama",
        change=adding({"rope_freqs.weight": [1] * 16}),
        rope_parameters=LINEAR | {"rope_theta": 1e4},
    ),
    "a changed key under our record": variant(
        "llama", {"rope.freq_base": 100.0}, then=with_rope(rope_theta=100.0), record=True
    ),
    "fused qkv": variant("llama", change=fusing_qkv(), attention_bias=True),
    "no output bias": variant(
        "llama", change=without("output.bias"), then=zeroing("o_proj.bias"), attention_bias=True
    ),
    "no biases": variant("qwen2", change=without(".bias"), then=zeroing(".bias")),
    "a bias of zeros": variant("mixtral", change=adding({"blk.0.attn_q.bias": [0] * 128})),
    "a reranker": variant(
        "qwen3",
        {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
        change=adding({"cls.output.weight": np.ones((2, 128))}),
    ),
    "no padding token": variant("llama", {"tokenizer.ggml.padding_token_id": 100_000}),
    "a tied head that differs": variant(
        "olmoe", change=reversing_head, then=with_reversed_head, record=True, **TIED
    ),
}


def yarn(mscale, **more):
    return YARN | {"rope_theta": 1e4, "mscale": mscale, "mscale_all_dim": mscale} | more


# The architectures beyond the Llama shape, with no two widths alike where they could be confused.
_MLA = {"qk_nope_head_dim": 64, "qk_rope_head_dim": 16, "v_head_dim": 32, "kv_lora_rank": 128}
_ROUTER = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
SLIDING, FULL = "sliding_attention", "full_attention"
FAMILIES = {
    "deepseek_v2": _MLA | {"q_lora_rank": None, "rope_parameters": yarn(0.707)},
    "deepseek_v3": _MLA | _ROUTER | {"rope_parameters": yarn(1.0), "n_shared_experts": 2},
    "glm4_moe_lite": _MLA,
    "glm4_moe": _ROUTER | {"head_dim": 48, "attention_bias": True, "use_qk_norm": True},
    "qwen2_moe": {},
    "qwen3_5_moe_text": {"linear_num_value_heads": 6, "linear_num_key_heads": 2},
    "gemma4_text": {},
}


def family(model_type, **changes):
    """A tiny model with every width a multiple of 64, and room for TOKENIZER's tokens."""
    own = FAMILIES.get(model_type) or FAMILIES.get(f"{model_type}_text", {})
    sizes = {"vocab_size": 448, "moe_intermediate_size": 192}
    sizes |= {} if model_type.startswith("qwen3_5") else {"intermediate_size": 320}
    return zoo.build(model_type, **sizes | own | changes)


def gemma_tokenizer():
    """With a merge of two line breaks, which llama.cpp treats apart from the others."""
    model = json.loads(sentencepiece_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "\n", "\n\n"]
    return transformers.GemmaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[*map(tuple, model["merges"]), ("\n", "\n")],
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<unk>",
        mask_token="<unk>",
        add_bos_token=True,
    )


def retyped(source, target, types, **options):
    """Stores each matrix in the type of the first pattern in its name. Returns their values too."""
    values, generator = {}, np.random.default_rng(0)

    def change(name, data, kind):
        wanted = next((types[part] for part in types if part in name), None)
        if wanted is None or data.ndim < 2 or "gate_inp" in name:
            return [(name, data, kind)]
        floats, kind = gguf.dequantize(data, kind), gguf.GGMLQuantizationType[wanted]
        try:
            data = gguf.quantize(floats, kind)
        except NotImplementedError:  # The package only decodes this type, so make up its blocks.
            data = _random_blocks(generator, kind, floats.shape)
        values[name] = torch.from_numpy(gguf.dequantize(data, kind))
        return [(name, data, kind)]

    return rewrite(source, target, change, **options), values


def _random_blocks(generator, kind, shape):
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (400, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    modest = blocks[largest < 0.5]
    chosen = modest[generator.integers(len(modest), size=math.prod(shape) // block)]
    return chosen.reshape(*shape[:-1], -1)
