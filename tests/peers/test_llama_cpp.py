"""Our GGUF files in the real llama.cpp, and its files here."""

import ctypes
import json
import math

import gguf
import llama_cpp
import pytest
import torch
import transformers
from gguf_variants import (
    ACCEPTED,
    FAMILIES,
    FULL,
    SLIDING,
    YARN,
    family,
    gemma_tokenizer,
    retyped,
    rewrite,
)
from tiny_models import (
    GGUF_ARCHITECTURES,
    MOE,
    SAMPLE_TEXT,
    blocky,
    sentencepiece_tokenizer,
    trained_tokenizer,
    values_of,
)
from tokenizers import Regex, normalizers, pre_tokenizers

import microscale as mx
from microscale.checkpoints.gguf import blocks
from microscale.checkpoints.gguf.header import read_header
from microscale.checkpoints.gguf.pre_tokenizers import BY_NAME
from microscale.checkpoints.loading import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp builds")
THREADS = {"n_threads": 1, "n_threads_batch": 1}  # Its threads spin while they wait.
FLOAT32_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
TOKENS = list(range(3, 3 + 7 * 40, 7))


def errors(model, path, **options):
    """For each token, the size of the difference between the logits, over their own."""
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, **THREADS | options)
    peer.eval(TOKENS)
    theirs = torch.tensor(peer.scores[: len(TOKENS)])
    with torch.no_grad():
        ours = model(torch.tensor([TOKENS])).logits[0]
    return (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)


def save(model, folder, **options):
    mx.save(model, folder / "a.gguf", **{"tokenizer": trained_tokenizer()} | options)
    return folder / "a.gguf"


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 16, "rope_theta": 1e4}
VARIANTS = [(architecture, {}) for architecture in GGUF_ARCHITECTURES] + [
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    ("llama", {"rope_parameters": LLAMA3 | SHORT}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    ("olmoe", {"tie_word_embeddings": True}),
]


@pytest.mark.parametrize(("architecture", "changes"), VARIANTS)
def test_floats_give_the_same_logits(tmp_path, architecture, changes):
    model = blocky(architecture, **changes)
    # Its cache is float16. For gpt-oss it also rounds the ends of YaRN's ramp to whole pairs.
    assert errors(model, save(model, tmp_path)).median() < (
        0.02 if "oss" in architecture else 0.002
    )


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp6", "mxfp8"])
@pytest.mark.parametrize("architecture", GGUF_ARCHITECTURES)
def test_packed_weights_give_the_same_logits(tmp_path, architecture, format):
    recipe = mx.Recipe(format if architecture in MOE else None, format, format)
    model = mx.quantize_model(blocky(architecture), recipe)
    # It rounds activations to 8 bits, which now and then changes a token's experts.
    assert errors(model, save(model, tmp_path)).median() < 0.035


PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 448}
SHARED_KV = {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
GLM_YARN = YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.5}
FAMILY_VARIANTS = [(name, {}) for name in FAMILIES] + [
    ("deepseek_v3", {"q_lora_rank": None, "topk_group": 4, "norm_topk_prob": False}),
    ("glm4_moe", {"use_qk_norm": False, "first_k_dense_replace": 0, "rope_parameters": GLM_YARN}),
    ("qwen3_5_moe", {"layer_types": [FULL, "linear_attention", "linear_attention", FULL]}),
    ("gemma4", {}),
    (
        "gemma4_text",
        PER_LAYER_INPUTS
        | SHARED_KV
        | {"enable_moe_block": False, "use_double_wide_mlp": True, "attention_k_eq_v": False},
    ),
]


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize(("name", "changes"), FAMILY_VARIANTS)
def test_a_family_gives_the_same_logits_both_ways(tmp_path, name, changes):
    model = family(name, **changes)
    path = save(model, tmp_path)
    read_back = mx.load(rewrite(path, tmp_path / "b.gguf"))
    # Its GELU is a table of float16.
    allowed = 0.005 if "gemma" in name else 1e-4
    for ours in (model, read_back):
        assert errors(ours, path, **FLOAT32_CACHE).max() < allowed


@pytest.mark.parametrize("recipe", ["mxfp4_moe", "nvfp4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_packed_family_gives_the_same_logits(tmp_path, name, recipe):
    model = mx.quantize_model(family(name), recipe)
    assert errors(model, save(model, tmp_path)).median() < 0.035


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("name", ACCEPTED)
def test_other_writers_files_give_the_same_logits(tmp_path, name):
    _, path = ACCEPTED[name](tmp_path)
    assert errors(mx.load(path), path).median() < (0.02 if "oss" in name else 0.002)


def quantized_by_it(source, file_type, types=()):
    """`types` maps patterns of tensor names to the types that they get instead."""
    path, options = source.with_name("b.gguf"), llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}"), 1
    overrides = [(name.encode(), gguf.GGMLQuantizationType[kind]) for name, kind in types]
    # The smallest types need an importance matrix. Each list ends with an empty entry.
    ones = (ctypes.c_float * 4096)(*[1] * 4096)
    importance = [
        (name.encode(), ones, math.prod(info.shape) // info.shape[-2])
        for name, info in read_header(source).tensors.items()
        if len(info.shape) > 1 and any(kind.startswith("IQ") for _, kind in types)
    ]
    if overrides:
        options.tt_overrides = (llama_cpp.llama_model_tensor_override * 99)(*overrides)
    if importance:
        options.imatrix = (llama_cpp.llama_model_imatrix_data * 99)(*importance)
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0
    return path


def types_in(path):
    return {info.kind.name for info in read_header(path).tensors.values()} - {"F32"}


def test_its_own_mxfp4_moe_runs_here(tmp_path):
    path = quantized_by_it(save(blocky("granitemoe"), tmp_path), "MXFP4_MOE")
    model = mx.load(path)
    assert set(values_of(model)[1].values()) == {"mxfp4", "int8_g32"}
    assert errors(model, path).median() < 0.035


def test_each_type_of_its_quantizer_runs_here(tmp_path):
    kinds = [kind.name for kind in blocks.TYPES.values() if blocks.can_expand(kind)]
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    names = [f"blk.{layer}.{matrix}.weight" for matrix in matrices for layer in range(3)]
    types = dict(zip(names, kinds, strict=False))
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    source = save(blocky("llama", num_hidden_layers=3, **sizes), tmp_path)
    # It takes many seconds to prepare for IQ1 and IQ2, so those tensors get made-up blocks.
    slow = {name: kind for name, kind in types.items() if kind.startswith(("IQ1", "IQ2"))}
    path = quantized_by_it(source, "Q8_0", [item for item in types.items() if item[0] not in slow])
    path, _ = retyped(path, tmp_path / "c.gguf", slow)
    assert types_in(path) == {*kinds, "Q8_0"} and len(kinds) >= 20
    with pytest.warns(match=f"{len(kinds)} tensors .* expanded to float32"):
        model = mx.load(path)
    assert errors(model, path).median() < 0.07


@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_5_moe_text", "gemma4_text"])
def test_its_mxfp4_experts_beside_k_quants_run_here(tmp_path, name):
    source = save(family(name, hidden_size=256, moe_intermediate_size=256), tmp_path)
    path = quantized_by_it(source, "Q4_K_M", [("ffn_(gate|up)_exps", "MXFP4")])
    assert types_in(path) >= {"MXFP4", "Q4_K", "Q6_K"}
    model = mx.load(path)
    formats = values_of(model)[1]
    assert {f for key, f in formats.items() if "experts.gate_up" in key} == {"mxfp4"}
    # It rounds activations to 8 bits in blocks of 256. The original is 0.25 or more from the file.
    assert errors(model, path).median() < 0.07


def split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def tokenizers():
    from microscale.checkpoints.gguf.pre_tokenizers import _GPT4O, _LLAMA3, _QWEN2, _TEKKEN

    digits = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return {
        "gpt-2": trained_tokenizer,
        "olmo": lambda: trained_tokenizer(normalizer=normalizers.NFC()),
        "smollm": lambda: trained_tokenizer(pre_tokenizers.Sequence(digits)),
        "qwen2": lambda: trained_tokenizer(split_by(_QWEN2), normalizers.NFC()),
        "llama-bpe": lambda: trained_tokenizer(split_by(_LLAMA3), ignore_merges=True),
        "dbrx": lambda: trained_tokenizer(split_by(_LLAMA3)),
        "gpt-4o": lambda: trained_tokenizer(split_by(_GPT4O)),
        "tekken": lambda: trained_tokenizer(split_by(_TEKKEN), ignore_merges=True),
        "qwen35": lambda: trained_tokenizer(
            transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer, normalizers.NFC()
        ),
        "deepseek-llm": lambda: trained_tokenizer(
            pre_tokenizers.Sequence([*list(BY_NAME["deepseek-llm"].build())[:-2], digits[0], plain])
        ),
        "deepseek-v3": lambda: trained_tokenizer(BY_NAME["deepseek-v3"].build()),
        "default": sentencepiece_tokenizer,
        "gemma4": gemma_tokenizer,
    }


@pytest.mark.parametrize("name", tokenizers())
def test_the_same_token_ids(tmp_path, name):
    tokenizer = tokenizers()[name]()
    path = save(blocky("llama"), tmp_path, tokenizer=tokenizer)
    metadata = read_header(path).metadata
    assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == name
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    text = SAMPLE_TEXT + "<think></s>"
    assert peer.tokenize(text.encode(), special=True) == tokenizer(text).input_ids
    assert open_checkpoint(path).tokenizer()(text).input_ids == tokenizer(text).input_ids


def test_every_name_of_a_pre_tokenizer_gives_the_same_token_ids(tmp_path):
    # Trained without any cuts, so that each rule keeps other merges from happening.
    uncut = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = trained_tokenizer(uncut)
    source = save(blocky("llama"), tmp_path)
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = read_header(source).metadata["tokenizer.ggml.tokens"]
    tokens[: len(model["vocab"])] = sorted(model["vocab"], key=model["vocab"].get)
    words = {"tokens": tokens, "merges": [" ".join(pair) for pair in model["merges"]]}
    for name in BY_NAME:
        more = {f"tokenizer.ggml.{key}": value for key, value in (words | {"pre": name}).items()}
        path = rewrite(
            source, tmp_path / "b.gguf", drop=("tokenizer.ggml.add_bos", *more), more=more
        )
        theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        ours = open_checkpoint(path).tokenizer()
        assert theirs.tokenize(SAMPLE_TEXT.encode()) == ours(SAMPLE_TEXT).input_ids, name
