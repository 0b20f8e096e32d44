"""GGUF against the gguf package's own decoders. tests/peers has the real llama.cpp."""

import random
import struct

import gguf
import numpy as np
import oracle
import pytest
import torch
from gguf_variants import rewrite
from tiny_models import (
    GGUF_ARCHITECTURES,
    MOE,
    SAMPLE_TEXT,
    add_tokenizer,
    assert_same_logits,
    assert_same_weights,
    blocky,
    logits,
    sentencepiece_tokenizer,
    tiny,
    trained_tokenizer,
    values_of,
)

import microscale as mx
from microscale.checkpoints.gguf import blocks
from microscale.checkpoints.gguf.header import read_header
from microscale.checkpoints.loading import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp builds")
TOKENIZER = trained_tokenizer()


def save(model, path, **options):
    mx.save(model, path, **{"tokenizer": TOKENIZER} | options)
    return path


def test_published_blocks():
    codes = np.zeros((1, 32), np.uint8)
    codes[0, :8], codes[0, 16:24] = np.arange(8), np.arange(15, 7, -1)
    codes[0, 23] = 0
    one = torch.tensor([[127]], dtype=torch.uint8)
    _, data = blocks.encode(mx.QuantizedTensor("mxfp4", oracle.pack("mxfp4", codes), one), False)
    assert data.numpy().tobytes().hex() == "7ff0e1d2c3b4a596070000000000000000"
    codes = oracle.pack("mxfp6_e2m3", np.resize([1, 2, 3, 4], (1, 32)))
    kind, data = blocks.encode(mx.QuantizedTensor("mxfp6", codes, one), True)
    assert (kind.id, data.numpy().tobytes().hex()) == (70, "7f" + "813010" * 8)


@pytest.mark.parametrize("build", [blocky, tiny])
@pytest.mark.parametrize("architecture", GGUF_ARCHITECTURES)
def test_every_architecture_comes_back(tmp_path, architecture, build):
    settings = {"norm_topk_prob": True} if architecture == "qwen3_moe" else {}
    recipe = "mxfp4_moe" if architecture in MOE else mx.Recipe(None, "mxfp4", "mxint8")
    model = build(architecture, vocab_size=448, **settings)
    model.generation_config.eos_token_id = [2, 9, 10, 11]
    assert_same_weights(mx.load(save(model, tmp_path / "plain.gguf")), model)
    loaded = mx.load(save(mx.quantize_model(model, recipe), tmp_path / "ours.gguf"))
    assert_same_weights(loaded, model)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generation_config.eos_token_id == [2, 9, 10, 11]
    if build is blocky:  # without our record, the file's own keys must do
        stripped = mx.load(rewrite(tmp_path / "ours.gguf", tmp_path / "theirs.gguf"))
        assert_same_weights(stripped, model)
        assert_same_logits(stripped, model)


@pytest.mark.filterwarnings("ignore:stock transformers")
@pytest.mark.parametrize(
    ("architecture", "format"),
    [
        *((name, "nvfp4") for name in GGUF_ARCHITECTURES),
        *(("llama", f) for f in oracle.ALL if f != "nvfp4"),
    ],
)
def test_from_a_folder_and_back(tmp_path, command, architecture, format):
    model = mx.quantize_model(blocky(architecture), format)
    first, file, last = (tmp_path / name for name in ("first", "a.gguf", "last"))
    mx.save(model, first, tokenizer=TOKENIZER)
    for source, target in ((first, file), (file, last)):
        assert command("convert", source, "-o", target)[0] == 0
    ours = values_of(model)[0]
    torch.testing.assert_close(values_of(mx.load(last))[0], ours, rtol=0, atol=0)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    stored = tensors["blk.1.attn_v.weight"]
    theirs = gguf.dequantize(stored.data, stored.tensor_type)
    theirs = theirs * tensors["blk.1.attn_v.scale"].data if format == "nvfp4" else theirs
    assert np.array_equal(theirs, ours["model.layers.1.self_attn.v_proj.weight"])


STOCK_TYPES = {"mxfp4": "MXFP4", "nvfp4": "NVFP4", "mxfp6_e2m3": "Q8_0", "mxint8": "Q8_0"}


@pytest.mark.parametrize("format", oracle.ALL)
def test_stock_types_hold_the_very_values(tmp_path, format):
    model = mx.quantize_model(blocky("qwen3_moe"), format)
    reader = gguf.GGUFReader(save(model, tmp_path / "a.gguf"))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    stored = tensors["blk.1.ffn_up_exps.weight"]
    assert stored.tensor_type.name == STOCK_TYPES.get(format, "BF16" if "mx" in format else "F32")
    theirs = gguf.dequantize(stored.data, stored.tensor_type)
    if format == "nvfp4":
        theirs = theirs * tensors["blk.1.ffn_up_exps.scale"].data[:, None, None]
    ours = values_of(model)[0]
    assert np.array_equal(theirs, ours["model.layers.1.mlp.experts.gate_up_proj"][:, 64:])
    loaded, formats = values_of(mx.load(tmp_path / "a.gguf"))
    torch.testing.assert_close(loaded, ours, rtol=0, atol=0)
    assert set(formats.values()) == ({format} if "_" not in format or "mx" in format else set())


@pytest.mark.parametrize(
    ("format", "type_id", "block_bytes"),
    [
        ("mxfp6_e2m3", 70, 25),
        ("mxfp6_e3m2", 71, 25),
        ("mxfp8_e4m3", 72, 33),
        ("mxfp8_e5m2", 73, 33),
    ],
)
def test_packed_types(tmp_path, format, type_id, block_bytes):
    model = mx.quantize_model(blocky("mixtral"), f"{format}_moe")
    header = read_header(save(model, tmp_path / "a.gguf", packed=True))
    info = header.tensors["blk.0.ffn_down_exps.weight"]
    assert (info.kind.id, info.nbytes) == (type_id, 4 * 128 * 2 * block_bytes)
    assert header.metadata["microscale.recipe"] == f"{format.upper()}_MOE"
    assert "general.file_type" not in header.metadata
    assert_same_weights(mx.load(tmp_path / "a.gguf"), model)


@pytest.mark.parametrize(
    ("format", "ours", "old"), [("mxfp6_e3m2", 71, 40), ("mxfp6_e2m3", 70, 41)]
)
def test_the_closed_proposal_needs_its_flag(tmp_path, format, ours, old):
    model = mx.quantize_model(blocky("mixtral"), f"{format}_moe")
    path = save(model, tmp_path / "a.gguf", packed=True)
    before, after = (struct.pack("<QI", 4, type_id) for type_id in (ours, old))  # after 4 experts
    assert path.read_bytes().count(before) == 6
    path.write_bytes(path.read_bytes().replace(before, after))
    with pytest.raises(ValueError, match="pass --mxfp6-proposal"):
        mx.load(path)
    assert_same_weights(mx.load(path, mxfp6_proposal=True), model)


def test_q8_0_with_any_scales_stays_packed_through_every_container(tmp_path):
    expected = {}

    def to_q8_0(name, data, kind):
        if "norm" not in name:
            kind = gguf.GGMLQuantizationType.Q8_0
            data = gguf.quantize(data, kind)
            expected[name] = torch.from_numpy(gguf.dequantize(data, kind))
        return [(name, data, kind)]

    path = rewrite(save(blocky("llama"), tmp_path / "a.gguf"), tmp_path / "b.gguf", to_q8_0, ())
    model = mx.load(path)
    values, formats = values_of(model)
    assert set(formats.values()) == {"int8_g32"} and len(formats) == 15
    assert torch.equal(values["model.layers.1.mlp.up_proj.weight"], expected["blk.1.ffn_up.weight"])
    with pytest.warns(match="stock transformers"):
        mx.save(model, tmp_path / "folder")
    mx.save(mx.load(tmp_path / "folder"), tmp_path / "c.gguf")
    for first, last in zip(
        *(gguf.GGUFReader(p).tensors for p in (path, tmp_path / "c.gguf")), strict=True
    ):
        assert np.array_equal(first.data, last.data)


def test_split_files(tmp_path):
    model = mx.quantize_model(blocky("olmoe"), "mxfp4_moe")
    rewrite(save(model, tmp_path / "whole.gguf"), tmp_path / "a.gguf", split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("a-*.gguf"))
    assert_same_weights(mx.load(second), model)
    third.write_bytes(second.read_bytes())
    with pytest.raises(ValueError, match=f"{third.name} holds another part"):
        mx.load(first)
    second.unlink(), third.unlink()
    with pytest.raises(FileNotFoundError, match=f"{second.name}, {third.name}"):
        mx.load(first)


ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
    {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
]


@pytest.mark.parametrize("rope", ROPES)
def test_rope_scaling(tmp_path, rope):
    model = blocky("llama", rope_parameters={"rope_theta": 5e5} | rope)
    loaded = mx.load(rewrite(save(model, tmp_path / "a.gguf"), tmp_path / "b.gguf"))
    assert loaded.config.rope_parameters == model.config.rope_parameters


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("mistral", {}, "is a mistral; microscale writes GGUF for llama"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("llama", {"hidden_act": "gelu"}, "cannot express hidden_act = 'gelu'"),
        ("mixtral", {"sliding_window": 8}, "sliding_window"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("olmoe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_parameters"),
        ("llama", {"rope_parameters": ROPES[1] | {"attention_factor": 2.0}}, "rope_parameters"),
        ("llama", {"vocab_size": 300}, "only 300 embeddings"),
    ],
)
def test_what_gguf_cannot_express_is_refused(tmp_path, architecture, changes, message):
    with pytest.raises(ValueError, match=message):
        save(blocky(architecture, **changes), tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


def test_tokenizers_that_gguf_cannot_express_are_refused(tmp_path):
    from tokenizers import normalizers, pre_tokenizers
    from transformers import AutoTokenizer

    add_tokenizer(tmp_path)
    for tokenizer, message in [
        (None, "has no tokenizer"),
        (AutoTokenizer.from_pretrained(tmp_path), "it is WordLevel"),
        (trained_tokenizer(normalizer=normalizers.Lowercase()), "cuts text into words"),
        (trained_tokenizer(pre_tokenizers.ByteLevel(add_prefix_space=True)), "cuts text into"),
    ]:
        with pytest.raises(ValueError, match=message):
            save(blocky("llama"), tmp_path / "a.gguf", tokenizer=tokenizer)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_a_token_that_depends_on_its_neighbours_warns(tmp_path, flag):
    from tokenizers import AddedToken

    tokenizer = trained_tokenizer()
    tokenizer.add_tokens([AddedToken("<|end|>", **{flag: True})])
    with pytest.warns(match=rf"<\|end\|> .*{flag}"):
        path = save(blocky("llama"), tmp_path / "a.gguf", tokenizer=tokenizer)
    tokens = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    assert tokens.index("<|end|>") == tokenizer.convert_tokens_to_ids("<|end|>")


@pytest.mark.parametrize("build", [trained_tokenizer, sentencepiece_tokenizer])
def test_the_tokenizer_comes_back(tmp_path, build):
    original = build()
    loaded = open_checkpoint(save(blocky("llama"), tmp_path / "a.gguf", tokenizer=original))
    tokenizer, text = loaded.tokenizer(), SAMPLE_TEXT + "<think></s>"
    ids = tokenizer(text).input_ids
    assert ids == original(text).input_ids and len(tokenizer) == len(original)
    assert tokenizer.decode(ids, skip_special_tokens=True) == text.removesuffix("</s>")
    assert tokenizer.chat_template == original.chat_template


@pytest.fixture
def file(tmp_path):
    return save(mx.quantize_model(blocky("mixtral"), "mxfp4_moe"), tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda *t: [t] * ("1.ffn_up" not in t[0])}, r"lacks blk\.1\.ffn_up_exps"),
        (
            {"change": lambda n, *t: [(n, *t)] + [("stray", *t)] * (n == "output_norm.weight")},
            "holds stray",
        ),
        (
            {"change": lambda n, data, kind: [(n, data[1:] if "0.attn_k" in n else data, kind)]},
            r"blk\.0\.attn_k\.weight has shape \[63, 128\]",
        ),
        ({"more": {"llama.attention.clamp_kqv": 8.0}}, "sets llama.attention.clamp_kqv"),
        ({"more": {"llama.block_count": 10**9}}, "claims 1,000,000,000 layers"),
        ({"more": {"general.architecture": "mamba"}}, "architecture 'mamba'"),
        ({"drop": ["llama.embedding_length"]}, "needs a positive llama.embedding_length"),
    ],
)
def test_wrong_contents(file, options, message):
    with pytest.raises(ValueError, match=message):
        mx.load(rewrite(file, file.with_name("b.gguf"), **options))


def test_damaged_files(file):
    whole = file.read_bytes()
    for contents, message in [
        (
            whole[:-1000],
            f"a.gguf is cut short: it has {len(whole) - 1000:,} bytes of {len(whole):,}",
        ),
        (whole[:2000], "cut short: it has 2,000 bytes of at least"),
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>Not found</html>", "not a GGUF file"),
        (whole[:8] + struct.pack("<Q", 1 << 60) + whole[16:], "claims a length"),
    ]:
        file.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            mx.load(file)


def test_a_changed_header_loads_or_gives_a_message(file):
    whole, generator = file.read_bytes(), random.Random(0)
    padding, table = whole.index(b"microscale.padding"), whole.index(b"microscale.record")
    end = next(iter(read_header(file).tensors.values())).offset
    places = [*range(whole.index(b"tokenizer.ggml.merges")), *range(padding - 300, padding)]
    places += range(table, end)
    refused = 0
    for place in generator.sample(places, 150):
        file.write_bytes(whole[:place] + bytes([generator.randrange(256)]) + whole[place + 1 :])
        try:
            mx.load(file)
        except ValueError:
            refused += 1
    assert refused > 75
