"""Tiny random models, and float twins that hold the values which a recipe should give them."""

import copy
import inspect
import json
import re

import torch
import transformers

import microscale as mx
from microscale.models.modules import PackedWeight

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
GGUF_ARCHITECTURES = [name for name in ARCHITECTURES if name != "qwen2_moe"]


def tiny(architecture, **changes):
    config = transformers.AutoConfig.for_model(
        architecture, **_COMMON | _SETTINGS.get(architecture, {}) | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def blocky(architecture, **changes):
    """With every width a multiple of 64, as other engines need, and no norm left at 1."""
    settings = {"vocab_size": 448, "hidden_size": 128, "intermediate_size": 64}
    own = _SETTINGS.get(architecture, {})
    settings |= {"head_dim": 48} if "head_dim" in own else {}
    settings |= {key: 64 for key in own if key.endswith("intermediate_size")}
    settings |= {key: 4 for key in ("num_experts", "num_local_experts") if key in own}
    settings |= {"norm_topk_prob": True} if architecture == "qwen3_moe" else {}
    if architecture == "granitemoe":
        settings |= {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
        settings |= {"residual_multiplier": 0.7, "logits_scaling": 1.5}
    if architecture == "olmoe":  # llama.cpp wants its two norms equally wide
        settings["num_key_value_heads"] = 4
    model = tiny(architecture, **{"initializer_range": 0.08} | settings | changes)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model


def values_of(model):
    """Every weight as float32, and the format of those that are packed."""
    packed = {n: m.tensor for n, m in model.named_modules() if isinstance(m, PackedWeight)}
    values = {name: parameter.detach().float() for name, parameter in model.named_parameters()}
    values |= {name: mx.dequantize(q) for name, q in packed.items()}
    return values, {name: q.format for name, q in packed.items()}


def assert_same_weights(model, other):
    (values, formats), (other_values, other_formats) = values_of(model), values_of(other)
    assert formats == other_formats
    torch.testing.assert_close(values, other_values, rtol=0, atol=0)


@torch.no_grad()
def twin(model, experts=None, linear=None, embeddings=None):
    """Chooses weights by name, which the package never does."""
    originals, model = dict(model.named_parameters()), copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            format, weight = experts, weight.mT if model.config.model_type == "gpt_oss" else weight
        elif name.endswith("_proj.weight"):
            format = linear
        else:
            format = embeddings if "embed_tokens" in name or "lm_head" in name else None
        if format == "nvfp4" and (fused := re.search(r"\.([qkv]|gate|up)_proj\.weight", name)):
            group = "qkv" if fused[1] in "qkv" else ("gate", "up")
            others = [originals[name.replace(fused[0], f".{part}_proj.weight")] for part in group]
            whole = mx.dequantize(mx.quantize(torch.cat([weight, *others]), format))
            weight.copy_(whole[: len(weight)])
        elif format:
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


def saved_gpt_oss(folder):
    """Saves a seeded model whose experts have biases, with a tokenizer."""
    torch.manual_seed(0)
    tiny("gpt_oss").save_pretrained(folder)
    add_tokenizer(folder)
    return folder


SAMPLE_TEXT = inspect.getsource(json.decoder) + "Don't  count   12345 naïve 日本語 HTTPServer\r\n"


def trained_tokenizer(pre_tokenizer=None, normalizer=None, **options):
    """Byte-level BPE of 440 tokens, with GPT-2's rule for words unless another is given."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE(**options))
    backend.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if normalizer:
        backend.normalizer = normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=440,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([SAMPLE_TEXT, "12345 a  1 " * 200], trainer)
    backend.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="<s>{{ messages[0].content }}<think>",
    )


def sentencepiece_tokenizer():
    """As Mixtral's: spaces become a mark, and characters that it lacks become bytes."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    text = " ".join(SAMPLE_TEXT.encode("ascii", "ignore").decode().split())
    trained.train_from_iterator([text], trainers.BpeTrainer(vocab_size=180, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    return transformers.LlamaTokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(pair) for pair in model["merges"]],
        add_bos_token=True,
    )
