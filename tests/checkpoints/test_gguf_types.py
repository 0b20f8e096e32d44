"""K-quants, I-quants and mixes of types. tests/peers runs llama.cpp's own quantizer."""

import json

import gguf
import numpy as np
import pytest
import torch
from gguf_variants import TOKENIZER, fusing_qkv, retyped, rewrite
from tiny_models import assert_same_logits, assert_same_weights, blocky, values_of

import microscale as mx
from microscale.checkpoints.gguf import blocks
from microscale.checkpoints.loading import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:(.*cannot stay packed|stock transformers)")
EXPANDED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "TQ1_0", "TQ2_0", *(f"Q{n}_K" for n in range(2, 7))]
EXPANDED += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
EXPERTS = "model.layers.1.mlp.experts"
SHIPPED = {"_exps": "MXFP4", "attn_v": "Q6_K", "attn_": "Q4_K", "token_embd": "Q8_0"}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64}
    model = blocky("qwen3_moe", num_experts=3, **sizes)
    path = tmp_path_factory.mktemp("original") / "a.gguf"
    mx.save(model.bfloat16(), path, tokenizer=TOKENIZER)
    return path


def float_twin(path):
    """The same file with every tensor decoded by the gguf package."""

    def change(name, data, kind):
        return [(name, gguf.dequantize(data, kind), gguf.GGMLQuantizationType.F32)]

    return mx.load(rewrite(path, path.with_name("twin.gguf"), change))


@pytest.mark.parametrize("kind", EXPANDED)
def test_every_type_is_read_exactly(original, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(blocks, "_EXPANDED_AT_ONCE", 100 * 256)  # A stack ends in a short chunk.
    path, values = retyped(original, tmp_path / "b.gguf", {"1.ffn_down": kind})
    with pytest.warns(match=rf"1 tensors .*\(1 {kind}\)"):
        stored = open_checkpoint(path).tensors[f"{EXPERTS}.down_proj"]
    expected = values["blk.1.ffn_down_exps.weight"]
    assert torch.equal(stored.read(), expected)
    assert torch.equal(stored.read(slice(1, 3)), expected[1:3])
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert stored.nbytes == expected.numel() // block * size


def test_one_warning_gives_the_counts_and_the_cost(original, tmp_path):
    path, _ = retyped(original, tmp_path / "b.gguf", SHIPPED, drop=())
    with pytest.warns() as caught:
        model = mx.load(path)
    (message,) = [str(warning.message) for warning in caught]
    # Each layer has 163,840 weights at 4.5 bits, and 32,768 at 6.5625.
    assert message.startswith("8 tensors") and "(6 Q4_K, 2 Q6_K)" in message
    assert "expanded to float32: 1.6 MB instead of 238.1 kB" in message
    assert model.dtype == torch.float32  # Our record still says bfloat16.
    assert set(values_of(model)[1].values()) == {"mxfp4", "int8_g32"}
    assert_same_logits(model, float_twin(path))
    with pytest.warns(match="expanded and rounded to bfloat16: 786.4 kB"):
        mx.load(path, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("types", "gate_up", "down"),
    [
        ({"1.ffn_down": "Q6_K", "_exps": "MXFP4"}, "mxfp4", None),
        ({"1.ffn_down": "MXFP4", "1.ffn_gate": "IQ4_XS", "_exps": "Q4_K"}, None, "mxfp4"),
        ({"1.ffn_down": "Q8_0", "_exps": "MXFP4"}, "mxfp4", "int8_g32"),
        ({"1.ffn_up": "Q8_0", "_exps": "MXFP4"}, "int8_g32", "mxfp4"),
        ({"1.ffn_up": "Q4_K", "_exps": "MXFP4"}, None, "mxfp4"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*take 8 bits")
def test_experts_that_differ_in_type(original, tmp_path, types, gate_up, down):
    path, _ = retyped(original, tmp_path / "b.gguf", types)
    model, twin = mx.load(path, dtype=torch.float32), float_twin(path)
    values, formats = values_of(model)
    found = [formats.get(f"{EXPERTS}.{name}") for name in ("gate_up_proj", "down_proj")]
    assert found == [gate_up, down]
    torch.testing.assert_close(values, values_of(twin)[0], rtol=0, atol=0)
    assert_same_logits(model, twin)


def test_half_packed_experts_generate_and_save(original, tmp_path):
    path, _ = retyped(original, tmp_path / "b.gguf", {"1.ffn_down": "Q6_K", "_exps": "MXFP4"})
    model, twin = mx.load(path), float_twin(path)
    assert mx.generate(model, [[5, 6]], 3).token_ids == mx.generate(twin, [[5, 6]], 3).token_ids
    for name in ("folder", "c.gguf"):
        mx.save(model, tmp_path / name)
        assert_same_weights(mx.load(tmp_path / name), model)


@pytest.mark.parametrize(
    ("up", "message"),
    [
        ("Q4_K", r"2 tensors .*\(1 Q4_K, 1 MXFP4\)"),
        ("Q8_0", "1.ffn_gate_exps.weight .* take 8 bits"),
    ],
)
def test_a_gate_that_must_follow_its_up_is_named(original, tmp_path, up, message):
    path, _ = retyped(original, tmp_path / "b.gguf", {"1.ffn_up": up, "_exps": "MXFP4"})
    with pytest.warns(match=message):
        open_checkpoint(path)


def test_the_commands_take_a_split_file_and_round_nothing(original, tmp_path, command):
    fused = rewrite(original, tmp_path / "fused.gguf", fusing_qkv(), ())
    whole, _ = retyped(fused, tmp_path / "whole.gguf", SHIPPED, drop=())
    rewrite(whole, tmp_path / "b.gguf", drop=(), split_max_tensors=12)
    path, expected = min(tmp_path.glob("b-0*")), values_of(float_twin(whole))[0]
    assert command("run", path, "Some text", "--max-new-tokens", 2)[0] == 0
    for name in ("folder", "c.gguf"):
        assert command("convert", path, "-o", tmp_path / name)[0] == 0
        torch.testing.assert_close(values_of(mx.load(tmp_path / name))[0], expected, rtol=0, atol=0)
    status, _, err = command("convert", whole, "-o", whole, "--force")
    assert status == 1 and "expanded" in err
    formats = json.loads(command("inspect", path, "--json")[1])["formats"]
    assert formats["Q4_K"]["bits_per_weight"] == 4.5


def test_compare_gives_the_size_as_stored(original, tmp_path):
    path, _ = retyped(original, tmp_path / "b.gguf", {"blk.": "Q4_0", "weight": "Q5_0"})
    (result,) = mx.compare(original, [path], list(range(3, 80)))
    assert result.bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert 0 < result.kl < 1


def test_a_type_that_the_package_cannot_decode_is_refused(original, tmp_path):
    def change(name, data, kind):
        odd = (name, np.zeros((448, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)
        return [odd if name == "output.weight" else (name, data, kind)]

    with pytest.raises(ValueError, match="Q8_K, which the gguf package cannot decode"):
        mx.load(rewrite(original, tmp_path / "b.gguf", change))


def test_int4_is_written_as_q4_0_if_its_scales_fit(tmp_path):
    model = blocky("llama")
    weight = model.model.layers[0].mlp.up_proj.weight.data
    integers = torch.randint(-7, 8, (64, 4, 32)).index_fill(2, torch.tensor(5), 7)
    weight.copy_((integers * (torch.rand(64, 4, 1) / 50 + 0.01).bfloat16().float()).flatten(1))
    expected = weight.clone()
    with pytest.warns(match="13 tensors of int4_g32 as floats"):
        mx.save(mx.quantize_model(model, "int4_g32"), tmp_path / "a.gguf", tokenizer=TOKENIZER)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    stored = tensors["blk.0.ffn_up.weight"]
    assert stored.tensor_type.name == "Q4_0"
    assert np.array_equal(gguf.dequantize(stored.data, stored.tensor_type), expected)
    values, formats = values_of(mx.load(tmp_path / "a.gguf"))
    assert formats == {"model.layers.0.mlp.up_proj.weight": "int4_g32"}
    torch.testing.assert_close(values, values_of(model)[0], rtol=0, atol=0)
