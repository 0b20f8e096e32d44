"""One packed model, used from threads and other processes, and copied."""

import concurrent.futures
import copy
import pickle
import subprocess
import sys

import pytest
import torch
from tiny_models import blocky, logits, tiny, trained_tokenizer, twin

import microscale as mx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # about other engines

PROMPTS = [[3 + i, 4, 5 + 2 * i] for i in range(12)]


@pytest.mark.parametrize("decoder", ["lean", "transformers"])
def test_threads_share_a_model(decoder):
    model = mx.quantize_model(tiny("granitemoe"), "mxfp4_moe", activation_format="mxint8")
    if decoder == "transformers":
        model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: None)
    assert f"decoder: {decoder}" in mx.summary(model)

    def answer(prompt):
        out = mx.generate(model, [prompt], 12, 1.0, [], seed=1, routed_experts=True)
        return out.token_ids, out.logprobs, out.routed_experts[0].tolist(), logits(model).tolist()

    alone = list(map(answer, PROMPTS))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, PROMPTS)) == alone


def test_threads_load_quantize_and_save(tmp_path):
    original = tiny("mixtral")
    original.save_pretrained(tmp_path / "plain")
    expected = logits(twin(original, "mxfp6", "mxfp6"))

    def through_a_folder(number):
        dtype = [torch.float32, torch.bfloat16][number % 2]
        mx.save(mx.load(tmp_path / "plain", "mxfp6", dtype=dtype), tmp_path / str(number))
        return mx.load(tmp_path / str(number))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        models = list(pool.map(through_a_folder, range(8)))
    assert torch.get_default_dtype() == torch.float32
    assert [{p.dtype for p in m.parameters()} for m in models] == [
        {torch.float32},
        {torch.bfloat16},
    ] * 4
    for model in models[::2]:
        torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-4)


def test_a_backend_is_chosen_for_one_thread():
    w, x = mx.prepare(mx.quantize(torch.ones(16, 32), "mxfp4")), torch.ones(1, 32)
    model = mx.quantize_model(tiny("llama"), "mxfp4")
    with mx.use_backend("reference"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert "reference" in str(mx.summary(model))
        assert "reference" not in pool.submit(lambda: str(mx.summary(model))).result()
        assert pool.submit(mx.linear, x, w).result().tolist() == [[32.0] * 16]


WORKERS = """
import multiprocessing, sys, torch, microscale as mx

def answer(model):
    return mx.generate(model, [[3, 4, 5] * 15], 6, stop_token_ids=[]).token_ids

if __name__ == "__main__":
    model = mx.load(sys.argv[1], "mxfp4_moe", activation_format="mxint8")
    here = answer(model)  # which starts this process's threads
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.map_async(answer, [model] * 2).get(60) == [here] * 2)
"""


def test_forked_and_spawned_workers(tmp_path):
    tiny("granitemoe", vocab_size=40_000).save_pretrained(tmp_path)
    (tmp_path / "workers.py").write_text(WORKERS)
    command = [sys.executable, tmp_path / "workers.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout == "fork True\nspawn True\n", done.stderr


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_whole_and_its_own(duplicate):
    model = mx.quantize_model(tiny("granitemoe"), "nvfp4_moe")
    expected = mx.generate(model, PROMPTS, 4)
    other = duplicate(model).to("cpu").to(torch.bfloat16).to(torch.device("cpu"), torch.float32)
    assert other.lm_head.weight is other.model.embed_tokens.weight
    assert str(mx.summary(other)) == str(mx.summary(model))
    other = duplicate(model)
    for buffer in model.buffers():
        buffer.zero_()
    assert mx.generate(other, PROMPTS, 4) == expected != mx.generate(model, PROMPTS, 4)


@pytest.mark.parametrize(
    ("architecture", "recipe", "suffix"),
    [("granitemoe", "nvfp4_moe", ".gguf"), ("gpt_oss", "mxfp4", "")],
)
def test_the_default_dtype_changes_no_result(tmp_path, architecture, recipe, suffix):
    """It belongs to the process, and any thread may change it."""
    mx.save(blocky(architecture), tmp_path, tokenizer=trained_tokenizer())

    def results(name):
        model = mx.load(tmp_path, recipe, method="gptq", calibration=list(range(3, 200)))
        mx.save(model, tmp_path / (name := name + suffix))
        (cost,) = mx.compare(tmp_path, [tmp_path / name], list(range(3, 100)))
        return mx.generate(mx.load(tmp_path / name), PROMPTS, 4, 1.0, seed=0), cost.kl

    expected = results("usual")
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert results("narrow") == expected
    finally:
        torch.set_default_dtype(torch.float32)
