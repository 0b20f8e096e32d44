"""Builds Kimi's tokenizer from its tiktoken.model, since its own class is the repository's code."""

import base64
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .texts import Texts

# That code imports the second file. Saving copies both, for the engines that do run them.
CODE_FILES = ("tokenization_kimi.py", "tool_declaration_ts.py")
_SETTINGS = "tokenizer_config.json"
_RESERVED_TOKENS = 256  # These ids follow the file's, and tokenizer_config.json names some.

# Text is split as by o200k_base, except that Han characters form words of their own, and that a
# slash does not join the line ends before it. No file but the code says so.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}",
    f"{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}",
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


def is_kimi(texts: "Texts") -> bool:
    return b"tokenization_kimi.TikTokenTokenizer" in texts.contents.get(_SETTINGS, b"")


def load_tokenizer(folder: Path) -> Any:
    """Returns the tokenizer of a scratch copy of the model's files, to which it adds one.

    transformers can convert the file too, but it would split text by another model's pattern.
    """
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            """Reads the file without the tiktoken package. A line is a token and its rank."""
            fields = Path(tiktoken_url).read_bytes().split()
            pairs = zip(fields[::2], fields[1::2], strict=True)
            return {base64.b64decode(token): int(rank) for token, rank in pairs}

    tokenizer = Converter(str(folder / "tiktoken.model"), "|".join(_WORDS)).converted()
    settings = json.loads((folder / _SETTINGS).read_bytes())
    named, first = settings.get("added_tokens_decoder") or {}, tokenizer.get_vocab_size()
    for index in range(first, first + _RESERVED_TOKENS):
        token = named.get(str(index), {"content": f"<|reserved_token_{index}|>", "special": True})
        is_special = token.get("special", False)
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=is_special)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
