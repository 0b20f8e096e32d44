"""The method best: its text, its gradients, quantized activations, and resuming."""

import copy
import dataclasses
import json

import pytest
import torch
import zoo
from tiny_models import SAMPLE_TEXT, assert_same_weights, blocky, trained_tokenizer

import microscale as mx
from microscale.accuracy import calibration, expert_calibration, projections, sampled_text, text
from microscale.accuracy.backward import fisher_sample, run_backward, trace_uses
from microscale.accuracy.calibration_text import mixed_ids, short_batches
from microscale.accuracy.layerwise import Layerwise
from microscale.accuracy.passes import Passes
from microscale.accuracy.prompts import OPENINGS, REQUESTS
from microscale.checkpoints import checkpoint_of, no_progress, no_stages
from microscale.checkpoints.gguf.tokenizer import GgufVocabulary

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers", "ignore:calibration does not")


def narrow_text(count):
    return torch.randint(3, 30, (count,))


def calibrated(model, recipe, method, ids, **options):
    return mx.quantize_model(
        copy.deepcopy(model), recipe, method=method, calibration=ids, **options
    )


@pytest.mark.parametrize(
    ("architecture", "recipe", "dtype"),
    [
        ("granitemoe", "mxfp4_moe", torch.bfloat16),
        ("gpt_oss", "nvfp4", torch.float32),
        ("llama", "mxfp4", torch.float32),
    ],
)
@pytest.mark.usefixtures("given_text_only")
def test_best_beats_gptq_on_other_text(architecture, recipe, dtype, monkeypatch):
    for module in (projections, expert_calibration):
        monkeypatch.setattr(module, "gemm_dtype", lambda _: dtype)
    changes = {} if architecture == "llama" else {"num_experts_per_tok": 4}  # routing cannot jump
    model, seen = blocky(architecture, **changes), narrow_text(4096)
    candidates = [calibrated(model, recipe, method, seen) for method in ("gptq", "best")]
    gptq, best = (result.kl for result in mx.compare(model, candidates, narrow_text(2048)))
    assert best < 0.92 * gptq


@pytest.mark.parametrize("method", ["gptq", "best"])
@pytest.mark.parametrize(("architecture", "recipe"), [("mixtral", "mxfp4_moe"), ("llama", "mxfp4")])
@pytest.mark.usefixtures("given_text_only")
def test_calibrating_for_quantized_activations_pays(architecture, recipe, method):
    changes = {} if architecture == "llama" else {"num_experts_per_tok": 4}
    model, seen = blocky(architecture, **changes), narrow_text(4096)
    candidates = [
        calibrated(model, recipe, method, seen, activation_format=format)
        for format in (None, "mxfp4")
    ]
    unaware, aware = mx.compare(model, candidates, narrow_text(2048), activation_format="mxfp4")
    assert aware.kl < 0.97 * unaware.kl


@pytest.mark.parametrize("model_type", ["gpt_oss", "ergo", "dbrx", "jetmoe", "longcat_flash"])
@pytest.mark.parametrize("activation_format", [None, "nvfp4"])
@torch.no_grad()
def test_calibration_runs_the_model_as_its_kernels_do(model_type, activation_format, monkeypatch):
    monkeypatch.setattr(projections, "gemm_dtype", lambda _: torch.float32)
    recipe, ids = (
        mx.Recipe("mxfp8", activation_format=activation_format),
        torch.randint(200, (2, 9)),
    )
    model = mx.quantize_model(zoo.build(model_type), recipe)
    source = checkpoint_of(model)
    runner = Layerwise(source, "cpu")
    packed = [name for name, stored in source.tensors.items() if stored.is_packed]
    with projections.Projections(runner, packed).rounding_activations(activation_format):
        hidden = runner.hidden(ids, lambda call: (runner.load(call.index), call.run())[1])
    errors = (runner.logits(hidden, ids) - model(input_ids=ids, use_cache=False).logits).abs()
    assert errors.amax(-1).median() < 1e-4  # A tie may round a token's activation the other way.


def test_the_random_gradient_has_the_curvature_of_kl():
    logits = 2 * torch.randn(7, dtype=torch.float64)
    p = logits.softmax(0)
    exact = torch.autograd.functional.hessian(lambda z: -p @ z.log_softmax(0), logits)
    rows = fisher_sample(logits.expand(40_000, 7), torch.Generator().manual_seed(0))
    assert (rows.T @ rows / len(rows) - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("model_type", ["mixtral", "gemma4_text", "deepseek_v4"])
def test_gradients_are_those_of_the_whole_model(model_type):
    model, ids = zoo.build(model_type), torch.randint(3, 200, (3, 12))
    name = next(name for name, _ in model.named_modules() if name.endswith("experts"))
    outputs = []
    with model.get_submodule(name).register_forward_hook(lambda *call: outputs.append(call[2])):
        logits = model(input_ids=ids, use_cache=False).logits
    sample = fisher_sample(logits, torch.Generator().manual_seed(0))
    (expected,) = torch.autograd.grad(logits, outputs, sample)

    runner, gradients = Layerwise(checkpoint_of(model), "cpu"), {}
    run_backward(runner, ids, no_progress, gradients.__setitem__)
    assert len(gradients) == len(runner.layers) and runner.layer_of(f"{name}.down_proj") == 0
    passes = Passes(runner, [ids])
    runner.load(0)
    (use,) = trace_uses(passes.states[0], [runner.model.get_submodule(name)], gradients[0])[1]
    passes.close()
    torch.testing.assert_close(use.gradient, expected, rtol=1e-3, atol=1e-5)


def test_sampled_text_has_chats_and_documents_and_no_date(monkeypatch):
    monkeypatch.setattr(text, "WINDOW", 256)
    tokenizer = trained_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y') }} Q: {{ messages[0].content }} A:"
    source = checkpoint_of(blocky("llama", max_position_embeddings=256), tokenizer)
    ids = mixed_ids(source, list(range(256)) * 9, 4 * 256, "cpu", no_stages)
    assert ids[:2].tolist() == [list(range(256))] * 2
    chat, document = tokenizer.batch_decode(ids[2:], skip_special_tokens=True)
    assert chat.startswith(f"2025 Q: {REQUESTS[0]} A:") and document.startswith(OPENINGS[0])


def test_compare_does_not_sample_the_calibration_text():
    source = checkpoint_of(blocky("llama"))
    samplers = (sampled_text.sample_ids, sampled_text.sample_mixed_ids)
    measured, seen = (sample(source, 512, "cpu", no_progress) for sample in samplers)
    assert (measured == seen).float().mean() < 0.1


def test_short_windows_give_more_first_tokens_unless_there_is_a_bos():
    ids = torch.arange(24 * 64).view(24, 64)
    source = checkpoint_of(blocky("llama"))
    (short,) = short_batches(source, ids)
    assert short.shape == (8, 16) and (short.diff() == 1).all() and len(short[:, 0].unique()) == 8
    source.skeleton.config.mamba_chunk_size = 1024
    assert [len(batch) for batch in short_batches(source, ids)] == [4, 4]
    ids[:, 0] = 1
    assert not short_batches(source, ids)


def test_a_long_system_prompt_keeps_its_first_token_and_the_request(monkeypatch):
    monkeypatch.setattr(text, "WINDOW", 256)
    tokenizer = trained_tokenizer()
    tokenizer.chat_template = "<s>" + "system text " * 90 + "{{ messages[0].content }}"
    source = checkpoint_of(blocky("llama", max_position_embeddings=256), tokenizer)
    chat = tokenizer.decode(sampled_text.sample_mixed_ids(source, 256, "cpu", no_progress)[0])
    assert chat.startswith("<s>") and REQUESTS[0] in chat


def test_text_is_sampled_without_a_readable_tokenizer():
    source = checkpoint_of(blocky("llama"))
    expected = sampled_text.sample_mixed_ids(source, 128, "cpu", no_progress)
    source = dataclasses.replace(source, vocabulary=GgufVocabulary({"tokens": []}, None, "a.gguf"))
    with pytest.warns(UserWarning, match="without chats"):
        assert torch.equal(sampled_text.sample_mixed_ids(source, 128, "cpu", no_progress), expected)


def test_a_model_too_large_to_sample_takes_the_given_text(monkeypatch):
    monkeypatch.setattr(sampled_text, "default_budget", lambda _: 1000)
    given = list(range(256)) * 8
    with pytest.warns(UserWarning, match="given text alone"):
        ids = mixed_ids(checkpoint_of(blocky("llama")), given, 1024, "cpu", no_stages)
    assert ids.flatten().tolist() == given[:1024]


def test_exact_activations_are_calibrated_as_exact(tmp_path):
    blocky("llama").save_pretrained(tmp_path)
    options = {"method": "gptq", "calibration": narrow_text(512)}
    recipe = mx.Recipe(linear="mxfp4", activation_format="mxfp4")
    assert_same_weights(
        mx.load(tmp_path, recipe, activation_format="none", **options),
        mx.load(tmp_path, mx.Recipe(linear="mxfp4"), **options),
    )


@pytest.fixture
def quantize(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocky("qwen2_moe", num_hidden_layers=3).save_pretrained("original")
    trained_tokenizer().save_pretrained("original")
    (tmp_path / "text.txt").write_text(SAMPLE_TEXT[:3000], encoding="utf-8")
    usual = ["--calibration", "text.txt", "--calibration-tokens", 512]
    return lambda output, *more: command("quantize", "original", "-o", output, *usual, *more)


class Spy:
    """Counts the calls of a function, and can make one of them fail."""

    def __init__(self, monkeypatch, owner, name):
        self.count, self.fails_at, function = 0, None, getattr(owner, name)

        def spy(*arguments, **options):
            self.count += 1
            if self.count == self.fails_at:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, spy)


@pytest.mark.parametrize(
    ("method", "recipe", "output"), [("best", "mxfp4_moe", "a"), ("gptq", "nvfp4", "a.gguf")]
)
def test_an_interrupted_calibration_resumes(
    quantize, method, recipe, output, tmp_path, monkeypatch
):
    options = ("--method", method, "--recipe", recipe, "--activation-format", "mxfp8")
    rounds = Spy(monkeypatch, calibration.Calibration, "_round")
    backward, sampling = (
        Spy(monkeypatch, calibration, "run_backward"),
        Spy(monkeypatch, sampled_text, "_continued"),
    )
    assert quantize(f"whole-{output}", *options)[0] == 0
    each, once = rounds.count // 3, (backward.count, sampling.count)

    rounds.count, rounds.fails_at = 0, 2 * each + 2  # within the last layer
    status, _, err = quantize(output, *options)
    assert status and "will resume from" in err and not (tmp_path / output).exists()
    rounds.count, rounds.fails_at = 0, None
    status, _, err = quantize(output, *options)
    assert status == 0 and "resuming" in err and rounds.count == each
    assert (backward.count, sampling.count) == (2 * once[0], 2 * once[1])
    assert_same_weights(mx.load(output), mx.load(f"whole-{output}"))
    assert not list(tmp_path.rglob("*partial"))


def test_a_calibration_resumes_after_its_output_has_been_made(quantize, tmp_path, monkeypatch):
    options = ("--method", "gptq", "--recipe", "mxfp4_moe")
    rounds = Spy(monkeypatch, calibration.Calibration, "_round")
    rounds.fails_at = 4
    assert quantize("a", *options)[0]
    (tmp_path / "a").mkdir()
    rounds.fails_at = None
    status, _, err = quantize("a", *options)
    assert status == 0 and "resuming" in err and not list(tmp_path.rglob("*partial"))


@pytest.mark.parametrize("change", ["weights", "config", "text", "template", "option"])
def test_another_job_does_not_take_up_the_layers(quantize, change, tmp_path, monkeypatch):
    options = ["--method", "best" if change == "template" else "gptq", "--recipe", "mxfp4_moe"]
    rounds = Spy(monkeypatch, calibration.Calibration, "_round")
    rounds.fails_at = 4
    assert quantize("a", *options)[0]
    if change == "weights":
        with (tmp_path / "original/model.safetensors").open("r+b") as file:
            file.seek(-4, 2)
            file.write(b"\x01")
    elif change == "config":
        path = tmp_path / "original/config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"rms_norm_eps": 0.01}))
    elif change == "text":
        (tmp_path / "text.txt").write_text(SAMPLE_TEXT[7:3000], encoding="utf-8")
    elif change == "template":
        (tmp_path / "original/chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    else:
        options += ["--activation-format", "mxfp4"]
    rounds.count, rounds.fails_at = 0, None
    status, _, err = quantize("a", *options)
    assert status == 0 and "starting anew" in err and rounds.count == 6


def test_a_damaged_gradient_is_measured_again(quantize, tmp_path, monkeypatch):
    options = ("--method", "best", "--recipe", "mxfp4_moe", "--no-sampled-text")
    rounds = Spy(monkeypatch, calibration.Calibration, "_round")
    rounds.fails_at = 4
    assert quantize("a", *options)[0]
    assert not list(tmp_path.rglob("gradient-0-0"))  # Its layer is finished.
    (damaged,) = tmp_path.rglob("gradient-0-2")
    damaged.write_bytes(b"")
    assert "is damaged; delete it" in quantize("a", *options)[2]
    damaged.unlink()
    assert quantize("a", *options)[0] == quantize("whole", *options)[0] == 0
    assert_same_weights(mx.load("a"), mx.load("whole"))


def test_a_refusal_leaves_nothing_to_resume(quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(Layerwise, "logits", lambda _, hidden, ids: hidden * torch.nan)
    status, _, err = quantize("a", "--method", "best", "--recipe", "mxfp4_moe", "--no-sampled-text")
    assert status and "NaN" in err and "resume" not in err and not list(tmp_path.rglob("*partial"))


def test_only_the_given_text_on_request(quantize, command, monkeypatch):
    sampling = Spy(monkeypatch, sampled_text, "_continued")
    assert quantize("a", "--recipe", "mxfp4_moe", "--method", "best", "--no-sampled-text")[0] == 0
    assert (
        sampling.count == 0 and json.loads(command("inspect", "a", "--json")[1])["method"] == "best"
    )
    status, _, err = quantize("b", "--recipe", "mxfp4_moe", "--method", "gptq", "--no-sampled-text")
    assert status == 1 and "is for --method best" in err


@pytest.mark.parametrize(
    ("recipe", "suggests"),
    [("mxfp4_moe", True), ("nvfp4", True), ("mxfp6_moe", False), ("fp4_g32", False)],
)
@pytest.mark.usefixtures("quantize")
def test_quantize_suggests_best_for_four_bits(command, recipe, suggests):
    status, _, err = command("quantize", "original", "-o", "a", "--recipe", recipe)
    assert status == 0 and ("--method best" in err) == suggests
