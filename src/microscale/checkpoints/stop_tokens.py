"""Gives a loaded model the stop tokens of its checkpoint's tokenizer."""

from typing import Any

from ..models import token_tables
from ..models.special_tokens import remember
from .checkpoint import Vocabulary
from .folders.texts import FolderVocabulary
from .gguf.tokenizer import GgufVocabulary


def remember_stop_tokens(model: Any, vocabulary: Vocabulary | None) -> None:
    if isinstance(vocabulary, FolderVocabulary):
        remember(model, folder=vocabulary.texts.folder)
    elif isinstance(vocabulary, GgufVocabulary):
        remember(model, token_tables.of_gguf(vocabulary.metadata))
    else:
        remember(model, token_tables.of_tokenizer(vocabulary and vocabulary.load()))
