"""Kimi-K2, whose repository has code of its own for the model and the tokenizer."""

import base64
import json

import pytest
import torch
import transformers
import zoo
from fp8_folders import BLOCKS, WIDTHS, by_block, config_of, write_pair

import microscale as mx
from microscale.checkpoints import open_checkpoint

# Each of these is one token, but only where Kimi's pattern leaves its letters in one word.
MERGES = [b"aB", b"Bc", b"12", b"34", "日".encode()[:2], "日".encode(), "a日".encode()]
FIRST_ADDED = 256 + len(MERGES)
NEVER_RUN = "raise SystemExit('the code of the repository ran')\n"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("kimi")
    torch.manual_seed(0)
    write_pair(
        root, "deepseek_v3", BLOCKS, by_block(), vocab_size=520, intermediate_size=256, **WIDTHS
    )
    folder = root / "published"
    code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    config = config_of(folder) | {"model_type": "kimi_k2", "auto_map": code}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("configuration_deepseek.py", "tokenization_kimi.py"):
        (folder / name).write_text(NEVER_RUN)
    tokens = [bytes([byte]) for byte in range(256)] + MERGES
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {0: "[BOS]", 1: "[EOS]", 3: "<|im_user|>", 255: "[PAD]"}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            FIRST_ADDED + index: {"content": token, "special": True, "normalized": False}
            for index, token in added.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "chat_template": "<|im_user|>{{ messages[0].content }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return root


def test_it_loads_as_deepseek_v3_and_saves_for_other_engines(root, tmp_path):
    model = mx.load(root / "published")
    mx.save(model, tmp_path)
    for folder in (root / "plain", tmp_path):
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
        torch.testing.assert_close(zoo.logits(model), zoo.logits(stock), rtol=0, atol=2e-4)
    config = config_of(tmp_path)
    assert config["model_type"] == "deepseek_v3" and "auto_map" not in config
    for name in ("tiktoken.model", "tokenizer_config.json", "tokenization_kimi.py"):
        assert (tmp_path / name).read_bytes() == (root / "published" / name).read_bytes()


def test_its_tokenizer_splits_text_in_its_own_way(root):
    tokenizer = open_checkpoint(root / "published").tokenizer()
    a, ranks = ord("a"), {token: 256 + index for index, token in enumerate(MERGES)}
    expected = {
        "aBc": [a, ranks[b"Bc"]],  # A capital starts a word.
        "1234": [ranks[b"12"], ord("3"), ord("4")],  # Digits come in threes.
        "a日": [a, ranks["日".encode()]],  # Han is apart from other letters.
        "<|im_user|>a[PAD]": [FIRST_ADDED + 3, a, FIRST_ADDED + 255],
    }
    assert {text: tokenizer.encode(text) for text in expected} == expected
    assert [tokenizer.decode(ids) for ids in expected.values()] == list(expected)
    assert tokenizer.eos_token_id == FIRST_ADDED + 1


def test_run_answers_a_prompt(root, command):
    status, _, error = command("run", root / "published", "aBc", "--max-new-tokens", 2)
    assert status == 0, error
