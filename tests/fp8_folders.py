"""Writes folders of the quant_method "fp8", with random bytes and without microscale."""

import json
import re

import torch
import zoo
from published import random_e2m1
from safetensors.torch import load_file, save_file

# Whole blocks, since transformers misplaces the scales of a short last block on a CPU.
WIDTHS = {"hidden_size": 256, "moe_intermediate_size": 128}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def random_e4m3(shape, block, powers_of_two=False):
    """Codes, a float32 scale for each block of the last two axes, and their values."""
    *stack, rows, columns = shape
    height, width = block[0] or rows, block[1] or columns
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    exponents = -12 + 2 * torch.rand(*stack, -(-rows // height), -(-columns // width))
    scales = torch.exp2(exponents.round() if powers_of_two else exponents)
    spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return codes, scales, codes.float() * spread[..., :rows, :columns]


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def stored(folder):
    shards = map(load_file, folder.glob("*.safetensors"))
    return {key: tensor.clone() for shard in shards for key, tensor in shard.items()}


def as_bytes(tensors):
    return {
        key: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for key, tensor in tensors.items()
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def _deepseek_v4_shapes(config):
    """Returns the shapes of the floats and of the quantized layers, by DeepSeek's own keys."""
    hidden, inner, head = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    heads, q_rank, streams = config["num_attention_heads"], config["q_lora_rank"], config["hc_mult"]
    experts, vocabulary = config["n_routed_experts"], config["vocab_size"]
    groups, mixes = config["o_groups"], (2 + streams) * streams
    floats = {"embed.weight": (vocabulary, hidden), "head.weight": (vocabulary, hidden)}
    floats |= {"norm.weight": (hidden,), "hc_head_fn": (streams, streams * hidden)}
    floats |= {"hc_head_base": (streams,), "hc_head_scale": (1,)}
    quantized = {}

    def compressor(prefix, ratio, width):
        rows = width * (2 if ratio == 4 else 1)
        own = {"wkv.weight": (rows, hidden), "wgate.weight": (rows, hidden), "ape": (ratio, rows)}
        return {f"{prefix}.compressor.{k}": v for k, v in (own | {"norm.weight": (width,)}).items()}

    layers = [f"layers.{index}" for index in range(config["num_hidden_layers"])]
    layers += ["mtp.0"] * config["num_nextn_predict_layers"]
    for index, (layer, ratio) in enumerate(zip(layers, config["compress_ratios"], strict=False)):
        own = {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,)}
        own |= {"attn.q_norm.weight": (q_rank,), "attn.kv_norm.weight": (head,)}
        own |= {"attn.attn_sink": (heads,), "ffn.gate.weight": (experts, hidden)}
        for site in ("hc_attn", "hc_ffn"):
            own |= {f"{site}_fn": (mixes, streams * hidden), f"{site}_base": (mixes,)}
            own[f"{site}_scale"] = (3,)
        if index < config["num_hash_layers"]:
            own["ffn.gate.tid2eid"] = (vocabulary, config["num_experts_per_tok"])
        else:
            own["ffn.gate.bias"] = (experts,)
        linear = {"attn.wq_a": (q_rank, hidden), "attn.wq_b": (heads * head, q_rank)}
        linear["attn.wkv"] = (head, hidden)
        linear["attn.wo_a"] = (groups * config["o_lora_rank"], heads * head // groups)
        linear["attn.wo_b"] = (hidden, groups * config["o_lora_rank"])
        if ratio:
            own |= compressor("attn", ratio, head)
        if ratio == 4:
            count, width = config["index_n_heads"], config["index_head_dim"]
            own |= compressor("attn.indexer", ratio, width)
            own["attn.indexer.weights_proj.weight"] = (count, hidden)
            linear["attn.indexer.wq_b"] = (count * width, q_rank)
        for mlp in ["ffn.shared_experts", *(f"ffn.experts.{e}" for e in range(experts))]:
            linear |= {f"{mlp}.{w}": (inner, hidden) for w in ("w1", "w3")}
            linear[f"{mlp}.w2"] = (hidden, inner)
        floats |= {f"{layer}.{key}": shape for key, shape in own.items()}
        quantized |= {f"{layer}.{key}": shape for key, shape in linear.items()}
    return floats, quantized


def deepseek_v4_tensors(config):
    """Yields (key, tensor) as DeepSeek-V4 Flash stores them, or Base if the experts are FP8."""
    floats, quantized = _deepseek_v4_shapes(config)
    is_flash, dtype = config["expert_dtype"] == "fp4", getattr(torch, config["torch_dtype"])
    for key, shape in floats.items():
        if key.endswith("tid2eid"):
            yield key, torch.rand(shape[0], config["n_routed_experts"]).topk(shape[1]).indices
        else:
            values = torch.empty(shape, dtype=dtype if key.endswith(".weight") else torch.float32)
            yield key, values.normal_(float(key.endswith("norm.weight")), 0.1)
    for module, (rows, columns) in quantized.items():
        if is_flash and ".experts." in module:
            codes = random_e2m1(rows, columns)[0].view(torch.int8)
            scales = torch.exp2(torch.randint(-7, -4, (rows, columns // 32)).float())
        else:
            codes, scales, _ = random_e4m3((rows, columns), (128, 128), powers_of_two=True)
        yield f"{module}.weight", codes
        yield f"{module}.scale", scales.to(torch.float8_e8m0fnu) if is_flash else scales


def write_deepseek_v4(folder, expert_dtype):
    """A hash-routed layer, one with an indexer, and an MTP layer, under the published settings."""
    config = WIDTHS | {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "torch_dtype": "float32",
        "expert_dtype": expert_dtype,
        "quantization_config": BLOCKS | {"fmt": "e4m3", "scale_fmt": "ue8m0"},
        "vocab_size": 64,
        "num_hidden_layers": 2,
        "num_hash_layers": 1,
        "num_nextn_predict_layers": 1,
        "compress_ratios": [0, 4, 0],
        "n_routed_experts": 5,
        "num_experts_per_tok": 2,
        "num_attention_heads": 4,
        "head_dim": 64,
        "qk_rope_head_dim": 16,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 8,
        "index_head_dim": 32,
        "index_topk": 8,
        "hc_mult": 2,
        "sliding_window": 8,
        "swiglu_limit": 1.0,
    }
    write(folder, dict(deepseek_v4_tensors(config)), config)


def write_pair(root, model_type, settings, encode, fused=False, **changes):
    """Writes the folders "published" and "plain", which stand for the same values.

    encode(key, shape) gives the stored tensors and their values, for each projection.
    """
    model = zoo.build(model_type, **changes)
    model.save_pretrained(root / "plain", save_original_format=not fused)
    plain, published = stored(root / "plain"), {}
    for key, tensor in plain.items():
        if re.search(r"(_proj(_with_mqa)?|\.w[123])(\.weight)?$", key) and "vis" not in key:
            own, plain[key] = encode(key, tensor.shape)
            published |= own
        else:
            published[key] = tensor
    config = config_of(root / "plain")
    write(root / "published", published, config | {"quantization_config": settings})
    write(root / "plain", plain, config)


def by_block(block=(128, 128), ending="_scale_inv", store=lambda scales: scales, **options):
    """An `encode` for `write_pair`. A side of 0 in `block` is the matrix's whole side."""

    def encode(key, shape):
        codes, scales, values = random_e4m3(shape, block, **options)
        scale_key = (key.removesuffix(".weight") if ending[0] == "." else key) + ending
        return {key: codes, scale_key: store(scales)}, values

    return encode
