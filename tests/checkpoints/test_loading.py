import json
import warnings
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import ARCHITECTURES, MOE, assert_same_logits, logits, tiny

import microscale as mx
from microscale.checkpoints import transforms


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_load_equals_from_pretrained(tmp_path, architecture):
    model = tiny(architecture).bfloat16()
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(tmp_path, max_shard_size="300kB")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = mx.load(tmp_path)
    assert type(plain) is type(stock) and not plain.training
    assert plain.generation_config.eos_token_id == [2, 9]
    assert torch.equal(logits(plain), logits(stock))

    recipe = "mxfp4_moe" if architecture in MOE else mx.Recipe(None, "mxfp4", "mxint8")
    packed = mx.load(str(tmp_path), recipe, activation_format="mxint8")
    assert torch.equal(
        logits(packed), logits(mx.quantize_model(stock, recipe, activation_format="mxint8"))
    )


@pytest.fixture
def folder(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    return tmp_path


def test_weights_are_quantized_from_the_files_own_precision(folder):
    narrow, wide = (mx.load(folder, "mxfp8_moe", dtype=dtype) for dtype in (torch.bfloat16, None))
    assert logits(narrow).dtype == torch.bfloat16
    expected = wide.state_dict()
    assert all(torch.equal(v, expected[k]) for k, v in narrow.state_dict().items() if "codes" in k)


def test_originals_are_dropped_as_they_are_packed(folder, monkeypatch):
    seen = []

    def watch(values, *arguments):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(values))
        return mx.quantize(values, *arguments)

    monkeypatch.setattr(transforms, "quantize", watch)
    mx.load(folder, "mxfp4_moe")
    assert len(seen) == 14


def test_files_saved_on_windows(tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path, max_shard_size="300kB")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_logits(mx.load(tmp_path), model)


def test_float64_is_not_quantized(tmp_path):
    tiny("llama").double().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is float64"):
        mx.load(tmp_path, "mxfp4")


def test_a_file_cut_short(folder):
    path = folder / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[:-1000])
    sizes = f"{len(whole) - 1000:,} bytes of {len(whole):,}"
    with pytest.raises(ValueError, match=f"model.safetensors is cut short: it has {sizes}"):
        mx.load(folder)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"", "cut short"),
        ("model.safetensors", b"\xff" * 64, "is damaged"),
        ("config.json", b'{"model_type": "llama", "hidden_act": "x"}', "cannot build"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b'{"model_type": "novel"}', "'novel', which transformers does not know"),
        ("config.json", b'{"model_type": "t5"}', "not a causal language model"),
        (
            "config.json",
            b'{"model_type": "llama", "quantization_config": {"a": 1}}',
            "quantized already",
        ),
        ("config.json", b'{"model_type": "llama", "num_hidden_layers": 1000000000}', "claims"),
        ("generation_config.json", b"[", "generation_config.json is not valid JSON"),
    ],
)
def test_damaged_files(folder, name, contents, message):
    (folder / name).write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        mx.load(folder, "mxfp4")


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: (t.pop("model.norm.weight"), t.pop("lm_head.weight")),
            "lacks lm_head.weight, model.norm.weight",
        ),
        (
            lambda t: t.pop(EXPERT.format(3)),
            r"parts of model\.layers\.1\.mlp\.experts\.gate_up_proj",
        ),
        (
            lambda t: t.update({EXPERT.format(12): t.pop(EXPERT.format(3))}),
            r"parts of model\.layers\.1",
        ),
        (lambda t: t.update(stray=torch.ones(1)), "holds stray"),
        (lambda t: t.update({"model.norm.weight": torch.ones(5)}), r"shape \[5\].*\[96\]"),
        (lambda t: t.update({"model.norm.weight": torch.ones(96).char()}), "is torch.int8"),
        (lambda t: t[EXPERT.format(0)].fill_(torch.inf), "gate_up_proj holds a NaN or an infinity"),
    ],
)
def test_wrong_tensors(folder, change, message):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        mx.load(folder, "mxfp4")


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_counts_though_the_configuration_ties_it(tmp_path, differs):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path / "a")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tensors["lm_head.weight"] += differs * torch.randn(131, 96)
    save_file(tensors, tmp_path / "a/model.safetensors")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    with pytest.warns(match="left untied") if differs else warnings.catch_warnings(action="error"):
        loaded = mx.load(tmp_path / "a")
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) != differs
    assert_same_logits(loaded, stock)
    mx.save(loaded, tmp_path / "b")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "b"), stock)


def test_a_tensor_in_two_shards_and_weights_under_another_name(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shared = {key: tensor.clone() for key, tensor in (load_file(first) | load_file(second)).items()}
    save_file(shared, second)
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "own.safetensors.index.json")
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["transformers_weights"] = "own.safetensors.index.json"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert_same_logits(mx.load(tmp_path), model)
    save_file({key: tensor + 1 for key, tensor in shared.items()}, second)
    with pytest.raises(ValueError, match="repeats"):
        mx.load(tmp_path)


def test_missing_and_misplaced_shards(tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="100kB")
    first, second, third, *_ = sorted(tmp_path.glob("*.safetensors"))
    third.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match=f"{third.name} repeats"):
        mx.load(tmp_path)
    first.unlink(), second.unlink()
    with pytest.raises(FileNotFoundError, match=f"{first.name}, {second.name}"):
        mx.load(tmp_path)
    index = {"weight_map": {"a": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="outside its folder"):
        mx.load(tmp_path)


def test_bad_arguments(folder):
    for name in (folder / "absent", str(folder / "absent")):
        with pytest.raises(FileNotFoundError, match="cannot find the model"):
            mx.load(name)
    with pytest.raises(ValueError, match="device is 'cuda:99'"):
        mx.load(folder, device="cuda:99")
    with pytest.raises(ValueError, match="give a recipe"):
        mx.load(folder, activation_format="mxint8")


def test_a_configuration_cannot_ask_for_code_from_the_hub(folder):
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"attn_implementation": "someone/kernel", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text("raise SystemExit('the model ran its own code')")
    assert mx.load(folder).config._attn_implementation == "sdpa"


def test_an_empty_generation_config_and_cached_rotary_tables(folder):
    expected = mx.load(folder)
    (folder / "generation_config.json").write_text("")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.rotary_emb.cos_cached"] = torch.ones(4)
    save_file(tensors, folder / "model.safetensors")
    assert_same_logits(mx.load(folder), expected)
