"""The keys of DeepSeek-V4's checkpoints, which are those of DeepSeek's own inference code."""

import re

# Reversing transformers' rules leaves these keys in a form that only transformers reads.
_CORRECTIONS = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
)


def published_key(key: str) -> str:
    """Turns a key that transformers would save into the one that DeepSeek, vLLM and SGLang use."""
    for pattern, replacement in _CORRECTIONS:
        key = re.sub(pattern, replacement, key)
    return key
