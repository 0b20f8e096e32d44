"""Our GGUF files in the real llama.cpp, and its files here."""

import ctypes
import json

import llama_cpp
import pytest
import torch
from gguf_variants import ACCEPTED, FAMILIES, FULL, SLIDING, YARN, family, rewrite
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
from microscale.checkpoints.gguf.header import read_header
from microscale.checkpoints.gguf.pre_tokenizers import BY_NAME
from microscale.checkpoints.loading import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp builds")
FLOAT32_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
TOKENS = list(range(3, 3 + 7 * 40, 7))


def errors(model, path, **options):
    """For each token, the size of the difference between the logits, over their own."""
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, **options)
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


def test_its_own_mxfp4_moe_runs_here(tmp_path):
    path, options = tmp_path / "b.gguf", llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_MXFP4_MOE
    source = save(blocky("granitemoe"), tmp_path)
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) == 0
    model = mx.load(path)
    assert set(values_of(model)[1].values()) == {"mxfp4", "int8_g32"}
    assert errors(model, path).median() < 0.035


def split_by(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def tokenizers():
    from microscale.checkpoints.gguf.pre_tokenizers import _GPT4O, _LLAMA3, _QWEN2, _TEKKEN

    digits = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return {
        "gpt-2": trained_tokenizer,
        "olmo": lambda: trained_tokenizer(normalizer=normalizers.NFC()),
        "smollm": lambda: trained_tokenizer(pre_tokenizers.Sequence(digits)),
        "qwen2": lambda: trained_tokenizer(split_by(_QWEN2), normalizers.NFC()),
        "llama-bpe": lambda: trained_tokenizer(split_by(_LLAMA3), ignore_merges=True),
        "dbrx": lambda: trained_tokenizer(split_by(_LLAMA3)),
        "gpt-4o": lambda: trained_tokenizer(split_by(_GPT4O)),
        "tekken": lambda: trained_tokenizer(split_by(_TEKKEN), ignore_merges=True),
        "default": sentencepiece_tokenizer,
    }


@pytest.mark.parametrize("name", tokenizers())
def test_the_same_token_ids(tmp_path, name):
    tokenizer = tokenizers()[name]()
    path = save(blocky("llama"), tmp_path, tokenizer=tokenizer)
    assert read_header(path).metadata["tokenizer.ggml.pre"] == name
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    text = SAMPLE_TEXT + "<think></s>"
    assert peer.tokenize(text.encode(), special=True) == tokenizer(text).input_ids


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
        path = rewrite(source, tmp_path / "b.gguf", drop=("tokenizer.ggml.add_bos",), more=more)
        theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        ours = open_checkpoint(path).tokenizer()
        assert theirs.tokenize(SAMPLE_TEXT.encode()) == ours(SAMPLE_TEXT).input_ids, name
