"""Each native family against transformers, which runs the dequantized weights without a cache."""

import copy
import functools
import random

import peft
import pytest
import torch
import zoo
from engines import answers, assert_decodes_like, checked_engine, sampled

import microscale as mx
from microscale.models.engine.requests import Request
from microscale.models.generation import decoder_in_use
from microscale.models.routed_experts import recording_routing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXT = random.Random(0).choices(range(3, 200), k=400)
TOLERANCE = 1e-3  # The logits are about 1, and float32 rounding grows through sharp attention.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_SMALL_GEMMA = {
    "enable_moe_block": False,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 20},
    "qwen2": {},
    "qwen3": {},
    "granite": {"logits_scaling": 3, "residual_multiplier": 0.5, "embedding_multiplier": 2},
    "granitemoe": {},
    "mixtral": {},
    "olmoe": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "gpt_oss": {},
    "deepseek_v3": {},
    "deepseek_v3 with YaRN": {"q_lora_rank": None, "rope_parameters": _YARN},
    "glm4_moe_lite": {"rope_interleave": False},
    "glm4_moe": {},
    "glm4_moe with norms": {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {},
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": {},
    "qwen3_next": {},
    "gemma4": {},
    "gemma4_text with shared caches": _SMALL_GEMMA,
}
every_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
@torch.no_grad()
def rounded(family):
    """A float model whose matrices MXFP4 holds exactly, whichever axis its blocks run along."""
    model = zoo.build(family.split()[0], max_position_embeddings=512, **FAMILIES[family])
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] >= 32:
            weight.copy_((weight * 16).round().clamp(-4, 4) / 16)
    return model


def packed(family, activation_format=None):
    recipe = mx.Recipe(linear="mxfp6", embeddings="mxint8")
    if any(".experts." in name or "_linear" in name for name in rounded(family).state_dict()):
        recipe = mx.Recipe("mxfp4", "mxfp6", "mxint8")
    model = copy.deepcopy(rounded(family))
    return mx.quantize_model(model, recipe, activation_format=activation_format)


@every_family
def test_ragged_batches_across_chunk_page_and_window_edges(family):
    model = packed(family)
    assert mx.summary(model).endswith("decoder: lean, native")
    # Decoding crosses the end of a window, of a page, and of a partition of 256 positions.
    prompts = [TEXT[first : first + length] for first, length in enumerate([1, 7, 15, 32, 255])]
    assert_decodes_like(model, rounded(family), prompts, 4, TOLERANCE, step_tokens=45)


@every_family
def test_after_a_cancellation_and_a_reused_prefix(family):
    engine = checked_engine(packed(family), rounded(family), TOLERANCE, step_tokens=29)
    decoding, prefilling = (engine.add(Request(prompt, 9)) for prompt in (TEXT[:40], TEXT[50:150]))
    said = [token.id for _ in range(3) for token in engine.step()]
    assert len(said) == 2
    engine.cancel(prefilling)
    engine.cancel(decoding)

    engine.rows.clear()
    answers(engine, [Request(TEXT[:40] + said + TEXT[200:205], 2)])
    assert sum(engine.rows) < 20
    answers(engine, sampled([TEXT[50:110], TEXT[:33] + TEXT[300:310]], [2, 2]))


@every_family
def test_with_mxint8_the_batch_changes_no_bit(family):
    model = packed(family, "mxint8")
    requests = sampled([TEXT[:70], TEXT[100:103], TEXT[:50], TEXT[200:240]], [6, 2, 4, 3])
    together = answers(checked_engine(model, None), requests)
    torch.set_num_threads(1)
    for request, tokens in zip(requests, together, strict=True):
        (alone,) = answers(checked_engine(model, None, step_tokens=7), [request])
        assert [(t.id, t.logprob) for t in alone] == [(t.id, t.logprob) for t in tokens]


@pytest.mark.parametrize(
    "family", ["gpt_oss", "deepseek_v3", "glm4_moe", "minimax_m2", "qwen3_next", "gemma4"]
)
@torch.no_grad()
def test_routed_experts(family):
    model = packed(family)
    out = mx.generate(model, [TEXT[:20]], 3, stop_token_ids=[], routed_experts=True)
    with recording_routing(model) as layers:
        model(input_ids=torch.tensor([TEXT[:20] + out.token_ids[0][:-1]]), use_cache=False)
    expected = torch.stack([ids for (ids,) in layers], 1)
    assert out.routed_experts[0].sort().values.tolist() == expected.sort().values.tolist()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt_oss", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]),
        ("qwen3_next", ["in_proj_qkvz", "out_proj", "q_proj"]),
    ],
)
def test_lora(family, targets):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_alpha=1)
        return peft.get_peft_model(model, config).eval()

    model, expected = adapted(packed(family)), adapted(copy.deepcopy(rounded(family)))
    assert decoder_in_use(model) == "lean, native"
    assert not torch.allclose(zoo.logits(expected), zoo.logits(rounded(family)), atol=0.05)
    assert_decodes_like(model, expected, [TEXT[:20], TEXT[30:33]], 3, TOLERANCE)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4"])
def test_the_pytorch_primitives_agree(family):
    """These run whatever a device's own primitives do not support."""
    model = packed(family)
    with mx.use_backend("reference"):
        assert_decodes_like(model, rounded(family), [TEXT[:20], TEXT[30:33]], 3, TOLERANCE)
