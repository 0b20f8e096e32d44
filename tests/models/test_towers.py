"""Vision-language models, against stock transformers on prompts with an image."""

import copy
import inspect
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
import zoo
from safetensors.torch import load_file, save_file
from tiny_models import values_of

import microscale as mx
from microscale import rollout

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about unpacked convolutions

TOWERS = ("visual", "vision", "projector")
GREEDY = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}


def picture(config):
    """The arguments that the model's processor would give for a prompt with one image."""
    torch.manual_seed(1)
    vision, kind = config.vision_config, config.model_type
    if kind == "llama4":
        count, image = 1, {"pixel_values": torch.randn(1, 3, 28, 28)}
    elif kind == "gemma4":
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        count, image = 4, {"pixel_values": torch.rand(1, 36, 48), "image_position_ids": places}
    else:
        shape = (3, vision.patch_size, vision.patch_size)
        pixels = torch.randn(16, getattr(vision, "temporal_patch_size", 1), *shape)
        pixels = pixels[:, 0] if kind == "kimi_k25" else pixels.flatten(1)
        count, image = 4, {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    ids = torch.tensor([[5, 6, *[config.image_token_id] * count, 7, 8]])
    if kind not in ("llama4", "kimi_k25"):
        image["mm_token_type_ids"] = (ids == config.image_token_id).int()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **image}


@torch.no_grad()
def rounded(stock, format, pattern):
    """Rounds the linear layers whose names have `pattern`."""
    stock = copy.deepcopy(stock)
    for name, module in stock.named_modules():
        if isinstance(module, torch.nn.Linear) and pattern in name:
            module.weight.copy_(mx.dequantize(mx.quantize(module.weight, format)))
    return stock


@torch.no_grad()
def assert_sees_alike(model, stock):
    inputs = picture(stock.config)
    expected = stock(**inputs).logits
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=1e-3, atol=1e-4)
    assert torch.equal(model.generate(**inputs, **GREEDY), stock.generate(**inputs, **GREEDY))
    other = inputs | {"pixel_values": inputs["pixel_values"].flip(-1)}
    assert not torch.allclose(model(**other).logits, expected, rtol=1e-3, atol=1e-4)


def saved(kind, folder):
    stock = zoo.build(kind)
    stock.save_pretrained(folder)
    return stock


@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe", "qwen3_vl_moe", "glm4v_moe", "kimi_k25", "llama4", "gemma4"]
)
def test_images_go_through_a_packed_model_and_its_saved_copy(kind, tmp_path):
    stock = saved(kind, tmp_path / "a")
    model = mx.load(tmp_path / "a", mx.Recipe(overrides={"*.o_proj": "mxfp4"}))
    language = "language_model."
    expected = copy.deepcopy(stock)
    for name, module in rounded(stock, "mxfp4", ".o_proj").named_modules():
        if language in name and name.endswith(".o_proj"):
            expected.set_submodule(name, module)
    assert_sees_alike(model, expected)
    mx.save(model, tmp_path / "b")
    assert_sees_alike(mx.load(tmp_path / "b"), expected)
    for packed in (mx.load(tmp_path / "a", "mxfp8_moe"), mx.quantize_model(stock, "mxfp8")):
        assert not any(word in name for name in values_of(packed)[1] for word in TOWERS)
        assert "unpacked towers" in mx.summary(packed)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_a_tower_is_packed_when_an_override_names_it(kind, tmp_path):
    stock = saved(kind, tmp_path / "a")
    model = mx.load(tmp_path / "a", mx.Recipe(overrides={"*.visual.blocks.*": "mxfp6"}))
    mx.save(model, tmp_path / "b")
    engine = rollout.Engine(tmp_path / "b", mx.Recipe(overrides={"*.o_proj": "mxint8"}))
    assert any(".visual." in name for name in values_of(engine.model)[1])
    for each in (model, mx.load(tmp_path / "b")):
        assert_sees_alike(each, rounded(stock, "mxfp6", ".visual.blocks."))


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen3_vl_moe"])
@pytest.mark.parametrize("from_policy", [False, True])
def test_a_rollout_sync_reaches_the_tower(kind, from_policy, tmp_path):
    stock, policy = saved(kind, tmp_path), zoo.build(kind, seed=1)
    recipe = mx.Recipe(overrides={"*.self_attn.*": "mxfp8"})
    engine = rollout.Engine(stock if from_policy else tmp_path, recipe)
    engine.update_weights(policy.named_parameters())
    assert_sees_alike(engine.model, rounded(policy, "mxfp8", ".self_attn."))
    partial = [pair for pair in policy.named_parameters() if "merger" not in pair[0]]
    with pytest.raises(ValueError, match=r"lack model\.visual\.merger"):
        engine.update_weights(partial)


def test_from_pretrained_packs_and_saves_the_whole_class(tmp_path):
    from microscale.hf import MicroscaleConfig

    stock = saved("qwen3_5_moe", tmp_path / "a")
    settings = MicroscaleConfig(mx.Recipe(overrides={"*.self_attn.*": "mxfp4"}))
    for auto in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        model = auto.from_pretrained(tmp_path / "a", quantization_config=settings)
        model.save_pretrained(tmp_path / "b")
        for each in (model, auto.from_pretrained(tmp_path / "b"), mx.load(tmp_path / "b")):
            assert_sees_alike(each, rounded(stock, "mxfp4", ".self_attn."))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, saved("qwen3_5_moe", folder)


def test_qwen3_5_is_still_its_text_class(qwen, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(qwen[0])
    recipe = mx.Recipe("mxfp4", overrides={"model.layers.1.self_attn.*": "mxfp8"})
    model, packed = mx.load(qwen[0], recipe), mx.quantize_model(copy.deepcopy(text), recipe)
    assert type(model) is type(text) and model.config.vocab_size == zoo.VOCABULARY
    assert torch.equal(zoo.logits(model), zoo.logits(packed))
    assert mx.generate(model, [[5, 6]], 3).token_ids == mx.generate(packed, [[5, 6]], 3).token_ids
    model.load_state_dict(packed.state_dict())
    rollout.Engine(qwen[0], recipe).update_weights(text.named_parameters())

    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    trained = peft.get_peft_model(packed, settings)
    trained.save_pretrained(tmp_path)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path)
    assert torch.equal(zoo.logits(adapted), zoo.logits(trained))
    inputs = picture(qwen[1].config)
    with adapted.disable_adapter():
        plain = adapted(**inputs).logits
    assert not torch.allclose(adapted(**inputs).logits, plain, atol=1e-3)


def test_a_qwen3_5_folder_without_its_tower_is_a_text_model(qwen, tmp_path):
    qwen[1].save_pretrained(tmp_path / "a")
    path = tmp_path / "a/model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if "visual" not in k}, path)
    mx.save(mx.load(tmp_path / "a"), tmp_path / "b")
    assert torch.equal(zoo.logits(mx.load(tmp_path / "b")), zoo.logits(qwen[1]))


@torch.no_grad()
def test_decoding_by_hand_keeps_the_positions_that_follow_an_image(qwen):
    inputs, steps = picture(qwen[1].config), []
    for model in (mx.load(qwen[0]), qwen[1]):
        output = model(**inputs, use_cache=True)
        name = "cache" if "cache" in output else "past_key_values"
        steps.append(model(torch.tensor([[9]]), **{name: copy.deepcopy(output[name])}).logits)
    torch.testing.assert_close(*steps)


def test_copies_of_qwen3_5_see_with_their_own_tower(qwen):
    model = mx.load(qwen[0])
    assert_sees_alike(model, qwen[1])
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for parameter in model.parameters():
        parameter.detach().zero_()
    for each in copies:
        assert_sees_alike(each, qwen[1])
        assert "pixel_values" in inspect.signature(each.forward).parameters


@pytest.mark.parametrize("kind", ["diffusion_gemma", "qwen3_omni_moe", "florence2"])
def test_other_multimodal_models_are_refused_from_their_config(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind) if kind == "florence2" else zoo.config(kind)
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{kind}, .*causal language model"):
        mx.load(tmp_path)


def test_text_training_of_qwen3_5_leaves_no_trainable_parameter_unused(qwen):
    def trainable(model):
        return {name for name, values in model.named_parameters() if values.requires_grad}

    models = mx.load(qwen[0]), transformers.AutoModelForCausalLM.from_pretrained(qwen[0])
    assert trainable(models[0]) == trainable(models[1])
    ours, stock = (
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) for model in models
    )
    assert trainable(ours) == trainable(stock)
    named = peft.get_peft_model(mx.load(qwen[0]), peft.LoraConfig(target_modules=".*qkv"))
    assert any(".visual." in name for name in trainable(named))


def test_qwen3_5_streams_its_weights_with_its_own_config(qwen):
    model, text = mx.load(qwen[0]), transformers.AutoModelForCausalLM.from_pretrained(qwen[0])
    expected = dict(rollout.quantize_weights(text.named_parameters(), text.config))
    with pytest.warns(match="model.visual are left out"):
        sent = dict(rollout.quantize_weights(model.named_parameters(), model.config))
    assert sent.keys() == expected.keys()
    with pytest.raises(ValueError, match="no place for"):
        list(rollout.quantize_weights([("model.other.weight", torch.ones(2))], model.config))


def test_qwen3_5_drops_no_image_without_a_word(qwen, tmp_path):
    model = mx.load(qwen[0])
    with pytest.raises(ValueError, match="given images"):
        model.base_model(**picture(qwen[1].config))
    with pytest.warns(match="loads as a text model"):
        model.save_pretrained(tmp_path)
    torch.testing.assert_close(zoo.logits(mx.load(tmp_path)), zoo.logits(model))


def test_qwen3_5_survives_the_mixed_precision_wrapper(qwen):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model = accelerator.prepare(mx.load(qwen[0]))
        assert "pixel_values" in inspect.signature(model.forward).parameters
        assert_sees_alike(accelerator.unwrap_model(model, keep_fp32_wrapper=False), qwen[1])
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_state_dict_with_gemmas_embeddings_in_floats_loads():
    older = mx.quantize_model(zoo.build("gemma3_text"), "mxfp4")
    model, expected = (
        mx.quantize_model(zoo.build("gemma3_text", seed), "mxfp4_dense") for seed in (1, 0)
    )
    with pytest.warns(match="embed_tokens.weight is rounded to mxint8"):
        model.load_state_dict(older.state_dict())
    assert torch.equal(zoo.logits(model), zoo.logits(expected))
