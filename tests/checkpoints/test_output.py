"""Output appears whole or not at all, and destroys nothing."""

import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import (
    SAMPLE_TEXT,
    assert_same_weights,
    blocky,
    sentencepiece_tokenizer,
    trained_tokenizer,
)

import microscale as mx
from microscale.checkpoints import raw_files
from microscale.checkpoints.folders.shards import ShardWriter
from microscale.checkpoints.gguf.writing import TensorWriter
from microscale.checkpoints.loading import load_weights, open_checkpoint
from microscale.checkpoints.output import new_folder


@pytest.fixture
def small():
    return mx.quantize_model(blocky("llama"), "mxfp4")


@pytest.fixture
def original(tmp_path, monkeypatch):
    """A float32 model in the folder "m", which is in both the working and the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    mx.save(blocky("llama"), "m", tokenizer=trained_tokenizer())
    return tmp_path / "m"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_nothing_is_replaced_without_force(tmp_path, small, name):
    tokenizer, other = trained_tokenizer(), mx.quantize_model(blocky("llama"), "mxfp6")
    mx.save(small, tmp_path / name, tokenizer=tokenizer)
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="--force"):
        mx.save(other, tmp_path / name, tokenizer=tokenizer)
    assert snapshot(tmp_path) == before
    mx.save(other, tmp_path / name, tokenizer=tokenizer, force=True)
    assert_same_weights(mx.load(tmp_path / name), other)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_force_takes_the_old_shards_and_leaves_other_files(tmp_path, small):
    blocky("llama").save_pretrained(tmp_path, max_shard_size="100kB")
    mine = {"notes.txt", "token_counts.json", "vocab.py", "classifier.model"}
    for name in mine:
        (tmp_path / name).write_text("mine")
    mx.save(small, tmp_path, tokenizer=trained_tokenizer(), force=True)
    names = {"config.json", "generation_config.json", "model.safetensors", *mine}
    names |= {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert {path.name for path in tmp_path.iterdir()} == names | {"README.md"}
    assert_same_weights(mx.load(tmp_path), small)


@pytest.mark.parametrize("name", ["out", "out.gguf"])
def test_a_full_disk_leaves_the_old_model(tmp_path, small, name):
    tokenizer = trained_tokenizer()
    mx.save(small, tmp_path / name, tokenizer=tokenizer)
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write .*{name} .*has room"):
            mx.save(blocky("llama"), tmp_path / name, tokenizer=tokenizer, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


KILLED_WRITER = """
import os, pathlib, sys
from microscale.checkpoints.output import new_folder
with new_folder(pathlib.Path(sys.argv[1]), False, []) as draft:
    (draft / "config.json").write_text("{}")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_writer_leaves_no_model_and_the_next_cleans_up(tmp_path, small):
    command, pipe = [sys.executable, "-c", KILLED_WRITER, tmp_path / "out"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as writer:
        writer.stdout.readline()
        with pytest.raises(FileExistsError, match="another process is writing"):
            mx.save(small, tmp_path / "out")
        writer.kill()
    assert not (tmp_path / "out").exists()
    with warnings.catch_warnings(action="error"):
        mx.save(small, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


# ---- Replacing a model

OLD = {"config.json": "old", "a.safetensors": "old", "gone.safetensors": "old", "sub/t": "old"}
NEW = {"config.json": "new", "a.safetensors": "new", "b.safetensors": "new", "sub/t": "new"}
MINE = {"notes.txt": "mine"}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def seen_in(folder):
    """What a reader finds, who follows links and skips hidden folders."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {n: p.read_bytes() for n, p in files.items() if p.is_file() and not n.startswith(".")}


def as_bytes(files):
    return {name: text.encode() for name, text in (files | MINE).items()}


def replace_model(folder):
    with new_folder(folder, True, ["config.json", "*.safetensors", "sub/*"]) as draft:
        fill(draft, NEW)


@contextlib.contextmanager
def after_each_change(action):
    """Calls `action` whenever a name in the file system has been made, moved or removed."""
    is_inside = False

    def watched(function):
        def call(*arguments, **options):
            nonlocal is_inside
            function(*arguments, **options)
            if not is_inside:
                is_inside = True
                try:
                    action()
                finally:
                    is_inside = False

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "symlink", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def test_a_kill_at_any_moment_leaves_one_whole_model(tmp_path):
    fill(tmp_path / "m", OLD | MINE)
    (tmp_path / "m/a.safetensors").rename(tmp_path / "blob")
    (tmp_path / "m/a.safetensors").symlink_to("../blob")  # as in the Hub's cache
    frozen = []

    def freeze():
        frozen.append(tmp_path / str(len(frozen)) / "m")
        shutil.copytree(tmp_path / "m", frozen[-1], symlinks=True)
        shutil.copy(tmp_path / "blob", frozen[-1].parent)

    with after_each_change(freeze):
        replace_model(tmp_path / "m")
    states = [seen_in(folder) for folder in frozen]
    assert [state for state, _ in itertools.groupby(states)] == [as_bytes(OLD), as_bytes(NEW)]
    for folder, state in zip(frozen, states, strict=True):
        with contextlib.suppress(ZeroDivisionError), new_folder(folder, True, []):
            raise ZeroDivisionError  # the next writer clears up, even if it then fails
        assert seen_in(folder) == state and not list(folder.glob(".*"))
        assert all(path.exists() for path in folder.rglob("*"))


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_error_at_any_moment_leaves_one_whole_model(tmp_path, monkeypatch, error, has_links):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "as on exFAT")

    if not has_links:
        monkeypatch.setattr(os, "symlink", refuse)
    outcomes = []
    for moment in range(40):
        folder, steps = tmp_path / str(moment), itertools.count(-moment)
        fill(folder, OLD | MINE)

        def fail(steps=steps):
            if next(steps) == 0:
                raise error

        with contextlib.suppress(error), after_each_change(fail):
            replace_model(folder)
        outcomes.append(seen_in(folder))
        assert outcomes[-1] in (as_bytes(OLD), as_bytes(NEW))
        assert not any(path.is_symlink() for path in folder.iterdir())
    assert next(steps) < 0 and as_bytes(OLD) in outcomes


@pytest.mark.parametrize("output", ["out/a.gguf", "out"])
def test_the_chosen_recipe_changes_with_the_model(command, original, output):
    Path("text").write_text(SAMPLE_TEXT[:1500])
    arguments = ["quantize", "m", "-o", output, "--calibration", "text", "--force"]
    assert command(*arguments, "--max-kl", 100)[0] == 0
    states = [seen_in(Path("out"))]
    with after_each_change(lambda: states.append(seen_in(Path("out")))):
        assert command(*arguments, "--max-kl", 0.03)[0] == 0
    old, new = states[0], seen_in(Path("out"))
    (recipe,) = (name for name in old if name.endswith("recipe.toml"))
    assert old[recipe] != new[recipe] and all(state in (old, new) for state in states)


def test_force_takes_shards_of_any_name(tmp_path, small):
    blocky("llama").save_pretrained(tmp_path, max_shard_size="200kB")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "part[1]-0"))
    for shard in tmp_path.glob("model-0*"):
        shard.rename(str(shard).replace("model-0", "part[1]-0"))
    mx.save(small, tmp_path, force=True)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]


def test_the_previous_models_tokenizer_goes_with_it(command, original, small):
    blocky("qwen2").save_pretrained("bare")
    status, _, err = command("quantize", "bare", "-o", "m", "--recipe", "mxfp4", "--force")
    assert status == 0 and "has no tokenizer" in err
    assert not [*original.glob("tokenizer*"), *original.glob("chat_template*")]
    trained_tokenizer().save_pretrained("prepared")  # with no model, so it is for the next one
    mx.save(small, "prepared", force=True)
    assert Path("prepared/tokenizer.json").is_file()


def test_a_model_with_a_tokenizer_replaces_a_lone_one_whole(tmp_path, small):
    trained_tokenizer().save_pretrained(tmp_path)
    mx.save(small, tmp_path, force=True, tokenizer=sentencepiece_tokenizer())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template is None


# ---- The source


def link_farm(folder, name):
    Path(name).mkdir()
    for file in folder.iterdir():
        Path(name, file.name).symlink_to(f"../{folder.name}/{file.name}")


@pytest.mark.parametrize(
    ("source", "output"),
    [("m", "~/m"), ("~/m", "m"), ("m", "missing/../m"), ("m", "link"), ("farm", "m"), ("m", "m/.")],
)
@pytest.mark.parametrize("verb", [["quantize", "--recipe", "mxfp4"], ["convert", "--dequantize"]])
def test_the_original_is_kept_under_any_name(command, original, verb, source, output):
    Path("link").symlink_to("m")
    link_farm(original, "farm")
    before = snapshot(original.parent)
    status, _, err = command(*verb, source, f"--output={output}", "--force")
    assert status == 1 and "is the original" in err
    assert snapshot(original.parent) == before and not Path("missing").exists()


def test_a_gguf_original_is_kept(command, original):
    assert command("convert", "m", "-o", "m.gguf")[0] == 0
    before = snapshot(original.parent)
    for verb in (["quantize", "--recipe", "mxfp4"], ["convert", "--dequantize"]):
        assert "is the original" in command(*verb, "m.gguf", "--output=~/m.gguf", "--force")[2]
    assert snapshot(original.parent) == before


def test_what_loses_nothing_may_replace_the_source_or_links_to_it(command, original):
    link_farm(original, "farm")
    shutil.copytree("m", "twin", copy_function=os.link)
    before = snapshot(original)
    for output in ("farm", "twin"):
        assert command("quantize", "m", "-o", output, "--recipe", "mxfp4", "--force")[0] == 0
    assert snapshot(original) == before
    mx.save(mx.quantize_model(blocky("llama").bfloat16(), "mxfp4"), "packed")
    assert command("convert", "packed", "-o", "packed", "--dequantize", "--force")[0] == 0


def test_a_source_that_holds_more_than_we_write_is_kept(command, original):
    settings = json.loads(Path("m/config.json").read_text()) | {"auto_map": {"AutoConfig": "a.B"}}
    Path("m/config.json").write_text(json.dumps(settings))
    assert "code of its own" in command("convert", "m", "-o", "m", "--force")[2]


@contextlib.contextmanager
def midway(action):
    """Calls `action` once, when the first tensor has been written."""
    pending = [action]

    def then_act(add):
        return lambda *arguments: (add(*arguments), pending and pending.pop()())[0]

    with pytest.MonkeyPatch.context() as patch:
        for writer in (ShardWriter, TensorWriter):
            patch.setattr(writer, "add", then_act(writer.add))
        yield
    assert not pending


def copy_keeping_the_time(source, target):
    status = target.stat()
    shutil.copyfile(source, target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("output", ["out", "out.gguf"])
@pytest.mark.parametrize(
    "copy", [shutil.copyfile, copy_keeping_the_time, os.replace, lambda _, to: os.truncate(to, 0)]
)
def test_a_source_that_changes_meanwhile_gives_no_output(command, original, copy, output):
    mx.save(blocky("llama"), "other")
    with midway(lambda: copy(Path("other/model.safetensors"), Path("m/model.safetensors"))):
        status, _, err = command("quantize", "m", "-o", output, "--recipe", "mxfp4")
    assert status == 1 and "model.safetensors changed while it was being read" in err
    assert sorted(path.name for path in Path().iterdir()) == ["m", "other"]


def test_a_mapped_source_that_changes_under_the_last_tensor_is_not_loaded(original, monkeypatch):
    monkeypatch.setattr(raw_files, "_SMALLEST_MAPPED", 1)
    mx.save(blocky("llama"), "other")
    other = Path("other/model.safetensors").read_bytes()

    def overwrite(done, total):
        if done == total:
            with Path("m/model.safetensors").open("r+b") as file:
                file.write(other)

    with pytest.raises(OSError, match="changed while it was being read"):
        load_weights(open_checkpoint("m"), None, "cpu", overwrite)


def test_a_source_that_is_replaced_whole_is_read_as_it_was(command, original):
    expected, other = mx.load("m", "mxfp4"), blocky("llama")
    with midway(lambda: mx.save(other, "m", tokenizer=trained_tokenizer(), force=True)):
        assert command("quantize", "m", "-o", "out", "--recipe", "mxfp4")[0] == 0
    assert_same_weights(mx.load("out"), expected)


def test_a_model_is_saved_with_the_tokenizer_that_it_was_loaded_with(original):
    model, expected = mx.load("m", "mxfp4"), Path("m/tokenizer.json").read_text()
    mx.save(blocky("qwen2"), "m", tokenizer=sentencepiece_tokenizer(), force=True)
    mx.save(model, "out")
    assert Path("out/tokenizer.json").read_text() == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("dangling", "does not exist"),
        ("dangling.gguf", "does not exist"),
        ("dangling/out", "does not exist"),
        ("m/config.json/out", "is a file"),
        ("pipe.gguf", "a device or a pipe"),
    ],
)
def test_a_place_that_cannot_be_written_is_refused_first(command, original, output, message):
    for name in ("dangling", "dangling.gguf"):
        Path(name).symlink_to("nowhere")
    os.mkfifo("pipe.gguf")
    status, _, err = command("quantize", "m", "-o", output, "--recipe", "mxfp4", "--force")
    assert (status, err.count("\n")) == (1, 1) and message in err


def test_the_longest_name(tmp_path, small):
    mx.save(small, tmp_path / ("é" * 127))
    assert torch.equal(mx.load(tmp_path / ("é" * 127)).model.norm.weight, small.model.norm.weight)


def test_shards_that_are_not_read_are_not_removed_from_the_source(command, original):
    blocky("llama").save_pretrained("other", max_shard_size="200kB")
    for file in Path("other").glob("model*"):
        shutil.copy(file, "m")
    assert "which is not read" in command("convert", "m", "-o", "m", "--force")[2]


def test_a_tokenizer_without_a_vocabulary_file_is_kept(command, original):
    blocky("llama").save_pretrained("bytes")
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    before = Path("bytes/tokenizer_config.json").read_text()
    assert command("convert", "bytes", "-o", "bytes", "--force")[0] == 0
    assert Path("bytes/tokenizer_config.json").read_text() == before


def test_an_adapter_beside_either_model_is_named(command, original):
    Path("m/adapter_config.json").write_text("{}")
    assert "also holds a peft adapter" in command("convert", "m", "-o", "a")[2]
    assert "still holds a peft adapter" in command("convert", "a", "-o", "m", "--force")[2]
