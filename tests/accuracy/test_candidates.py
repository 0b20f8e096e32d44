"""compare and budgets on models as they are published: K-quants, FP8 and with towers."""

import gguf
import numpy as np
import pytest
import torch
import transformers
import zoo
from gguf_variants import TOKENIZER, family, gemma_tokenizer, rewrite
from published import write_deepseek
from tiny_models import blocky

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")
Q4_K = gguf.GGMLQuantizationType.Q4_K


@torch.no_grad()
def kl_between(original, other, ids):
    p, q = (model(input_ids=ids).logits.double().log_softmax(-1) for model in (original, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def as_q4_k(values):
    """Blocks of 256 in which every sub-block has a scale and a minimum of 1."""
    blocks = values.reshape(-1, 4, 2, 32)
    low, high = blocks.min((1, 2, 3), keepdims=True), blocks.max((1, 2, 3), keepdims=True)
    step = (high - low) / 15
    codes = np.round((blocks - low) / step).astype(np.uint8)
    factors = np.concatenate([step, -low], 1).reshape(-1, 2).astype(np.float16).view(np.uint8)
    ones = np.broadcast_to(np.array([1] * 8 + [0x11] * 4, np.uint8), (len(blocks), 12))
    nibbles = (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 128)
    return np.concatenate([factors, ones, nibbles], 1).reshape(*values.shape[:-1], -1)


@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
def test_a_file_of_k_quants(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, twin = (blocky("llama", hidden_size=256) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    model.save_pretrained("original"), TOKENIZER.save_pretrained("original")
    mx.save(model, "floats.gguf", tokenizer=TOKENIZER)

    def change(name, data, kind):
        if "ffn_up" not in name:
            return [(name, data, kind)]
        values = torch.from_numpy(gguf.dequantize(blocks := as_q4_k(data), Q4_K))
        twin.model.layers[int(name.split(".")[1])].mlp.up_proj.weight.data = values
        return [(name, blocks, Q4_K)]

    rewrite("floats.gguf", "q4_k.gguf", change)
    ids = torch.randint(448, (4, 64))
    (result,) = mx.compare("original", ["q4_k.gguf"], ids, layers=True)
    stored = gguf.GGUFReader("q4_k.gguf").tensors
    assert result.bytes == sum(int(tensor.n_bytes) for tensor in stored)
    assert result.bits_per_weight == 8 * result.bytes / model.num_parameters()
    assert result.tokens_per_second is None
    assert result.kl == pytest.approx(kl_between(model, twin, ids), rel=1e-3)
    names = [f"model.layers.{index}.mlp.up_proj.weight" for index in range(2)]
    weight, rounded = model.get_parameter(names[1]).data, twin.get_parameter(names[1]).data
    sqnr = 20 * (weight.norm() / (weight - rounded).norm()).log10()
    assert list(result.layer_sqnr) == names
    assert result.layer_sqnr[names[1]] == pytest.approx(float(sqnr), abs=1e-3)

    # The file can be the original too, and then it writes the text.
    status, out, _ = command("compare", "q4_k.gguf", "q4_k.gguf", "--max-tokens", 64)
    assert status == 0 and "not timed, and with the size as stored: q4_k.gguf" in out


def test_towers_do_not_count(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = zoo.build("gemma4", vocab_size=448, max_position_embeddings=64)
    text = transformers.Gemma4ForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    whole.save_pretrained("whole"), TOKENIZER.save_pretrained("whole")
    mx.save(mx.quantize_model(text, "mxfp4"), "text")

    ids = torch.randint(3, 200, (128,))
    same, recipe, saved = mx.compare("whole", ["whole", "mxfp4", "text"], ids, layers=True)
    towers = whole.model.vision_tower, whole.model.embed_vision
    assert same.tower_bytes == sum(t.nbytes for m in towers for t in m.state_dict().values())
    assert same.kl < 1e-6 and saved.tower_bytes == 0
    assert (saved.bytes, saved.bits_per_weight) == (recipe.bytes, recipe.bits_per_weight)
    assert (saved.kl, saved.routing_changed) == pytest.approx((recipe.kl, recipe.routing_changed))
    assert saved.layer_sqnr == recipe.layer_sqnr != {}
    assert (
        "Sizes are the text model's" in command("compare", "whole", "mxfp8", "--max-tokens", 64)[1]
    )


@pytest.mark.filterwarnings("ignore:(GGUF holds only the text model|.*stay unquantized)")
@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5_moe"])
def test_a_gguf_file_against_its_vision_language_original(tmp_path, kind):
    original, path = family(kind, max_position_embeddings=64), tmp_path / "text.gguf"
    original.save_pretrained(tmp_path / "whole")
    (gemma_tokenizer() if kind == "gemma4" else TOKENIZER).save_pretrained(tmp_path / "whole")
    mx.save(packed := mx.load(tmp_path / "whole", "mxfp4"), path)

    ids = torch.randint(3, 200, (2, 64))
    recipe, file = mx.compare(tmp_path / "whole", ["mxfp4", path], ids, layers=True)
    assert file.kl == pytest.approx(kl_between(original, packed, ids), rel=1e-3)
    assert file.routing_changed == pytest.approx(recipe.routing_changed) != 0
    assert file.layer_sqnr == recipe.layer_sqnr != {}
    assert (file.bytes, file.tower_bytes) == (recipe.bytes, 0)


def test_a_tower_that_a_recipe_names_is_rounded_without_calibration():
    recipe = mx.Recipe("mxfp4", overrides={"*.visual.blocks.*": "mxfp4"})
    ours, searched = zoo.build("qwen3_vl_moe"), zoo.build("qwen3_vl_moe")
    with pytest.warns(UserWarning, match="does not apply to the towers.*visual"):
        mx.quantize_model(ours, recipe, method="gptq", calibration=torch.randint(3, 200, (256,)))
    mx.quantize_model(searched, recipe, method="search")
    torch.testing.assert_close(ours.model.visual.state_dict(), searched.model.visual.state_dict())


def test_an_fp8_original_needs_requantize(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_deepseek(tmp_path, 128)
    ids, recipe = torch.randint(131, (2, 64)), mx.Recipe("mxfp4")
    with pytest.raises(ValueError, match="requantize=True"):
        mx.compare("published", [recipe], ids)
    (result,) = mx.compare("published", [recipe], ids, requantize=True)
    original = mx.load("published", dtype=torch.float32)
    again = mx.load("published", recipe, dtype=torch.float32, requantize=True)
    assert result.kl == pytest.approx(kl_between(original, again, ids), rel=1e-2)

    for arguments in (
        ["compare", "published", "mxfp4", "--max-tokens", 64],
        ["quantize", "published", "-o", "mix", "--max-size", "1GB"],
    ):
        status, _, err = command(*arguments)
        assert status == 1 and "--requantize" in err
    assert command("compare", "published", "mxfp4", "--max-tokens", 64, "--requantize")[0] == 0
