import concurrent.futures
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import with_bytes_read
from tiny_models import blocky, trained_tokenizer

import microscale as mx
from microscale.models.modules import PackedExperts

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers", "ignore:llama.cpp builds")
PROMPTS = [[[5, 6, 7], [8]], [], [list(range(3, 40))]]
NEW_TOKENS = [3, 5, 9]


def expert_bytes(model):
    layers = [module for module in model.modules() if isinstance(module, PackedExperts)]
    return sum(weight.tensor.nbytes for layer in layers for weight in layer.children())


@pytest.mark.parametrize(
    ("architecture", "name", "saved_in", "recipe", "activation_format"),
    [
        ("granitemoe", "plain", None, "mxfp4_moe", None),
        ("mixtral", "plain", None, mx.Recipe("mxfp6"), "mxint8"),
        ("qwen3_moe", "folder", "nvfp4", None, None),
        ("gpt_oss", "folder", "mxfp4_moe", None, None),
        ("olmoe", "file.gguf", "nvfp4", None, "mxint8"),
    ],
)
def test_ranks_with_their_own_prompts(
    on_ranks, tmp_path, architecture, name, saved_in, recipe, activation_format
):
    model, path = blocky(architecture), tmp_path / name
    mx.save(
        mx.quantize_model(model, saved_in) if saved_in else model,
        path,
        tokenizer=trained_tokenizer(),
    )

    def load(**options):
        options["activation_format"] = activation_format
        return with_bytes_read(lambda: mx.load(path, recipe, **options))

    def run(rank):
        (whole, all_read), (part, own_read) = load(), load(expert_parallel=dist.group.WORLD)
        share = [2, 1, 1][rank] / 4
        assert expert_bytes(part) == share * expert_bytes(whole)
        assert all_read - own_read >= 0.99 * (1 - share) * expert_bytes(whole)
        for _ in range(2):
            ours, alone = (
                mx.generate(m, PROMPTS[rank], NEW_TOKENS[rank], stop_token_ids=[])
                for m in (part, whole)
            )
            assert ours.token_ids == alone.token_ids
            torch.testing.assert_close(
                ours.logprobs, alone.logprobs, rtol=0, atol=0.05 if activation_format else 1e-4
            )
        if rank == 1:
            with pytest.raises(ValueError, match="prompt 0 is empty"):
                mx.generate(part, [[]])
            with pytest.raises(ValueError, match="temperature"):
                mx.generate(part, [[4]], temperature=-1)
        else:
            for _ in range(2):
                assert (
                    mx.generate(part, [[4]], 2).token_ids == mx.generate(whole, [[4]], 2).token_ids
                )

    on_ranks(3, run)


def test_an_error_reaches_a_rank_that_only_serves(on_ranks, tmp_path):
    blocky("granitemoe").save_pretrained(tmp_path)

    def run(rank):
        options = {"recipe": "mxfp4_moe", "activation_format": [None, "mxfp8"][rank]}
        with pytest.raises(TypeError, match="must be a process group"):
            mx.load(tmp_path, expert_parallel=True, **options)
        model = mx.load(tmp_path, expert_parallel=dist.group.WORLD, **options)
        with pytest.raises(ValueError, match="disagree on the format"):
            mx.generate(model, [[[5]], []][rank])

    on_ranks(2, run)


def test_under_torchrun(command, tmp_path):
    mx.save(blocky("granitemoe"), tmp_path, tokenizer=trained_tokenizer())
    arguments = ["run", str(tmp_path), "def", "--recipe", "mxfp4_moe", "--max-new-tokens", "8"]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    done = subprocess.run(
        [sys.executable, *launcher, "-m", "microscale", *arguments, "--expert-parallel"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode() == command(*arguments)[1]
    assert "torchrun" in command(*arguments, "--expert-parallel")[2]


def test_bench_dispatch(command):
    (table,) = json.loads(command("bench", "dispatch", "--quick", "--json")[1])["tables"]
    rows = {row["format"]: row for row in table["rows"] if row["kernel"] == "microscale"}
    assert (
        rows["mxfp4"]["sqnr_db"] == pytest.approx(19, abs=0.5) and "sqnr_db" not in rows["bfloat16"]
    )
    assert rows["mxfp4"]["kilobytes"] < 0.3 * rows["bfloat16"]["kilobytes"]


def test_the_docs_example(on_ranks):
    page = (Path(__file__).parents[2] / "docs/expert-parallel.md").read_text(encoding="utf-8")
    (code,) = re.findall("```python\n(.*?)```", page, re.DOTALL)

    def run(rank):
        names = {}
        exec(code, names)
        return tuple(names["y"].shape)

    assert on_ranks(2, run) == [(5, 256)] * 2


def test_threads_take_turns_on_a_model_whose_last_layer_is_removed(on_ranks, tmp_path):
    blocky("granitemoe").save_pretrained(tmp_path)

    def run(rank):
        model = mx.load(tmp_path, "mxfp4_moe", expert_parallel=dist.group.WORLD)
        del model.model.layers[-1]
        ids = torch.tensor([[5, 6 + rank]])
        first = model.requires_grad_(False)(ids).logits
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(model, ids).result(timeout=15).logits, first)

    on_ranks(2, run)
