"""peft over a packed model, against peft over a float twin that holds the same values."""

import copy
import json
import re
import subprocess
import sys
import weakref

import peft
import pytest
import torch
from adapted_models import IDS, adapted, assert_generates_as
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_logits, logits, tiny, twin

import microscale as mx
from microscale.models.engine.binding import bind

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def pair(architecture="qwen3_moe"):
    """A packed model and its twin, the same on every call."""
    torch.manual_seed(0)
    model = tiny(architecture)
    floats = twin(model, "mxfp4", "mxint8", "mxint8")
    return mx.quantize_model(model, "mxfp4_moe"), floats


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | settings)


def trained(model, config):
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, config)
    optimizer = torch.optim.SGD([p for p in tuned.parameters() if p.requires_grad], lr=0.05)
    tuned(IDS, labels=IDS).loss.backward()
    optimizer.step()
    return tuned


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_moe", {"modules_to_save": ["lm_head"]}),
        ("qwen3_moe", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2_moe", {"modules_to_save": ["shared_expert", "k_proj"]}),
        ("granitemoe", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("granitemoe", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3_moe", {"trainable_token_indices": [4, 9]}),
        ("granitemoe", {"trainable_token_indices": [4, 9]}),
    ],
)
def test_packed_layers_train_as_float_ones_do(architecture, settings, tmp_path):
    packed, floats = pair(architecture)
    before = logits(packed)
    ours, theirs = trained(packed, lora(**settings)), trained(floats, lora(**settings))
    assert ours.get_nb_trainable_parameters()[0] == theirs.get_nb_trainable_parameters()[0]
    torch.testing.assert_close(logits(ours), logits(theirs), rtol=0, atol=1e-3)
    with ours.disable_adapter():
        assert torch.equal(logits(ours), before)

    for saved, base in zip((theirs, ours), pair(architecture), strict=True):
        saved.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(base, tmp_path)
        torch.testing.assert_close(logits(loaded), logits(theirs), rtol=0, atol=1e-3)


def test_a_second_adapter_gets_its_own_head():
    packed = pair()[0]
    tuned = peft.get_peft_model(packed, lora())
    tuned.add_adapter("other", lora(modules_to_save=["lm_head"]))
    head = packed.lm_head.modules_to_save["other"].weight
    assert not head.requires_grad
    tuned.set_adapter("other")
    assert head.requires_grad


@pytest.mark.parametrize(
    "settings",
    [
        {"target_parameters": ["mlp.gate.weight", "v_proj.weight"]},
        {"modules_to_save": ["experts"]},
        {"modules_to_save": ["mlp"]},
    ],
)
def test_what_cannot_be_trained_is_refused(settings):
    with pytest.raises(ValueError, match=r"packed.*leave those weights unpacked"):
        peft.get_peft_model(pair()[0], lora(**settings))


def test_unpacked_experts_take_adapters_beside_packed_layers():
    model = tiny("qwen3_moe")
    floats = twin(model, None, "mxint8")
    mx.quantize_model(model, mx.Recipe(experts=None, linear="mxint8"))
    assert_same_logits(*(trained(m, lora(target_parameters=EXPERTS)) for m in (model, floats)))


def test_an_adapters_expert_tensors_are_not_skipped(tmp_path):
    packed, floats = pair()
    trained(floats, lora(target_parameters=EXPERTS)).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_parameters": None}))
    with pytest.raises(ValueError, match=r"experts.*cannot take one"):
        peft.PeftModel.from_pretrained(packed, tmp_path)
    with pytest.raises(ValueError, match=r"experts.*cannot take one"):
        pair()[0].load_adapter(tmp_path)


@pytest.mark.filterwarnings("ignore:the adapter's targets")
@pytest.mark.parametrize("is_trainable", [False, True])
def test_an_adapter_that_names_experts_but_has_no_tensors_for_them(tmp_path, is_trainable):
    """Users have such adapters, from "all-linear" over packed experts."""
    packed = pair()[0]
    tuned = trained(copy.deepcopy(packed), lora(target_modules=["q_proj", "gate"]))
    tuned.save_pretrained(tmp_path)
    file, names = tmp_path / "adapter_config.json", ["gate_up_proj", "down_proj"]
    settings = json.loads(file.read_text())
    settings["target_parameters"] += names
    file.write_text(json.dumps(settings))
    loaded = peft.PeftModel.from_pretrained(
        copy.deepcopy(packed), tmp_path, is_trainable=is_trainable
    )
    assert_same_logits(loaded, tuned)
    packed.load_adapter(tmp_path, is_trainable=is_trainable)
    assert_same_logits(packed, tuned)


def test_broad_targets_with_dropout_train_the_rest_and_say_so(tmp_path):
    packed, targets = pair()[0], ["q_proj", "gate_proj", "up_proj", "down_proj"]
    with pytest.warns(UserWarning, match="these get no adapter.*lora_dropout"):
        tuned = trained(packed, lora(target_modules=targets, lora_dropout=0.1)).eval()
    tuned.save_pretrained(tmp_path)
    for base in pair():
        assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), tuned)


def test_peft_may_be_imported_after_packing():
    code = """
import sys, torch, microscale as mx
layers = [torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)]
model = mx.quantize_model(torch.nn.Sequential(*layers), "mxfp4")
assert "peft" not in sys.modules
import peft
peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["1"]))
assert model[1].weight.requires_grad
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("saved", ["lm_head", "mlp"])
def test_an_adapter_whose_saved_modules_are_packed(tmp_path, saved):
    """Users have such adapters. Their LoRA tensors are trained, and those modules are not."""
    tuned = trained(pair()[0], lora())
    tuned.save_pretrained(tmp_path)
    copies = {k: v.clone() for k, v in tuned.state_dict().items() if f".{saved}." in k}
    file = tmp_path / "adapter_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items()} | copies, file)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": [saved]}))
    assert_same_logits(peft.PeftModel.from_pretrained(pair()[0], tmp_path), tuned)


@pytest.mark.parametrize(
    ("configs", "own_forward"),
    [
        ([lora(target_modules="all-linear", use_rslora=True, lora_dropout=0.5)], None),
        (
            [lora(lora_bias=True), lora(r=3, lora_alpha=1, target_modules=["q_proj", "up_proj"])],
            None,
        ),
        ([lora(modules_to_save=["embed_tokens", "lm_head", "mlp"])], None),
        ([lora(target_modules=["embed_tokens", "k_proj"])], "embed_tokens"),
        ([lora(use_dora=True)], "layers.*.self_attn.q_proj"),
    ],
)
def test_generate_binds_adapters(configs, own_forward):
    model = tiny("qwen2")
    floats = twin(model, linear="mxfp6")
    # peft cannot put DoRA on a packed layer.
    model = copy.deepcopy(floats) if configs[0].use_dora else mx.quantize_model(model, "mxfp6")
    ours, theirs = adapted(model, *configs), adapted(floats, *configs)
    decoder = mx.summary(ours).splitlines()[-1]
    assert decoder.startswith("decoder: lean")
    assert re.findall(r"(\S+) runs its own", decoder) == [own_forward] * bool(own_forward)
    assert_generates_as(ours, theirs)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert_generates_as(ours, theirs)


def test_generate_follows_merged_and_inactive_adapters():
    tuned = adapted(tiny("qwen2"), lora(), lora(target_modules=["q_proj", "down_proj"]))
    tuned.set_adapter("1")
    expected = copy.deepcopy(tuned)
    for step in (tuned.eval, tuned.merge_adapter):
        step()
        assert bind(tuned).program and "own forward" not in bind(tuned).description
        assert_generates_as(tuned, expected)
    with tuned.disable_adapter(), expected.disable_adapter():
        assert_generates_as(tuned, expected)


def test_virtual_tokens_are_refused_by_generate():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="virtual tokens"):
        mx.generate(peft.get_peft_model(pair()[0], config), [[5, 6]], 2)


def test_a_packed_model_is_freed_without_the_collector():
    experts = weakref.ref(pair()[0].model.layers[0].mlp.experts)
    assert experts() is None
