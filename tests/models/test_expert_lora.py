"""LoRA on packed experts, against peft's own code on a float twin that holds the same values."""

import contextlib
import copy
import functools
import json

import expert_models
import peft
import pytest
import torch
import transformers
from adapted_models import IDS, adapted, assert_generates_as
from safetensors.torch import load_file, save_file
from tiny_models import add_tokenizer, assert_same_logits, logits, tiny, twin

import microscale as mx
from microscale import rollout
from microscale.models.adapters import select_adapter, with_adapters
from microscale.models.host_experts import keep_on_host
from microscale.models.modules import PackedExperts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


@functools.cache
def _pair(architecture):
    torch.manual_seed(0)
    if architecture in ("qwen3_moe", "qwen2_moe", "mixtral", "granitemoe", "gpt_oss"):
        model = tiny(architecture)
        floats = twin(model, "mxfp4", "mxint8", "mxint8")
        return mx.quantize_model(model, "mxfp4_moe"), floats
    model = expert_models.build(architecture)
    floats = expert_models.twin(model)
    return mx.quantize_model(model, mx.Recipe(experts="mxfp6")), floats


def pair(architecture="qwen3_moe"):
    return copy.deepcopy(_pair(architecture))


def lora(targets=EXPERTS, modules=(), **settings):
    modules = modules if isinstance(modules, str) else list(modules)
    return peft.LoraConfig(
        **{"r": 2, "lora_alpha": 1} | settings, target_parameters=targets, target_modules=modules
    )


def gradients(model, ids):
    """The logits, and the gradients of the input, the adapters and the routers."""
    model.zero_grad()
    named = {
        name: values.requires_grad_()
        for name, values in model.named_parameters()
        if ".lora_" in name or ".router." in name or ".gate." in name
    }
    x = model.get_input_embeddings()(ids).detach().requires_grad_()
    out = model(inputs_embeds=x).logits
    out.log_softmax(-1)[..., 5].sum().backward()
    return {"logits": out, "input": x.grad} | {name: p.grad for name, p in named.items()}


@pytest.mark.parametrize(
    ("architecture", "configs"),
    [
        ("qwen3_moe", [lora(), lora(r=3, use_rslora=True, modules=["q_proj"])]),
        ("qwen2_moe", [lora(EXPERTS, "all-linear")]),
        ("mixtral", [lora(EXPERTS, r".*\.1\..*\.w[123]")]),
        ("granitemoe", [lora(EXPERTS[1:])]),
        ("gpt_oss", [lora(rank_pattern={"down_proj": 3})]),
        ("nemotron_h", [lora(["experts.up_proj", "experts.down_proj"])]),
        ("llama4_text", [lora()]),
        ("ergo", [lora()]),
        ("jetmoe", [lora(["input_linear.weight", "output_linear.weight"])]),
    ],
)
def test_outputs_and_gradients_are_those_of_the_twin(architecture, configs):
    ours, theirs = (adapted(model, *configs) for model in pair(architecture))
    for ids in (IDS, IDS[:1, :2]):  # Few rows gather their factors, and many are grouped.
        got, expected = gradients(ours, ids), gradients(theirs, ids)
        assert got.keys() == expected.keys()
        for name, values in expected.items():
            bound = 2e-4 * values.abs().max().item() + 1e-7
            torch.testing.assert_close(got[name], values, rtol=0, atol=bound, msg=name)
    assert_generates_as(ours, theirs)


@pytest.mark.parametrize(
    ("architecture", "config"), [("qwen2_moe", lora(EXPERTS, MLP)), ("gpt_oss", lora())]
)
def test_adapters_move_both_ways(architecture, config, tmp_path):
    for tuned, other in zip(pair(architecture), reversed(pair(architecture)), strict=True):
        tuned = adapted(tuned, config)
        tuned.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(
            copy.deepcopy(other), tmp_path / "0", strict_adapter_check="error"
        )
        assert_same_logits(loaded, tuned)
        other.load_adapter(tmp_path / "0")
        assert_same_logits(other, tuned)


def test_adapters_are_switched_and_unloaded():
    before = logits(pair()[0])
    ours, theirs = (adapted(model, lora(), lora(r=3)) for model in pair())
    for model in (ours, theirs):
        model.set_adapter("1")
    assert "experts have an adapter" in mx.summary(ours)
    assert_generates_as(ours, theirs)
    with ours.disable_adapter(), theirs.disable_adapter():
        assert torch.equal(logits(ours), before)
        assert "own forward" not in mx.summary(ours)
        assert_generates_as(ours, theirs)
    for model in (ours, theirs):
        model.delete_adapter("1")
    assert_same_logits(copy.deepcopy(ours), theirs)
    with pytest.raises(ValueError, match="mixed in a batch"):
        ours(IDS, adapter_names=["0", "__base__"])
    assert torch.equal(logits(ours.unload()), before)


def test_a_server_loads_adapters_with_and_without_experts(tmp_path):
    """An adapter whose experts were skipped in training still names them in target_modules."""
    tuned = list(map(adapted, pair("qwen2_moe"), [lora(EXPERTS, MLP), lora()]))
    for name, model in zip("ab", tuned, strict=True):
        model.save_pretrained(tmp_path / name)
    file = tmp_path / "a/0/adapter_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if ".experts." not in k}, file)
    file = file.with_name("adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_parameters": None}))
    for name, values in tuned[0].named_parameters():
        if ".experts." in name:
            values.data.zero_()

    served = with_adapters(pair("qwen2_moe")[0], [tmp_path / "a/0", tmp_path / "b/0"])
    for index, expected in enumerate(tuned):
        select_adapter(served, index)
        assert_generates_as(served, expected)
    alone = pair("qwen2_moe")[0]
    alone.load_adapter(tmp_path / "a/0")
    assert_same_logits(alone, tuned[0])
    engine = rollout.Engine(alone, "mxfp4_moe")
    engine.update_weights(alone.named_parameters())
    assert_same_logits(engine.model, tuned[0])


def test_a_rollout_engine_follows_the_adapters():
    policy = adapted(pair("gpt_oss")[0], lora(modules=["v_proj"]))
    engine = rollout.Engine(policy, "mxfp4_moe")
    for name, values in policy.named_parameters():
        if "lora_B" in name:
            values.data.neg_()
    sent = peft.get_peft_model_state_dict(policy, adapter_name="0")
    engine.update_weights(sent)
    assert_generates_as(engine.model, policy)
    assert engine.generate([[5, 6]], 2, stop_token_ids=[]).routed_experts[0].shape == (3, 2, 2)
    with pytest.raises(ValueError, match=r"lack.*experts"):
        engine.update_weights({k: v for k, v in sent.items() if ".experts." not in k})


def test_merging_and_saving_are_refused_with_nothing_changed(tmp_path):
    tuned = adapted(pair()[0], lora([*EXPERTS, "mlp.gate.weight"]))
    before = logits(tuned)
    for merge in (tuned.merge_and_unload, tuned.merge_adapter):
        with pytest.raises(RuntimeError, match="merge it into the original model"):
            merge()
    with pytest.raises(ValueError, match="remove adapters"):
        mx.save(tuned.get_base_model(), tmp_path / "out")
    assert torch.equal(logits(tuned), before)


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("qwen3_moe", lora(lora_dropout=0.1), "lora_dropout"),
        ("qwen3_moe", lora(init_lora_weights="olora"), "init_lora_weights"),
        ("gpt_oss", lora(["experts.gate_up_proj_bias"]), "another order"),
        ("dbrx", lora(["mlp.w1"]), "DBRX"),
    ],
)
def test_what_cannot_be_adapted_is_refused(architecture, config, message):
    with pytest.raises(ValueError, match=message):
        peft.get_peft_model(pair(architecture)[0], config)


@pytest.mark.parametrize(
    ("modules", "dropout", "remedy"),
    [
        (MLP, 0.1, "lora_dropout"),
        (r".*\.(gate|up|down)_proj", 0.1, "lora_dropout"),
        ("all-linear", 0, "target_parameters"),
    ],
)
def test_shared_experts_get_adapters_where_routed_ones_do_not(modules, dropout, remedy):
    with pytest.warns(UserWarning, match=f"get no adapter.*{remedy}"):
        tuned = peft.get_peft_model(pair("qwen2_moe")[0], lora(None, modules, lora_dropout=dropout))
    found = {name.partition(".mlp.")[2] for name in tuned.targeted_module_names if "_proj" in name}
    assert found - {""} == {f"shared_expert.{name}" for name in MLP}


@pytest.mark.parametrize("architecture", ["qwen2_moe", "mixtral", "granitemoe", "gpt_oss"])
@pytest.mark.parametrize("modules", [["q_proj", *MLP], r".*_proj"])
def test_an_adapter_that_skips_the_experts_moves_both_ways(architecture, modules, tmp_path):
    tuned = adapted(pair(architecture)[0], lora(None, modules, lora_dropout=0.1))
    tuned.save_pretrained(tmp_path)
    for base in pair(architecture):
        assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "0", "0"), tuned)


@contextlib.contextmanager
def stock_peft(monkeypatch):
    """peft without our wrapper makes the adapters that the first release's users have."""
    peft.get_peft_model(pair()[0], lora())  # This installs the wrapper.
    tuner = peft.tuners.tuners_utils.BaseTuner
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "inject_adapter", tuner.inject_adapter.__wrapped__)
        yield


@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen2_moe"])
def test_a_released_trainer_checkpoint_resumes(architecture, tmp_path, monkeypatch):
    def train(checkpoint):
        model = peft.get_peft_model(pair(architecture)[0], lora(None, "all-linear"))
        options = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path, remove_unused_columns=False, **options)
        data = [{"input_ids": IDS[0], "labels": IDS[0]}]
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model.eval()

    with stock_peft(monkeypatch):
        whole = train(None)
    assert_same_logits(train(str(tmp_path / "checkpoint-1")), whole)


def test_released_adapters_load_into_a_new_one_and_together(tmp_path, monkeypatch):
    with stock_peft(monkeypatch):
        old = adapted(pair()[0], lora(None, "all-linear"))
    new = peft.get_peft_model(pair()[0], lora(None, "all-linear"), "0")
    new.load_state_dict(old.state_dict())
    assert_same_logits(new, old)
    old.save_pretrained(tmp_path)
    served = with_adapters(pair()[0], [tmp_path / "0"] * 2)
    select_adapter(served, 1)
    assert_generates_as(served, old)


def test_experts_on_the_host_refuse_adapters(tmp_path):
    packed, floats = pair()
    for module in packed.modules():
        if isinstance(module, PackedExperts):
            keep_on_host(module)
    with pytest.raises(ValueError, match="without experts_device"):
        peft.get_peft_model(copy.deepcopy(packed), lora())
    adapted(floats, lora(modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="without experts_device"):
        peft.PeftModel.from_pretrained(packed, tmp_path / "0")


def trained_by_trl(model, config, folder, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    add_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="w2", pad_token="w0")
    arguments = trl.SFTConfig(
        folder, learning_rate=0.1, optim="sgd", use_cpu=True, save_strategy="no", **settings
    )
    data = datasets.Dataset.from_dict({"input_ids": IDS.tolist()})
    trainer = trl.SFTTrainer(
        model, arguments, None, data, None, tokenizer, peft_config=copy.deepcopy(config)
    )
    trainer.train()
    return trainer.model


@pytest.mark.parametrize("config", [lora(None, ["q_proj"]), lora(), lora(modules=["q_proj"])])
def test_sft_trainer(config, tmp_path):
    settings = {"max_steps": 2, "bf16": False, "gradient_checkpointing": True}
    results = [
        peft.get_peft_model_state_dict(trained_by_trl(model, config, tmp_path, **settings))
        for model in pair("granitemoe")
    ]
    assert all(values.any() for values in results[0].values())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("bf16", "is_patched"), [(False, False), (True, False), (True, True)])
def test_a_trained_model_decodes_natively(tmp_path, bf16, is_patched):
    packed, floats = pair("granitemoe")
    if is_patched:  # The user's own forward is then under the trainer's.
        packed.forward = functools.partial(packed.forward)
    model = trained_by_trl(packed, lora(None, ["q_proj"]), tmp_path, max_steps=1, bf16=bf16)
    assert ("decoder: lean" in mx.summary(model)) != is_patched
    if not is_patched:
        model.save_pretrained(tmp_path / "adapter")
        assert_generates_as(
            model.eval(), peft.PeftModel.from_pretrained(floats, tmp_path / "adapter")
        )


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [("llama4_text", EXPERTS), ("jetmoe", ["input_linear.weight", "output_linear.weight"])],
)
def test_adapters_add_no_layer_to_the_routed_experts(architecture, targets):
    models = pair(architecture)[0], adapted(pair(architecture)[0], lora(targets))
    plain, tuned = (mx.generate(m, [[5, 6, 7]], 1, routed_experts=True) for m in models)
    assert tuned.routed_experts[0].shape == plain.routed_experts[0].shape


def test_a_saved_adapter_may_reach_the_experts_by_target_modules_alone(tmp_path):
    packed, floats = pair()
    tuned = adapted(floats, lora(None, MLP))
    assert any(".experts." in name and "lora_A" in name for name in tuned.state_dict())
    tuned.save_pretrained(tmp_path)
    assert_same_logits(peft.PeftModel.from_pretrained(packed, tmp_path / "0"), tuned)
