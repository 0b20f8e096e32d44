"""Tiny models that read and write text, with the real chat templates that TRL ships."""

import functools
import importlib.util
import re
from pathlib import Path

from tiny_models import blocky, trained_tokenizer

from microscale.models.engine.scheduler import Engine

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gets the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 8},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}


@functools.cache
def chat_tokenizer(name):
    """Byte-level BPE with a template's markers. As in Qwen, only those with a bar are special."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    template, tokenizer = (folder / f"{name}.jinja").read_text("utf-8"), trained_tokenizer()
    special = re.findall(r'<\|[\w"]+\|?>|<\w+\|>', template)
    tokenizer.add_tokens(sorted({*special, "<|constrain|>"}), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(r"</?(?:think|tool_call|arg_\w+)>", template))))
    tokenizer.chat_template = template
    return tokenizer


def text_model(architecture, tokenizer, **changes):
    sizes = {"vocab_size": len(tokenizer) + 3, "max_position_embeddings": 4096}
    return blocky(architecture, **sizes | {"eos_token_id": tokenizer.eos_token_id} | changes)


def speak(monkeypatch, ids):
    """Makes every engine answer with these tokens, since no tiny model would."""
    emit = Engine._emit

    def scripted(self, sequence, token, error):
        said = ids[token.position - len(sequence.request.prompt)]
        emit(self, sequence, token._replace(id=said), error)

    monkeypatch.setattr(Engine, "_emit", scripted)
