"""Finds a model's tokenizer, and turns strings and chats into token ids."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ..special_tokens import cache_special_tokens
from ..token_tables import find_folder

Chat = Sequence[Mapping[str, Any]]
# `load` leaves (a Vocabulary or None, the tensors that it carries) under this attribute.
LOADED_WITH = "_microscale_loaded_with"

# These live beside their models, so that no pickle or copy holds them.
_tokenizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def tokenizer_of(model: Any) -> Any:
    """Returns the tokenizer that came with the model, or raises ValueError. Downloads nothing."""
    if model not in _tokenizers:
        vocabulary = getattr(model, LOADED_WITH, (None,))[0]
        folder = None if vocabulary else find_folder(model.config)
        if not vocabulary and not (folder and cache_special_tokens(model).has_tokenizer):
            raise ValueError(
                "the model came without a tokenizer, which text prompts, stop strings and stream "
                "need; pass tokenizer="
            )
        try:
            _tokenizers[model] = vocabulary.load() if vocabulary else _from_folder(folder)
        except Exception as error:  # transformers and tokenizers raise many types.
            _tokenizers[model] = f"cannot read the model's tokenizer ({error}); pass tokenizer="
    if isinstance(found := _tokenizers[model], str):
        raise ValueError(found)
    return found


def _from_folder(folder: Any) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Adds the special tokens that the tokenizer adds, but no BOS to a text that has it."""
    _check_unicode(text)
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return list(tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False))


def template_of(tokenizer: Any) -> str:
    """Returns the chat template's source, or that of all of them if there are several."""
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else template


def encode_chat(tokenizer: Any, messages: Chat, **variables: Any) -> list[int]:
    """Applies the chat template. A control token that is spelled out in a message stays text."""
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template; give it plain text, not messages")
    for index, message in enumerate(messages):
        is_formed = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_formed or (message.get("content") is None and not message.get("tool_calls")):
            raise TypeError(f"message {index} must be like {{'role': 'user', 'content': 'Hi'}}")
        parts = () if isinstance(content := message.get("content"), str) else content or ()
        if any(not isinstance(part, Mapping) or "text" not in part for part in parts):
            raise ValueError(f"message {index} holds more than text; use the model's generate()")
        _check_unicode(_joined(content))
    plain = [{**message, "content": _joined(message.get("content"))} for message in messages]
    try:
        encoded = tokenizer.apply_chat_template(
            plain,
            add_generation_prompt=True,
            return_dict=True,
            sanitize_control_tokens=getattr(tokenizer, "is_fast", False),
            tokenizer_kwargs={"verbose": False},
            **variables,
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise ValueError(f"the model's chat template fails on these messages: {error}") from error
    return list(encoded["input_ids"])


def _joined(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(p["text"] for p in content or ())


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt has a lone surrogate at character {error.start}") from None
