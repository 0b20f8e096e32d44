"""Ranks that load different things, and threads that share a process group."""

import concurrent.futures
import shutil
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import with_bytes_read
from tiny_models import blocky, logits, trained_tokenizer, twin

import microscale as mx
from microscale.parallel import ExpertParallel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about other engines
DOWN = "model.layers.1.mlp.experts.down_proj"


def spread(path, recipe="mxfp4_moe", **options):
    return mx.load(path, recipe, expert_parallel=dist.group.WORLD, **options)


def assert_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)


@pytest.fixture
def saved(tmp_path):
    """A model, its folder, and transformers' logits for it in mxfp4_moe."""
    model = blocky("mixtral")
    model.save_pretrained(tmp_path / "a")
    return model, tmp_path / "a", logits(twin(model, "mxfp4", "mxint8", "mxint8"))


@pytest.mark.parametrize(
    ("name", "index"),
    [("model.norm.weight", (5,)), *((DOWN, (expert, 70, 9)) for expert in (0, 2, 3))],
)
def test_checkpoints_that_differ_in_one_value(on_ranks, saved, tmp_path, name, index):
    model, path, expected = saved
    model.get_parameter(name).data[index] += 1
    model.save_pretrained(tmp_path / "b")

    def run(rank):
        with pytest.raises(ValueError, match=f"disagree on the values of {name}"):
            spread([path, path, tmp_path / "b"][rank])
        assert_logits(spread(path), expected)

    on_ranks(3, run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": mx.Recipe("mxfp6")}, "disagree on the tensor.*mxfp4.*mxfp6"),
        ({"recipe": mx.Recipe("mxfp4", scale_rule="ceil")}, "disagree on the values.*experts"),
        ({"method": "search"}, "disagree on the values.*experts"),
        ({"dtype": torch.bfloat16}, "disagree on the setting dtype"),
        ({"recipe": None}, "needs packed experts"),
    ],
)
def test_recipes_that_differ(on_ranks, saved, options, message):
    path = saved[1]

    def run(rank):
        with pytest.raises(ValueError, match=message):
            spread(path, **{"recipe": mx.Recipe("mxfp4")} | (options if rank else {}))

    on_ranks(2, run)


def test_another_setting_and_a_weight_that_cannot_be_packed(on_ranks, saved, tmp_path):
    model, path, _ = saved
    model.get_parameter(DOWN).data[3, 0, 0] = torch.nan
    model.save_pretrained(tmp_path / "nan")
    model.config.rms_norm_eps = 0.1
    model.save_pretrained(tmp_path / "b")

    def run(rank):
        with pytest.raises(ValueError, match="disagree on the setting rms_norm_eps"):
            spread([path, tmp_path / "b"][rank])
        with pytest.raises(ValueError, match="holds a NaN"):  # which only the second rank reads
            spread(tmp_path / "nan")

    on_ranks(2, run)


def test_copies_of_a_checkpoint_are_each_read_once(on_ranks, saved, tmp_path):
    model, path, expected = saved
    shutil.copytree(path, tmp_path / "b")
    experts = sum(p.nbytes for p in model.parameters() if p.ndim == 3)

    def bytes_read(load):
        loaded, size = with_bytes_read(load)
        assert_logits(loaded, expected)
        return size

    whole = bytes_read(lambda: mx.load(path, "mxfp4_moe"))
    read = on_ranks(3, lambda rank: bytes_read(lambda: spread([path, path, tmp_path / "b"][rank])))
    assert (read[0] + read[1], read[2]) == (2 * whole - experts, whole)


@pytest.mark.parametrize("name", ["folder", "file.gguf"])
def test_copies_of_a_packed_checkpoint(on_ranks, tmp_path, name):
    model = blocky("olmoe")
    expected = logits(twin(model, "nvfp4", "nvfp4"))
    mx.quantize_model(model, "nvfp4")
    for rank in range(2):
        mx.save(model, tmp_path / f"{rank}{name}", tokenizer=trained_tokenizer())
    on_ranks(2, lambda rank: assert_logits(spread(tmp_path / f"{rank}{name}", None), expected))


def test_ranks_that_call_different_models(on_ranks, saved):
    path = saved[1]

    def run(rank):
        models = [spread(path, recipe) for recipe in ("mxfp4_moe", "mxfp6_moe")]
        with pytest.raises(ValueError, match="disagree on the model"):
            logits(models[rank])

    on_ranks(2, run)


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])  # lean, and transformers' own
def test_threads_share_a_spread_model(on_ranks, tmp_path, architecture):
    original = blocky(architecture)
    original.save_pretrained(tmp_path)
    floats = twin(original, "mxfp4", "mxint8", "mxint8")
    prompts = [list(range(3 + i, 5 + 3 * i)) for i in range(12)]
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    answers = [floats.generate(torch.tensor([p]), **options)[0, -4:].tolist() for p in prompts]
    expected = logits(floats)

    def run(rank):
        model = spread(tmp_path)

        def answer(index):
            count = 1 + index % 4
            out = mx.generate(model, [prompts[index]], count, stop_token_ids=[])
            assert out.token_ids == [answers[index][:count]]

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(answer, range(rank, 12, 2)))
            list(pool.map(lambda _: assert_logits(model, expected), range(6)))

    on_ranks(2, run)


def test_a_thread_that_ends_in_mid_pass_does_not_block_the_next(on_ranks, saved):
    _, path, expected = saved

    def run(rank):
        model = spread(path)
        with (
            model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0),
            concurrent.futures.ThreadPoolExecutor(1) as pool,
        ):
            assert isinstance(pool.submit(logits, model).exception(), ZeroDivisionError)
        assert_logits(model, expected)

    on_ranks(2, run)


def test_overlapping_exchanges_raise_on_every_rank(on_ranks):
    def run(rank):
        ep, x, ids = ExpertParallel(2), torch.randn(3, 32), torch.tensor([[0], [1], [1]])
        if rank == 0:
            with concurrent.futures.ThreadPoolExecutor(2) as pool:
                together = threading.Barrier(2)
                calls = [pool.submit(lambda: (together.wait(), ep.dispatch(x, ids))) for _ in "ab"]
                (error,) = [call.exception() for call in calls if call.exception()]
            assert "two threads" in str(error)
        else:
            time.sleep(1)  # so that the first rank's first call is still waiting
            ep.dispatch(x, ids)
            with pytest.raises(ValueError, match="on rank 0: two threads"):
                ep.dispatch(x, ids)
        routed = ep.dispatch(torch._neg_view(-x), ids)
        assert torch.equal(ep.combine(routed.tokens, routed, torch.ones(3, 1)), x)

    on_ranks(2, run)


def test_a_rank_that_cannot_open_its_checkpoint(on_ranks, saved, tmp_path):
    path = saved[1]
    blocky("llama").save_pretrained(tmp_path / "dense")

    def run(rank):
        for name, message in (("missing", "cannot find"), ("dense", "no fused experts")):
            with pytest.raises((ValueError, FileNotFoundError), match=message):
                spread([path, tmp_path / name][rank])

    on_ranks(2, run)
