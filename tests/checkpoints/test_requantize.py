"""Requantizing, and converting stacks of experts a run at a time."""

import json

import gguf
import pytest
import torch
import zoo
from fp8_folders import (
    BLOCKS,
    WIDTHS,
    as_bytes,
    by_block,
    config_of,
    stored,
    write_deepseek_v4,
    write_pair,
)
from gguf_variants import TOKENIZER, rewrite
from published import write_gpt_oss, write_nvfp4
from tiny_models import add_tokenizer, assert_same_weights, blocky, values_of

import microscale as mx
from microscale.checkpoints import checkpoint, transforms
from microscale.checkpoints.folders import shards, stacks

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers", "ignore:calibration does not")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    torch.manual_seed(0)
    write_pair(root, "qwen3_moe", BLOCKS, by_block(), num_hidden_layers=1, **WIDTHS)
    add_tokenizer(root / "published")
    return root


@pytest.mark.parametrize(
    ("recipe", "method"),
    [("mxfp4_moe", "nearest"), ("nvfp4", "nearest"), ("nvfp4", "search"), ("nvfp4", "gptq")],
)
def test_it_equals_quantizing_the_same_values_in_float32(pair, recipe, method):
    text = torch.randint(3, 200, (256,)).tolist() if method == "gptq" else None
    options = {"method": method, "calibration": text}
    model = mx.load(pair / "published", recipe, requantize=True, **options)
    assert_same_weights(model, mx.load(pair / "plain", recipe, **options))
    assert "requantized from fp8_b128" in mx.summary(model)


def test_it_must_be_asked_for(pair, tmp_path, command):
    with pytest.raises(ValueError, match=r"is fp8_b128, not mxfp4; .*requantize=True"):
        mx.load(pair / "published", "mxfp4")
    with pytest.raises(ValueError, match="needs a recipe"):
        mx.load(pair / "published", requantize=True)
    run = ("run", pair / "published", "w5", "--recipe", "mxfp4", "--max-new-tokens", 1)
    for arguments in (run, ("quantize", pair / "published", "-o", tmp_path, "--recipe", "mxfp4")):
        status, _, error = command(*arguments)
        assert status and "--requantize" in error
        assert command(*arguments, "--requantize")[0] == 0
    assert_same_weights(mx.load(tmp_path), mx.load(pair / "plain", "mxfp4"))
    facts = json.loads(command("inspect", tmp_path, "--json")[1])
    assert facts["requantized_from"] == ["fp8_b128"]
    again = mx.load(tmp_path, "mxint8", requantize=True)
    assert "requantized from fp8_b128, mxfp4" in mx.summary(again)
    assert "requantized" not in mx.summary(mx.load(pair / "plain", "mxfp4", requantize=True))


def test_weights_in_the_recipes_format_keep_their_bytes(tmp_path, command):
    write_deepseek_v4(tmp_path / "flash", "fp4")
    options = ("-o", tmp_path / "out", "--recipe", "mxfp4_moe", "--requantize")
    assert command("quantize", tmp_path / "flash", *options)[0] == 0
    before, after = stored(tmp_path / "flash"), stored(tmp_path / "out")
    for key in (key for key in before if ".experts." in key and key.endswith(".weight")):
        assert torch.equal(after[f"{key}_packed"], before[key].view(torch.uint8))
        scales = before[key.replace(".weight", ".scale")].view(torch.uint8)
        assert torch.equal(after[f"{key}_scale"], scales)
    # The MTP layer follows the recipe, so no FP8 is left.
    assert after["mtp.0.attn.wq_a.weight_packed"].dtype == torch.int32
    assert torch.float8_e4m3fn not in {tensor.dtype for tensor in after.values()}


def test_deepseek_v4_base_takes_the_layout_of_flash(tmp_path):
    write_deepseek_v4(tmp_path / "base", "fp8")
    write_deepseek_v4(tmp_path / "flash", "fp4")
    mx.save(mx.load(tmp_path / "base", mx.Recipe("mxfp4"), requantize=True), tmp_path / "out")
    out, flash = (as_bytes(stored(tmp_path / name)) for name in ("out", "flash"))
    assert {k: v[:2] for k, v in out.items()} == {k: v[:2] for k, v in flash.items()}
    assert config_of(tmp_path / "out")["expert_dtype"] == "fp4"


def test_an_mtp_layer_shares_global_scales(tmp_path):
    write_deepseek_v4(tmp_path / "base", "fp8")
    mx.save(mx.load(tmp_path / "base", "nvfp4", requantize=True), tmp_path / "out")
    out = stored(tmp_path / "out")
    for pair in (("ffn.experts.3.w1", "ffn.experts.3.w3"), ("attn.wq_a", "attn.wkv")):
        assert torch.equal(*(out[f"mtp.0.{module}.weight_global_scale"] for module in pair))


def test_gguf_files_are_requantized_too(tmp_path):
    model = mx.quantize_model(blocky("qwen3_moe"), "mxfp4_moe")
    mx.save(model, tmp_path / "model.gguf", tokenizer=TOKENIZER)
    recipe = mx.Recipe("mxfp4", "mxfp6")
    values, formats = values_of(mx.load(tmp_path / "model.gguf", recipe, requantize=True))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert formats[name] == "mxfp6_e2m3"
    expected = mx.dequantize(mx.quantize(values_of(model)[0][name], "mxfp6"))
    assert torch.equal(values[name], expected)


@pytest.mark.filterwarnings("ignore:.*Q5_0")
def test_gguf_types_that_are_read_as_floats_count_as_quantized(tmp_path):
    kind, values = gguf.GGMLQuantizationType.Q5_0, []

    def change(name, data, own):
        if "ffn_down_exps" not in name:
            return [(name, data, own)]
        values.append(gguf.dequantize(blocks := gguf.quantize(data, kind), kind))
        return [(name, blocks, kind)]

    mx.save(blocky("qwen3_moe"), tmp_path / "floats.gguf", tokenizer=TOKENIZER)
    path = rewrite(tmp_path / "floats.gguf", tmp_path / "q5_0.gguf", change)
    with pytest.raises(ValueError, match=r"is Q5_0, not mxfp4; .*requantize=True"):
        mx.load(path, "mxfp4")
    model = mx.load(path, "mxfp4", requantize=True)
    expected = mx.dequantize(mx.quantize(torch.from_numpy(values[0]), "mxfp4"))
    assert torch.equal(values_of(model)[0]["model.layers.0.mlp.experts.down_proj"], expected)
    assert "requantized from Q5_0" in mx.summary(model)


def use_runs(monkeypatch, weights):
    """Makes tiny stacks count as large, and returns the sizes of the stacks that get expanded."""
    monkeypatch.setattr(checkpoint, "_RUN_WEIGHTS", weights)
    monkeypatch.setattr(stacks, "_WHOLE_BYTES", 0)
    expanded = []

    def dequantize(q, *dtype):
        expanded.extend([len(q)] * (len(q.shape) == 3))
        return mx.dequantize(q, *dtype)

    monkeypatch.setattr(transforms, "dequantize", dequantize)
    return expanded


def test_loading_never_expands_a_whole_stack(pair, monkeypatch):
    expanded = use_runs(monkeypatch, 4 * 256 * 128)
    model = mx.load(pair / "published", "nvfp4", requantize=True)
    assert expanded == [2, 2, 2, 4, 2]  # gate_up, then down.
    monkeypatch.undo()
    assert_same_weights(model, mx.load(pair / "plain", "nvfp4"))


JOBS = {
    "fp8": ("convert",),
    "floats": ("convert", "--dequantize"),
    "compressed-tensors": ("quantize", "--requantize", "--recipe", "nvfp4"),
    "microscale": ("quantize", "--requantize", "--recipe", "fp4_g32"),
}


@pytest.mark.parametrize("layout", JOBS)
def test_commands_hold_one_expert_at_a_time(pair, tmp_path, command, monkeypatch, layout):
    verb, *options = JOBS[layout]
    assert command(verb, pair / "published", "-o", tmp_path / "whole", *options)[0] == 0

    use_runs(monkeypatch, 1)
    held, most = [], []
    open_tensor, queue, write_run = shards._stored, shards.ShardWriter.add, stacks.StackWriter.add

    def counted(file, start, entry):
        tensor = open_tensor(file, start, entry)
        is_codes = entry["dtype"] == "F8_E4M3"
        return tensor.mapped(lambda values: held.extend([1] * is_codes) or values)

    def flushing(add):
        return lambda *arguments: (most.append(len(held)), held.clear(), add(*arguments))

    monkeypatch.setattr(shards, "_stored", counted)
    monkeypatch.setattr(shards.ShardWriter, "add", flushing(queue))
    monkeypatch.setattr(stacks.StackWriter, "add", flushing(write_run))
    assert command(verb, pair / "published", "-o", tmp_path / "runs", *options)[0] == 0
    # At most, q, k and v are read for their shared amax, and then q again. A stack has 6 or 12.
    assert 2 <= max(most) <= 4 < zoo.EXPERTS
    assert as_bytes(stored(tmp_path / "runs")) == as_bytes(stored(tmp_path / "whole"))
    assert config_of(tmp_path / "runs") == config_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (write_gpt_oss, ()),
        (write_gpt_oss, ("--dequantize",)),
        (lambda root: write_nvfp4(root, "modelopt"), ()),
    ],
)
def test_fused_stacks_are_the_same_in_runs(tmp_path, command, monkeypatch, write, options):
    write(tmp_path)
    assert command("convert", tmp_path / "published", "-o", tmp_path / "whole", *options)[0] == 0
    use_runs(monkeypatch, 1)
    assert command("convert", tmp_path / "published", "-o", tmp_path / "runs", *options)[0] == 0
    assert as_bytes(stored(tmp_path / "runs")) == as_bytes(stored(tmp_path / "whole"))
    index = json.loads((tmp_path / "runs/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(
        t.nbytes for t in stored(tmp_path / "runs").values()
    )
    assert_same_weights(mx.load(tmp_path / "runs"), mx.load(tmp_path / "whole"))


def test_none_overrides_the_activation_format_of_a_recipe(pair, tmp_path, command):
    (tmp_path / "recipe.toml").write_text('experts = "fp8_b128"\nactivation_format = "mxint8"')
    run = ("run", pair / "published", "w5", "--recipe", tmp_path / "recipe.toml")
    assert "mxint8 activations" in command(*run, "--max-new-tokens", 1)[2]
    error = command(*run, "--max-new-tokens", 1, "--activation-format", "none")[2]
    assert "exact activations" in error
