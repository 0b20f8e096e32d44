"""Files from other writers. tests/peers shows that llama.cpp gives the same logits for them."""

import gguf
import numpy as np
import pytest
import torch
from gguf_variants import ACCEPTED, TOKENIZER, YARN, adding, fusing_qkv, rewrite, variant, without
from tiny_models import (
    SAMPLE_TEXT,
    assert_same_logits,
    assert_same_weights,
    blocky,
    sentencepiece_tokenizer,
)

import microscale as mx
from microscale.checkpoints.loading import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:(llama.cpp builds|.*left out)")


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_changes_nothing_is_accepted(tmp_path, name):
    model, path = ACCEPTED[name](tmp_path)
    assert_same_logits(mx.load(path), model)


SCALED = {"rope_parameters": YARN | {"rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("granitemoe", "expert_shared_feed_forward_length", 64),
        ("qwen3_moe", "expert_weights_scale", 2.5),
        ("qwen3_moe", "expert_weights_norm", False),
        ("qwen3_moe", "expert_gating_func", 2),
        ("olmoe", "expert_gating_func", 3),
        ("mixtral", "attention.sliding_window", 8),
        ("gpt_oss", "attention.sliding_window_pattern", 1),
        ("gpt_oss", "rope.freq_base_swa", 1e4),
        ("llama", "attention.head_count_kv", [2, 4]),
        ("llama", "attention.rope_pattern", [True, False]),
        ("llama", "attention.causal", False),
        ("llama", "logit_scale", 0.5),
        ("llama", "a_key_of_tomorrow", 0),
        ("llama", "prism.hadamard.version", 1),
        ("qwen3", "rope.scaling.yarn_attn_factor", 2.0),
        ("qwen3", "rope.scaling.yarn_beta_fast", 16.0),
        ("qwen3", "rope.scaling.yarn_truncate", False),
    ],
)
def test_a_key_that_changes_the_numbers_is_refused(tmp_path, architecture, key, value):
    _, path = variant(architecture, {key: value}, **SCALED if "yarn" in key else {})(tmp_path)
    with pytest.raises(ValueError, match=key):
        mx.load(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (variant("mixtral", change=adding({"blk.0.attn_q.bias": [1] * 128})), "holds blk.0.attn_q"),
        (variant("llama", change=adding({"blk.0.attn_q.scale": [2]})), "holds blk.0.attn_q"),
        (variant("gpt_oss", change=without("attn_output.bias")), "lacks blk.0.attn_output.bias"),
        (variant("llama", change=adding({"rope_freqs.weight": [1, 2] * 8})), "RoPE scaling"),
        (
            variant("llama", change=adding({"rope_freqs.weight": [1] * 8 + [8] * 8}), **SCALED),
            "RoPE scaling",
        ),
    ],
)
def test_a_tensor_that_changes_the_numbers_is_refused(tmp_path, write, message):
    with pytest.raises(ValueError, match=message):
        mx.load(write(tmp_path)[1])


def test_scales_of_the_kv_cache_are_left_out_with_a_warning(tmp_path):
    model, path = variant("llama", change=adding({"blk.0.attn_k.k_scale": [0.5]}))(tmp_path)
    with pytest.warns(match="k_scale, are left out"):
        assert_same_weights(mx.load(path), model)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxint8"])
def test_fused_qkv_stays_packed(tmp_path, format):
    model = mx.quantize_model(blocky("llama"), format)
    mx.save(model, tmp_path / "a.gguf", tokenizer=TOKENIZER)
    path = rewrite(tmp_path / "a.gguf", tmp_path / "b.gguf", fusing_qkv())
    assert_same_weights(mx.load(path), model)


def test_a_head_that_no_longer_holds_the_embeddings_format(tmp_path):
    model = blocky("gpt_oss", tie_word_embeddings=True)
    mx.save(
        mx.quantize_model(model, mx.Recipe(embeddings="mxfp8")),
        tmp_path / "a.gguf",
        tokenizer=TOKENIZER,
    )
    assert mx.load(tmp_path / "a.gguf").config.tie_word_embeddings
    head = torch.randn(448, 128).bfloat16()

    def change(name, data, kind):
        new = gguf.quantize(head.float().numpy(), kind) if name == "output.weight" else data
        return [(name, new, kind)]

    loaded = mx.load(rewrite(tmp_path / "a.gguf", tmp_path / "b.gguf", change, ()))
    assert not loaded.config.tie_word_embeddings
    assert np.array_equal(loaded.lm_head.weight.detach().float(), head.float())


@pytest.mark.parametrize(
    ("tokenizer", "options"),
    [
        (TOKENIZER, {"more": {"tokenizer.ggml.pre": "phi-2"}}),
        (TOKENIZER, {"more": {"tokenizer.ggml.padding_token_id": 2**32 - 1}}),
        (TOKENIZER, {"more": {"tokenizer.ggml.padding_token_id": 445}}),  # a filler
        (sentencepiece_tokenizer(), {"drop": ("tokenizer.ggml.bos", "tokenizer.ggml.eos")}),
    ],
)
def test_other_spellings_of_a_tokenizer(tmp_path, tokenizer, options):
    mx.save(blocky("llama"), tmp_path / "a.gguf", tokenizer=tokenizer)
    loaded = open_checkpoint(rewrite(tmp_path / "a.gguf", tmp_path / "b.gguf", **options))
    assert loaded.tokenizer()(SAMPLE_TEXT).input_ids == tokenizer(SAMPLE_TEXT).input_ids
