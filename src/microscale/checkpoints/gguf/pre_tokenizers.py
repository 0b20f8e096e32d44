"""llama.cpp's names for the ways in which a byte-level BPE tokenizer cuts text into words.

A wrong name silently changes the tokens. So the name is chosen from the tokenizer's own rules,
never from the model's architecture.
"""

import unicodedata
from typing import Any, NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEADER = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN2 = rf"{_CONTRACTION}|{_LEADER}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_GPT4O = (
    rf"{_LEADER}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEADER}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_TEKKEN = _GPT4O.replace(f"{_CONTRACTION}?", "").replace(r"\p{N}{1,3}", r"\p{N}")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_DIGITS = "digits"  # This step is no regex: it cuts off every digit.
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


class Rule(NamedTuple):
    name: str
    steps: tuple[str, ...] = ()  # Each regex in turn cuts the pieces that those before it left.
    ignore_merges: bool = False  # If True, a word that is in the vocabulary skips the merges.
    uses_nfc: bool = False  # If True, text is normalized to NFC, which llama.cpp does not do.

    @property
    def uses_gpt2_regex(self) -> bool:
        return self.steps in ((), (_DIGITS,))

    def build(self) -> Any:
        from tokenizers import Regex, pre_tokenizers

        cuts = [
            pre_tokenizers.Digits(individual_digits=True)
            if step == _DIGITS
            else pre_tokenizers.Split(Regex(step), "isolated")
            for step in self.steps
        ]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.uses_gpt2_regex)
        return pre_tokenizers.Sequence([*cuts, last])


# The first matching row is used, both for reading and for writing.
_RULES = (
    Rule("gpt-2"),
    Rule("olmo", uses_nfc=True),
    Rule("smollm", (_DIGITS,)),
    Rule("qwen2", (_QWEN2,), uses_nfc=True),
    Rule("qwen2", (_QWEN2,)),
    Rule("deepseek-r1-qwen", (_QWEN2,), uses_nfc=True),
    Rule("qwen35", (_QWEN35,), uses_nfc=True),
    Rule("qwen35", (_QWEN35,)),
    Rule("llama-bpe", (_LLAMA3,), ignore_merges=True),
    Rule("glm4", (_LLAMA3,), ignore_merges=True),  # It differs in adding no BOS by default.
    Rule("dbrx", (_LLAMA3,)),
    Rule("gpt-4o", (_GPT4O,), ignore_merges=True),
    Rule("gpt-4o", (_GPT4O,)),
    Rule("tekken", (_TEKKEN,), ignore_merges=True),
    Rule("deepseek-llm", (*_DEEPSEEK_V2, r"\p{N}+")),
    Rule("deepseek-llm", (*_DEEPSEEK_V2, _DIGITS)),  # So trained, a vocabulary merges no digits.
    Rule("deepseek-v3", _DEEPSEEK_V3),
)
# Rules, and the other names that llama.cpp has for each. We only read these names.
_ALIASES = {
    Rule("gpt-2"): "phi-2 gigachat a.x-4.0 mellum mpt jais trillion granite-docling exaone4",
    Rule("smollm", (_DIGITS,)): "refact starcoder command-r codeshell exaone minerva-7b",
    Rule("qwen2", (_QWEN2,)): "kormo f2llmv2 megrez stablelm2 hunyuan solar-open",
    Rule("llama-bpe", (_LLAMA3,), ignore_merges=True): "llama3 llama-v3 falcon3 midm-2.0",
    Rule("glm4", (_LLAMA3,), ignore_merges=True): "glm5",
    Rule("dbrx", (_LLAMA3,)): "smaug-bpe",
    Rule("gpt-4o", (_GPT4O,)): "llama4 kanana2",
    Rule("tekken", (_TEKKEN,), ignore_merges=True): "pixtral",
    Rule("deepseek-v3", _DEEPSEEK_V3): "joyai-llm",
}
BY_NAME = {name: rule for rule, names in _ALIASES.items() for name in names.split()}
BY_NAME |= {rule.name: rule for rule in reversed(_RULES)}


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flattens a normalizer or a pre-tokenizer of tokenizer.json."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in inner for step in steps_of(part)]


def name_for(description: dict[str, Any]) -> str | None:
    """Returns the name of the rule that the contents of a tokenizer.json follow, if it has one."""
    normalizers = [step["type"] for step in steps_of(description["normalizer"])]
    *cuts, last = steps_of(description["pre_tokenizer"]) or [{"type": None}]
    if normalizers not in ([], ["NFC"]) or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    steps = [_spelled(_cut_of(step)) for step in cuts]
    flags = (description["model"]["ignore_merges"], bool(normalizers), last.get("use_regex", True))
    for rule in _RULES:
        own_flags = (rule.ignore_merges, rule.uses_nfc, rule.uses_gpt2_regex)
        if own_flags == flags and list(map(_spelled, rule.steps)) == steps:
            return rule.name
    return None


def _cut_of(step: dict[str, Any]) -> str:
    """Returns the step as Rule.steps would have it, or "" if it is of another kind."""
    if step == {"type": "Digits", "individual_digits": True}:
        return _DIGITS
    pattern = step.get("pattern", {}).get("Regex", "") if step["type"] == "Split" else ""
    how = (step.get("behavior"), step.get("invert"))
    # Removing what a regex does not match equals isolating its matches, if those cover any text.
    is_isolating = how == ("Removed", True) and pattern in (
        _QWEN2,
        _QWEN35,
        _LLAMA3,
        _GPT4O,
        _TEKKEN,
    )
    return pattern if is_isolating or how == ("Isolated", False) else ""


def _spelled(pattern: str) -> str:
    """Gives one spelling to the copies of a regex, which some tools escape or normalize."""
    return unicodedata.normalize("NFC", pattern.replace("\r", r"\r").replace("\n", r"\n"))
