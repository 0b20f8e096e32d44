"""Each source of stop tokens, through each way to get a model."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from tiny_models import blocky, trained_tokenizer

import microscale as mx
from microscale import rollout

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")

STOP = 441  # the first id after the trained tokenizer's


def parrot():
    """Repeats its prompt's last token for ever, so one prompt tells whether that token stops it."""
    model = blocky("llama", num_hidden_layers=1)
    for projection in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        torch.nn.init.zeros_(projection.weight)
    return model


def stops_of(model):
    prompts = [[5] * (1 + token % 2) + [token] for token in range(448)]
    is_engine = isinstance(model, rollout.Engine)
    answers = (
        model.generate(prompts, 2) if is_engine else mx.generate(model, prompts, 2)
    ).token_ids
    assert [answer[0] for answer in answers] == list(range(448))
    return {answer[0] for answer in answers if len(answer) == 1}


def write(folder, *added, eos=None):
    parrot().save_pretrained(folder)
    tokenizer = trained_tokenizer()
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.eos_token = eos or tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def reloaded(folder, name="saved"):
    mx.save(mx.load(folder, "mxint8"), folder.parent / name)
    shutil.rmtree(folder)
    return mx.load(folder.parent / name)


def orphaned(model, folder):
    shutil.rmtree(folder)
    return model


WAYS = {
    "load": lambda folder: orphaned(mx.load(folder, "mxint8"), folder),
    "from_pretrained": pretrained,
    "quantize_model": lambda f: orphaned(mx.quantize_model(pretrained(f), "mxint8"), f),
    "reloaded": reloaded,
    "engine": rollout.Engine,
    "engine of a policy": lambda folder: rollout.Engine(pretrained(folder)),
    "engine of an orphan": lambda folder: rollout.Engine(orphaned(mx.load(folder), folder)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_source_counts(way, tmp_path):
    folder = write(
        tmp_path / "model", "<done>", "<|im_end|>", "<|im_start|>", "<fin>", eos="<done>"
    )
    edit(folder / "generation_config.json", eos_token_id=[20, 21])
    edit(folder / "config.json", eos_token_id=[30, STOP + 3])  # 30 is an ordinary word
    assert stops_of(WAYS[way](folder)) == {2, 20, 21, STOP, STOP + 1, STOP + 3}  # 2 is </s>


@pytest.mark.parametrize("name", ["saved", "saved.gguf"])
def test_saving_leaves_generation_config_alone(name, tmp_path):
    model = reloaded(write(tmp_path / "model", "<done>", "<|eot_id|>", eos="<done>"), name)
    assert stops_of(model) == {2, STOP, STOP + 1}
    assert model.generation_config.eos_token_id == 2


@pytest.mark.parametrize(
    ("added", "stops"),
    [
        (["<|end|>", "<|return|>", "<|call|>"], {2, STOP + 1, STOP + 2}),
        (["<|end|>", "<|flush|>", "<|calls|>"], {2, STOP + 1, STOP + 2}),
        (["<|end|>", "<|user|>", "<|file_sep|>"], {2, STOP, STOP + 2}),
    ],
)
@pytest.mark.parametrize("name", ["saved", "saved.gguf"])
def test_harmonys_end_closes_only_a_message(added, stops, name, tmp_path):
    assert stops_of(reloaded(write(tmp_path / "model", *added), name)) == stops


def test_a_gguf_file_that_declares_harmonys_end(tmp_path):
    folder = write(tmp_path / "model", "<|end|>", "<|return|>", "<|call|>")
    edit(folder / "generation_config.json", eos_token_id=[2, 20])
    mx.save(mx.load(folder), path := tmp_path / "model.gguf")
    fields = gguf.GGUFReader(path, "r+").fields
    fields["tokenizer.ggml.eot_token_id"].parts[-1][0] = STOP
    fields["microscale.record"].parts[1][0] = ord("x")  # as if another program had written it
    assert stops_of(mx.load(path)) == {2, STOP + 1, STOP + 2}


def test_an_id_that_only_config_json_has_reaches_gguf(tmp_path):
    edit(write(tmp_path / "model") / "config.json", eos_token_id=30)
    edit(tmp_path / "model/generation_config.json", eos_token_id=None)
    assert stops_of(reloaded(tmp_path / "model", "saved.gguf")) == {2, 30}


def test_a_gguf_files_own_ids(tmp_path):
    model, path = parrot(), tmp_path / "model.gguf"
    model.generation_config.eos_token_id = [2, 20, 21]
    mx.save(model, path, tokenizer=trained_tokenizer())
    fields = gguf.GGUFReader(path, "r+").fields
    for key, token in (("eot", 30), ("eom", 31)):
        fields[f"tokenizer.ggml.{key}_token_id"].parts[-1][0] = token
    assert stops_of(mx.load(path)) == {2, 20, 21, 30, 31}


def test_a_nested_text_config(tmp_path):
    text = parrot().config.to_dict() | {"model_type": "gemma3_text", "eos_token_id": 30}
    text |= {"rope_parameters": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"num_hidden_layers": 1}, eos_token_id=[31]
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = 20
    for name, parameter in model.named_parameters():
        if "language_model" in name and ("o_proj" in name or "down_proj" in name):
            torch.nn.init.zeros_(parameter)
    model.save_pretrained(tmp_path)
    assert stops_of(pretrained(tmp_path)) == {20, 30, 31}


def test_an_older_tokenizers_files(tmp_path):
    parrot().save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text('{"a": 0, "<|endoftext|>": 20}')
    (tmp_path / "added_tokens.json").write_text('{"<done>": 30}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<done>"}}')
    assert stops_of(mx.load(tmp_path)) == {2, 20, 30}


def test_a_tokenizer_that_is_given():
    tokenizer = trained_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    assert stops_of(mx.quantize_model(parrot(), "mxint8", tokenizer=tokenizer)) == {2, STOP}


def test_a_tokenizer_that_reaches_the_hubs_cache_after_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    model = parrot()
    model.config.name_or_path = "someone/model"
    mx.quantize_model(model, "mxint8")
    write(repository / "snapshots" / ("a" * 40), "<|im_end|>")
    assert stops_of(model) == {2, STOP}


def test_a_program_can_still_replace_generation_configs_tokens(tmp_path):
    for model in (mx.load(write(tmp_path)), pretrained(tmp_path)):
        model.generation_config.eos_token_id = 20
        assert stops_of(model) == {20}


def test_loading_builds_no_tokenizer_and_survives_a_damaged_one(tmp_path, monkeypatch):
    write(tmp_path, "<|im_end|>")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    assert stops_of(mx.load(tmp_path)) == {2, STOP}
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.warns(UserWarning, match="cannot read the stop tokens"):
        assert stops_of(mx.load(tmp_path)) == {2}
