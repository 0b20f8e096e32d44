"""Seeded damage to what describes a model, in a process whose memory is capped."""

import json
import os
import random
import resource
import shutil
import signal
import traceback
import warnings
from pathlib import Path

import published
import pytest
from tiny_models import blocky, values_of
from torch.testing import assert_close

import microscale as mx
from microscale.checkpoints.gguf.header import read_header
from microscale.checkpoints.inspection import inspect

VERSION_1 = Path(__file__).parents[1] / "checkpoints/version_1"
CASES = int(os.environ.get("MUTATIONS", 40))  # for each container
SPARE_BYTES, TIMEOUT_SECONDS = 1 << 30, 30
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**24, 2**31, 2**63, 0.5, 1e300, "", "x", [], [1], {}]
ODD_BYTES = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\1"]

WRITERS = {
    "shards": lambda root: blocky("mixtral").save_pretrained(
        root / "published", max_shard_size="300kB"
    ),
    "gpt-oss": published.write_gpt_oss,
    "modelopt": lambda root: published.write_nvfp4(root, "modelopt"),
    "modelopt beside": lambda root: published.write_nvfp4(root, "modelopt beside"),
    "deepseek": lambda root: published.write_deepseek(root, 128),
}


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def change_a_value(text, rng):
    tree = json.loads(text)
    node, key = rng.choice(list(places(tree)))
    before = node.pop(key)
    if rng.random() < 0.1:
        return json.dumps(tree).encode(), f"{key} is gone"
    value = rng.choice(ODD_VALUES)
    node.update({key: value}) if isinstance(node, dict) else node.insert(key, value)
    return json.dumps(tree).encode(), f"{key} is {value!r}, not {str(before)[:40]}"


def change_bytes(data, spots, rng):
    place = rng.choice(spots)
    new = rng.choice([rng.randbytes(1), rng.choice(ODD_BYTES)])
    return data[:place] + new + data[place + len(new) :], f"{data[place - 30 : place]} has {new}"


def damaged(path, data, rng):
    """The file's new bytes, and what was done."""
    if path.suffix == ".json":
        return change_a_value(data, rng)
    if path.suffix == ".gguf":
        end = next(iter(read_header(path).tensors.values())).offset
        # Not in the vocabulary, nor in the padding, which are most of the header.
        words = range(data.index(b"tokenizer.ggml.tokens") + 64, data.index(b"microscale.record"))
        spots = [i for i in range(end) if i not in words and data[i : i + 16].strip(b" \0")]
        return change_bytes(data, spots, rng)
    end = 8 + int.from_bytes(data[:8], "little")
    if rng.random() < 0.5:
        return change_bytes(data, range(end), rng)
    header, change = change_a_value(data[8:end], rng)
    return len(header).to_bytes(8, "little") + header + data[end:], change


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def is_the_models_own_complaint(error):
    """A setting that only a forward pass of transformers reads fails there, as it would alone."""
    place = traceback.extract_tb(error.__traceback__)[-1].filename
    return type(error) is RuntimeError and "/transformers/" in place and "alloc" not in str(error)


def use(model_path):
    inspect(model_path, False)
    model = mx.load(model_path)
    mx.generate(model, [[3, 4]], 2)
    return model


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="only Linux enforces the cap")
@pytest.mark.parametrize("name", ["native", "compressed", "packed.gguf", "stock.gguf", *WRITERS])
def test_a_damaged_header_loads_or_gives_a_message(on_ranks, tmp_path, name):
    source = tmp_path / ("published" if name in WRITERS else name)
    if name in WRITERS:
        WRITERS[name](tmp_path)
    else:
        (shutil.copy if name.endswith(".gguf") else shutil.copytree)(VERSION_1 / name, source)
    files = sorted(source.glob("*")) or [source]
    files += [file for file in files if file.name == "config.json"] * 3

    def run(rank):
        warnings.simplefilter("ignore")
        original, rng, faults, refused = use(source), random.Random(name), [], 0
        cap_memory()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for file in rng.choices(files, k=CASES):
            whole = file.read_bytes()
            data, change = damaged(file, whole, rng)
            file.write_bytes(data)
            signal.alarm(TIMEOUT_SECONDS)
            try:
                model = use(source)
                if file.suffix == ".safetensors":
                    # Without its note, a global scale comes from its inverse, one ulp off.
                    assert_close(values_of(model)[0], values_of(original)[0], rtol=3e-7, atol=0)
            except (ValueError, FileNotFoundError) as error:
                refused += 1
                if isinstance(error.__cause__, MemoryError) or "allocate" in str(error):
                    faults.append(f"{file.name}: {change}: out of memory")
            except BaseException as error:
                if not is_the_models_own_complaint(error):
                    faults.append(f"{file.name}: {change}: {error!r:.200}")
            signal.alarm(0)
            file.write_bytes(whole)
        return faults, refused

    ((faults, refused),) = on_ranks(1, run, is_last_use=True)
    assert not faults, "\n".join(faults)
    assert refused > CASES // 5
