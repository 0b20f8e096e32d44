"""GGUF files by their names on the Hub, through the real huggingface_hub and our own server."""

import itertools
import json
import shutil

import gguf
import pytest
import torch
from gguf_variants import TOKENIZER, rewrite
from huggingface_hub import ModelCard, constants
from tiny_models import assert_same_weights, blocky

import microscale as mx
from microscale.checkpoints import loading

NAME = "someone/model-GGUF"
SPLIT = "Q8_0/model-Q8_0-00001-of-00002.gguf"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A repository's folder, and its models by their tags. Each has weights of its own."""
    torch.manual_seed(0)
    folder, models = tmp_path_factory.mktemp("repository"), {}
    for tag in ("F16", "BF16", "UD-BF16", "Q8_0"):
        models[tag] = blocky("llama", num_hidden_layers=1)
        mx.save(models[tag], folder / f"model-{tag}.gguf", tokenizer=TOKENIZER)
    (folder / "Q8_0").mkdir()
    rewrite(folder / "model-Q8_0.gguf", folder / "Q8_0/model-Q8_0.gguf", split_max_tensors=6)
    (folder / "model-Q8_0.gguf").rename(folder / "mmproj-F16.gguf")
    return folder, models


def publish(hub, files, tmp_path, names=None, branch="main"):
    folder = shutil.copytree(files[0], tmp_path / "published" / branch)
    for path in folder.rglob("*.gguf") if names else ():
        if not path.name.startswith(names):
            path.unlink()
    hub.folders[NAME, branch] = folder
    return folder


def cached(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/snapshots/**/*.gguf")}


@pytest.mark.parametrize(
    ("ending", "tag", "count"),
    [
        ("/model-F16.gguf", "F16", 1),
        (":f16", "F16", 1),
        (":BF16", "BF16", 1),
        (":UD-BF16", "UD-BF16", 1),
        (":Q8_0", "Q8_0", 2),
        (f"/{SPLIT.replace('00001', '00002')}", "Q8_0", 2),
    ],
)
def test_a_file_or_a_tag_loads_and_is_cached(hub, files, tmp_path, monkeypatch, ending, tag, count):
    publish(hub, files, tmp_path)
    assert_same_weights(mx.load(NAME + ending), files[1][tag])
    assert len(cached(tmp_path)) == count
    hub.fault = lambda method, path: 503
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert_same_weights(mx.load(NAME + ending), files[1][tag])


@pytest.mark.parametrize("has_config", [False, True])
def test_a_repository_of_one_model_needs_no_tag(hub, files, tmp_path, monkeypatch, has_config):
    folder = publish(hub, files, tmp_path, ("model-Q8_0", "mmproj"))
    if has_config:
        (folder / "config.json").write_text("{}")
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert_same_weights(mx.load(NAME), files[1]["Q8_0"])


def test_a_cached_file_does_not_stand_in_for_its_repository(hub, files, tmp_path, monkeypatch):
    blocky("llama").save_pretrained(publish(hub, files, tmp_path))
    mx.load(f"{NAME}:F16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE is set"):
        mx.load(NAME)


def test_each_mistake_is_named(hub, files, tmp_path, monkeypatch, command):
    publish(hub, files, tmp_path)
    choices = f"{SPLIT}, model-BF16.gguf, model-F16.gguf, model-UD-BF16.gguf"
    for name, message in [
        (NAME, f"has 4 GGUF models; name one as {NAME}:TYPE or {NAME}/FILE, of {choices}"),
        (f"{NAME}:Q4_K_M", "has no GGUF models tagged Q4_K_M"),
        (f"{NAME}/other.gguf", "the Hub has no other.gguf"),
        ("someone/other:F16", "check its name"),
        ("someone/other/a.gguf", "check its name"),
    ]:
        status, _, err = command("run", name, "a")
        assert status == 1 and message in " ".join(err.split())
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        mx.load(f"{NAME}:F16", revision="v9")
    hub.token = "secret"
    with pytest.raises(FileNotFoundError, match="is gated"):
        mx.load(f"{NAME}:F16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for ending in (":F16", "/model-F16.gguf"):
        with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE is set"):
            mx.load(NAME + ending)
    assert not cached(tmp_path)


def test_a_mistyped_local_file_asks_no_server(hub, tmp_path):
    (tmp_path / "models/small").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="cannot find the model"):
        mx.load("models/small/a.gguf")
    assert not hub.requests


@pytest.mark.parametrize(
    ("more", "recipe", "message"),
    [
        ({"general.architecture": "mamba"}, None, "architecture 'mamba'"),
        ({"llama.attention.clamp_kqv": 8.0}, None, "sets llama.attention.clamp_kqv"),
        ({}, "mxfp4_moe", "has no fused experts"),
    ],
)
def test_a_refusal_needs_only_the_header(hub, files, tmp_path, more, recipe, message):
    folder, hub.token = publish(hub, files, tmp_path), "secret"
    rewrite(folder / "model-F16.gguf", folder / "odd.gguf", more=more)
    with pytest.raises(ValueError, match=message):
        mx.load(f"{NAME}/odd.gguf", recipe, token="secret")
    assert not cached(tmp_path)


def test_any_one_request_may_fail(hub, files, tmp_path, monkeypatch):
    publish(hub, files, tmp_path)
    mx.load(f"{NAME}:Q8_0")
    for moment in range(len(hub.requests)):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / str(moment)))
        steps = itertools.count(-moment)
        hub.fault = lambda method, path, steps=steps: 503 * (next(steps) == 0)
        assert_same_weights(mx.load(f"{NAME}:Q8_0"), files[1]["Q8_0"])


def test_the_commands_take_the_hubs_options(hub, files, tmp_path, command):
    publish(hub, files, tmp_path, ("model-F16",))
    publish(hub, files, tmp_path, ("model-Q8_0",), "v2")
    hub.token, flags = "secret", ["--revision", "v2", "--token", "secret", "--cache-dir", "other"]
    (tmp_path / "text").write_text("Some text to compare on. " * 5)
    for arguments in (
        ["run", NAME, "a", "--max-new-tokens", 1],
        ["quantize", f"{NAME}:Q8_0", "-o", "a", "--recipe", "mxfp4"],
        ["compare", NAME, f"{NAME}:F16", f"{NAME}/model-F16.gguf", "--text", "text"],
        ["inspect", f"{NAME}/{SPLIT}"],
        ["convert", NAME, "-o", "b"],
    ):
        status, _, err = command(*arguments, *flags)
        assert status == 0, err
    assert_same_weights(mx.load("b"), files[1]["Q8_0"])
    assert not (tmp_path / "cache").exists()


def test_a_recipe_is_planned_ahead_only_before_a_download(hub, tmp_path, monkeypatch):
    blocky("llama").save_pretrained(tmp_path / "published", max_shard_size="400kB")
    hub.folders["someone/model", "main"], plans = tmp_path / "published", []
    monkeypatch.setattr(loading, "make_plan", lambda *arguments: plans.append(arguments))
    for expected in (1, 1):
        mx.load("someone/model", "mxfp4")
        assert len(plans) == expected
    max(tmp_path.glob("cache/*/snapshots/*/*.safetensors")).unlink()
    mx.load("someone/model", "mxfp4")
    assert len(plans) == 2


def test_the_base_model_and_its_licence_are_passed_on(hub, files, tmp_path):
    folder = publish(hub, files, tmp_path)
    rewrite(folder / "model-F16.gguf", folder / "theirs.gguf", more={"general.license": "mit"})
    mx.save(mx.load(f"{NAME}/theirs.gguf", "mxfp4"), "ours.gguf")
    (commit,) = [path.name for path in tmp_path.glob("cache/*/snapshots/*")]
    fields = {key: field.contents() for key, field in gguf.GGUFReader("ours.gguf").fields.items()}
    assert fields[gguf.Keys.General.LICENSE] == "mit"
    assert fields[gguf.Keys.General.BASE_MODEL_VERSION.format(id=0)] == commit
    assert fields[gguf.Keys.General.BASE_MODEL_REPO_URL.format(id=0)].endswith(f".co/{NAME}")
    mx.save(mx.load("ours.gguf"), "folder")
    card = ModelCard.load(tmp_path / "folder/README.md")
    assert (card.data.base_model, card.data.license) == (NAME, "mit") and commit in str(card)


@pytest.mark.parametrize("verb", [["convert"], ["quantize", "--recipe", "mxfp4"]])
def test_a_tokenizer_that_gguf_cannot_hold_costs_no_download(hub, tmp_path, command, verb):
    folder = hub.folders["someone/model", "main"] = tmp_path / "published"
    blocky("llama").save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    usual = json.loads((folder / "tokenizer.json").read_text())
    odd = usual | {"pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(odd))
    status, _, err = command(*verb, "someone/model", "-o", "a.gguf")
    assert status == 1 and "GGUF cannot express the tokenizer" in err
    assert not any(path.endswith(".safetensors") for path in hub.requests)

    (folder / "tokenizer.json").write_text(json.dumps(usual))
    assert command(*verb, "someone/model", "-o", "a.gguf", "--cache-dir", "other")[0] == 0


def test_a_local_copy_of_a_repository_names_its_files(files):
    with pytest.raises(FileNotFoundError, match=r"name the file itself: .*model-BF16\.gguf"):
        mx.load(files[0])
