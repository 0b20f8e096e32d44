"""Our folders in stock transformers and the compressed-tensors package, and microscale.hf."""

import copy
import json
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from published import write_nvfp4
from safetensors.torch import load_file, save_file
from tiny_models import (
    assert_same_weights,
    blocky,
    logits,
    sentencepiece_tokenizer,
    trained_tokenizer,
    twin,
    values_of,
)
from transformers.distributed import DistributedConfig
from transformers.quantizers import AutoHfQuantizer

import microscale as mx
import microscale.hf
from microscale.transformers_private import ignorable_keys

STOCK = """
import json, sys, torch, transformers
results = {}
for folder in sys.argv[2:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            results[folder] = model(torch.arange(3, 25).view(2, 11)).logits
    except Exception as error:
        results[folder] = repr(error)
assert "microscale" not in sys.modules
torch.save(results, sys.argv[1])
"""
SIZES = {
    "phimoe": {"intermediate_size": 256, "num_local_experts": 4},
    "llama4_text": {"head_dim": 32, "intermediate_size_mlp": 64, "num_local_experts": 4},
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "head_dim": 32, "n_routed_experts": 4}
    | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64},
}
CASES = [
    ("llama", mx.Recipe(None, "mxfp4")),
    ("llama", mx.Recipe(None, "mxfp6", "mxint8")),
    ("qwen2", mx.Recipe(None, "mxfp8")),
    ("qwen3", mx.Recipe(None, "nvfp4")),
    ("qwen3", mx.Recipe(None, "mxfp4", overrides={"*.v_proj": "mxint8", "*.0.*.q_proj": None})),
    ("mixtral", mx.Recipe("mxfp4", "mxint8", "mxint8")),
    ("qwen3_moe", mx.Recipe("mxfp6", "mxint8", "mxint8")),
    ("qwen2_moe", mx.Recipe("mxfp4", "mxfp4")),
    ("olmoe", mx.Recipe("mxfp4")),
    ("olmoe", mx.Recipe("mxint8", "mxint8")),
    ("granitemoe", mx.Recipe(None, "mxfp4")),
    ("gpt_oss", mx.Recipe(None, "mxint8")),
    ("gpt_oss", mx.Recipe("mxfp4")),
    ("nemotron_h", mx.Recipe(None, "mxfp4")),
    ("llama4_text", mx.Recipe("mxfp4", "mxint8")),
    ("mixtral", mx.Recipe("int4_g32", "mxint8", scale_rule="rceil")),
    ("olmoe", mx.Recipe("mxfp4", "fp8_b128", scale_rule="rceil", overrides={"*.o_proj": "mxfp4"})),
    # Stock transformers would misread the rest.
    ("phimoe", mx.Recipe("fp8_b128")),
    ("llama4_text", mx.Recipe(None, "mxfp4")),
    ("granitemoe", mx.Recipe("mxfp4", "mxint8", "mxint8")),
    ("olmoe", mx.Recipe(None, "mxfp4")),
    ("mixtral", mx.Recipe("nvfp4")),
    ("mixtral", mx.Recipe("mxfp8")),
    ("mixtral", mx.Recipe("mxfp4", overrides={"*.1.*.down_proj": "mxfp6"})),
    ("mixtral", mx.Recipe("mxfp4", overrides={"*.1.*": None})),
    ("gpt_oss", mx.Recipe("mxfp4", "mxint8")),
    ("llama", mx.Recipe(None, "mxfp8_e5m2")),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each case: its folder, the model, whether saving warned, and stock's logits or error."""
    root, cases = tmp_path_factory.mktemp("saved"), []
    torch.manual_seed(0)
    for index, (architecture, recipe) in enumerate(CASES):
        sizes = SIZES.get(architecture, {})
        with warnings.catch_warnings(action="ignore"):  # of Llama 4's float experts
            model = mx.quantize_model(blocky(architecture, **sizes).bfloat16(), recipe)
        with warnings.catch_warnings(record=True, action="always") as caught:
            mx.save(model, root / str(index))
        warned = any("stock transformers" in str(warning.message) for warning in caught)
        cases.append((root / str(index), model, warned))
    folders = [str(case[0]) for case in cases]
    subprocess.run([sys.executable, "-c", STOCK, root / "stock.pt", *folders], check=True)
    stock = torch.load(root / "stock.pt")
    return [(*case, stock[str(case[0])]) for case in cases]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_stock_transformers_is_right_or_says_what_to_do(saved, case, command):
    folder, model, warned, stock = saved[case]
    plain = folder.with_suffix(".plain")
    assert command("convert", folder, "-o", plain, "--dequantize")[0] == 0
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(plain))
    if "nvfp4" in values_of(model)[1].values():  # the package rounds these to bfloat16 twice
        is_right = not isinstance(stock, str) and (stock - expected).abs().max() < 0.1
    else:
        is_right = not isinstance(stock, str) and torch.equal(stock, expected)
    assert is_right != warned, stock
    assert is_right or (isinstance(stock, str) and "import microscale.hf" in stock)
    verdicts = json.loads(command("inspect", folder, "--json")[1])["engines"]
    assert verdicts["transformers"]["reads"] == is_right


@pytest.mark.parametrize("case", range(len(CASES)))
def test_from_pretrained_reads_everything_after_the_import(saved, case):
    folder, model, *_ = saved[case]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same_weights(loaded, model)
    assert torch.equal(logits(loaded), logits(mx.load(folder))) and not loaded.training


@pytest.mark.filterwarnings("ignore:stock transformers")
@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss"])
def test_quantizing_while_loading(tmp_path, architecture):
    original = blocky(architecture)
    original.save_pretrained(tmp_path / "original", max_shard_size="200kB")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "original",
        quantization_config=microscale.hf.MicroscaleConfig("mxfp4_moe"),
        device_map="auto",
    )
    expected = twin(original, "mxfp4", "mxint8", "mxint8")
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=1e-4)
    prompt = torch.tensor([[5, 6, 7]])
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (model, expected)))
    trained_tokenizer().save_pretrained(tmp_path / "original")
    sentencepiece_tokenizer().save_pretrained(tmp_path / "packed")
    copy.deepcopy(model).save_pretrained(tmp_path / "packed")
    assert "<0x41>" in (tmp_path / "packed/tokenizer.json").read_text()
    assert_same_weights(mx.load(tmp_path / "packed"), model)


def test_from_pretrained_leaves_the_model_intact(tmp_path, monkeypatch):
    """transformers allocates and reports nothing, and no hook of ours stays on the model."""
    mx.save(mx.quantize_model(blocky("llama", tie_word_embeddings=True), "mxfp4"), tmp_path)
    load_weights, seen = microscale.hf.load_weights, []

    def watch(source, *arguments):
        seen.extend(parameter.is_meta for parameter in source.skeleton.parameters())
        return load_weights(source, *arguments)

    monkeypatch.setattr(microscale.hf, "load_weights", watch)
    auto = transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(tmp_path, output_loading_info=True, use_kernels=True)
    assert seen and all(seen) and not any(report.values())
    assert model.state_dict().keys() == mx.load(tmp_path).state_dict().keys()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not ignorable_keys(model) and "set_use_kernels" not in vars(model)


def test_a_model_is_not_sharded_by_transformers():
    model = blocky("llama")
    model.config.distributed_config = DistributedConfig()
    quantizer = AutoHfQuantizer.from_config(microscale.hf.MicroscaleConfig("mxfp4"))
    with pytest.raises(ValueError, match="distributed_config"):
        quantizer.preprocess_model(model)


def test_from_pretrained_names_a_missing_tensor(tmp_path):
    mx.save(mx.quantize_model(blocky("llama"), "mxfp4"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(
        {key: value.clone() for key, value in tensors.items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6", "mxfp8", "nvfp4", "mxint8"])
def test_the_package_decodes_each_expert(tmp_path, format):
    model = mx.quantize_model(blocky("granitemoe"), mx.Recipe(format))
    with pytest.warns(match="leaves this architecture's quantized experts random"):
        mx.save(model, tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(settings).config_groups.values()
    prefix = "model.layers.1.block_sparse_moe.experts.3.up_proj."
    tensors = load_file(tmp_path / "model.safetensors")
    parts = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
    theirs = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)
    ours = values_of(model)[0]["model.layers.1.block_sparse_moe.experts.gate_up_proj"][3, 64:]
    tolerance = 2**-7 if format == "nvfp4" else 0
    torch.testing.assert_close(theirs["weight"].float(), ours, rtol=tolerance, atol=0)


@pytest.mark.parametrize("preset", ["MXFP4", "MXFP6A16", "MXFP8", "NVFP4", "NVFP4A16"])
def test_what_the_package_writes_loads_packed(tmp_path, preset):
    model = blocky("llama").bfloat16()
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            arguments, whole = module.quantization_scheme.weights, None
            groups = module.weight.data.unflatten(-1, (-1, arguments.group_size))
            if hasattr(module, "weight_global_scale"):
                whole = module.weight_global_scale.data = generate_gparam(*groups.aminmax())
            scales, _ = calculate_qparams(*groups.aminmax(dim=-1), arguments, whole)
            module.weight_scale.data = scales.to(module.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    with warnings.catch_warnings(record=True, action="always") as caught:
        values, formats = values_of(mx.load(tmp_path))
    for words in ("left out", "input_activations"):
        assert any(words in str(w.message) for w in caught) == (preset == "NVFP4")
    assert len(formats) == 14 and {f[:5] for f in formats.values()} == {preset[:5].lower()}
    for name in formats:
        theirs = model.get_parameter(name).float()
        torch.testing.assert_close(values[name], theirs, rtol=2**-7 * ("NV" in preset), atol=0)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("weights", "activations", "preset"),
    [("mxfp4", "mxfp4", "MXFP4"), ("mxfp8", "mxfp8", "MXFP8"), ("mxfp6", "mxfp8", "MXFP6A8")],
)
def test_input_activations_are_the_packages_own(tmp_path, weights, activations, preset):
    model = mx.quantize_model(blocky("llama"), weights, activation_format=activations)
    mx.save(model, tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    (ours,) = QuantizationConfig.model_validate(settings_of(tmp_path)).config_groups.values()
    (theirs,) = QuantizationConfig(config_groups={preset: ["Linear"]}).config_groups.values()
    unused = {"zp_dtype"}  # symmetric formats have no zero point
    assert ours.input_activations.model_dump(exclude=unused) == theirs.input_activations.model_dump(
        exclude=unused
    )

    group = json.loads(json.dumps(theirs.model_dump())) | {"format": ours.format}
    settings["quantization_config"]["config_groups"] = {"group_0": group}
    del settings["quantization_config"]["microscale"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert torch.equal(logits(mx.load(tmp_path)), logits(model))
    for module in model.modules():
        vars(module)["activation_format"] = None
    assert torch.equal(logits(mx.load(tmp_path, activation_format="none")), logits(model))


@pytest.mark.filterwarnings("ignore:stock transformers")
@pytest.mark.parametrize("architecture", ["qwen3_moe", "granitemoe"])
def test_sglang_gets_the_keys_that_it_loads_or_an_error(tmp_path, command, architecture):
    """Its Qwen3-MoE loader skips `weight_packed`, and its GraniteMoE loader needs that."""
    model = mx.quantize_model(blocky(architecture), "mxfp4")
    for target in ("vllm", "sglang"):
        mx.save(model, tmp_path / target, target=target)
        keys = load_file(tmp_path / target / "model.safetensors").keys()
        is_plain = (architecture, target) == ("qwen3_moe", "sglang")
        assert sum(".experts." in key and key.endswith(".weight") for key in keys) == 24 * is_plain
        is_read = is_plain or architecture == "granitemoe"
        assert ("linear_fp8_config" in settings_of(tmp_path / target)) != is_read
        verdicts = json.loads(command("inspect", tmp_path / target, "--json")[1])["engines"]
        assert (verdicts["SGLang"]["reads"], verdicts["vLLM"]["reads"]) == (is_read, not is_plain)
        assert ("0.36 has loaded" in verdicts["vLLM"]["note"]) != is_plain
        assert verdicts["vLLM with our plug-in"]["reads"]
        assert_same_weights(mx.load(tmp_path / target), model)


def test_unshared_nvfp4_scales_are_not_passed_on_to_engines_that_fuse(tmp_path, command):
    write_nvfp4(tmp_path, "compressed-tensors")
    verdicts = json.loads(command("inspect", tmp_path / "published", "--json")[1])["engines"]
    assert verdicts["vLLM"]["reads"] is False
    status, out, err = command("convert", tmp_path / "published", "-o", tmp_path / "a")
    assert status == 0 and "layout: microscale" in out and "another NVFP4 global scale" in err
