"""Tiny random models, and float twins that hold the values which a recipe should give them."""

import copy

import torch
import transformers

import microscale as mx

_COMMON = {
    "vocab_size": 131,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_TOP_2 = {"num_experts_per_tok": 2}
_SETTINGS = {
    "granitemoe": {"num_local_experts": 12, "tie_word_embeddings": True, **_TOP_2},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 40, "head_dim": 24, **_TOP_2},
    "mixtral": {"num_local_experts": 12, **_TOP_2},
    "olmoe": {"num_experts": 12, **_TOP_2},
    "gpt_oss": {"num_local_experts": 12, "head_dim": 24, "sliding_window": 4, **_TOP_2},
    "qwen2_moe": {
        "num_experts": 12,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 48,
        **_TOP_2,
    },
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"head_dim": 24},
}
ARCHITECTURES = list(_SETTINGS)
MOE = ARCHITECTURES[:6]


def tiny(architecture, **changes):
    config = transformers.AutoConfig.for_model(
        architecture, **_COMMON | _SETTINGS.get(architecture, {}) | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


@torch.no_grad()
def twin(model, experts=None, linear=None, embeddings=None):
    """Chooses weights by name, which the package never does."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            format, weight = experts, weight.mT if model.config.model_type == "gpt_oss" else weight
        elif name.endswith("_proj.weight"):
            format = linear
        else:
            format = embeddings if "embed_tokens" in name or "lm_head" in name else None
        if format:
            weight.copy_(mx.dequantize(mx.quantize(weight, format)))
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(3, 25).view(2, 11)).logits


def assert_same_logits(model, other):
    torch.testing.assert_close(logits(model), logits(other), rtol=0, atol=1e-4)


def add_tokenizer(folder):
    """Words w0, w1, ... and a chat template that wraps the prompt in w3 and w4."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(_COMMON["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w3 {{ messages[0].content }}{% if add_generation_prompt %} w4{% endif %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template
    ).save_pretrained(folder)
