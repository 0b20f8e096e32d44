"""search and gptq on whole models, and the budget."""

import copy
import json
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from tiny_models import MOE, SAMPLE_TEXT, assert_same_weights, blocky, trained_tokenizer, values_of

import microscale as mx
from microscale.accuracy import budget, methods
from microscale.accuracy.budget import cheapest_within
from microscale.checkpoints import SizeEstimator, no_progress, no_stages
from microscale.checkpoints.saving import checkpoint_of
from microscale.formats import FORMAT_NAMES, FORMATS, Element, Format
from microscale.models import plan

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")


def narrow_text(count):
    """Few distinct tokens, so that the inputs have some structure to learn."""
    return torch.randint(3, 30, (count,))


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("granitemoe", "mxfp4_moe"),
        ("gpt_oss", "nvfp4"),
        ("qwen2_moe", "mxfp4"),
        ("llama", "mxfp6"),
        ("mixtral", mx.Recipe("mxfp4", overrides={"*.1.*.down_proj": "mxint8"})),
    ],
)
def test_calibration_lowers_kl_on_other_text(architecture, recipe):
    changes = {"num_experts_per_tok": 4} if architecture in MOE else {}  # routing cannot jump
    model, seen = blocky(architecture, **changes), narrow_text(4096)
    candidates = [recipe] + [
        mx.quantize_model(copy.deepcopy(model), recipe, method=method, calibration=seen)
        for method in ("search", "gptq")
    ]
    nearest, search, gptq = (r.kl for r in mx.compare(model, candidates, narrow_text(1024)))
    assert gptq < 0.5 * nearest and search < 1.1 * nearest


def test_an_expert_without_tokens_gets_the_search():
    model = blocky("gpt_oss")
    model.model.layers[1].mlp.router.bias.data[2] = -1e4
    searched = values_of(mx.quantize_model(copy.deepcopy(model), "mxfp4", method="search"))[0]
    ours = values_of(
        mx.quantize_model(model, "mxfp4", method="gptq", calibration=narrow_text(512))
    )[0]
    for name in ("gate_up_proj", "down_proj"):
        first, second = (v[f"model.layers.1.mlp.experts.{name}"] for v in (ours, searched))
        assert torch.equal(first[2], second[2]) and not torch.equal(first[1], second[1])


def test_weights_that_are_not_calibrated_are_named():
    with pytest.warns(UserWarning, match="does not apply to .* in mxint8; .*embed_tokens"):
        mx.quantize_model(
            blocky("granitemoe"), "mxfp4_moe", method="gptq", calibration=narrow_text(512)
        )


def test_a_narrow_integer_format_is_calibrated(monkeypatch):
    element = Element(bits=4, mantissa_bits=2, min_exponent=0, largest=1.75, is_integer=True)
    for table in (FORMATS, FORMAT_NAMES):
        monkeypatch.setitem(table, "mxint4", Format("mxint4", element, "e8m0", 32, "rceil"))
    source, recipe = checkpoint_of(blocky("llama")), mx.Recipe(linear="mxint4")
    with warnings.catch_warnings(action="error"):
        methods.quantize_by_method(source, recipe, "gptq", narrow_text(512), 512, "cpu", no_stages)


@pytest.mark.parametrize("method", ["search", "gptq"])
def test_a_calibration_makes_its_plan_once(method, monkeypatch):
    calls, find = [], plan.find_layers
    monkeypatch.setattr(plan, "find_layers", lambda model: calls.append(1) or find(model))
    mx.quantize_model(blocky("llama"), "mxfp4", method=method, calibration=narrow_text(512))
    assert len(calls) == 1


def test_calibration_keeps_a_module_that_the_user_replaced():
    class Custom(torch.nn.Linear):
        pass

    model = blocky("llama")
    model.model.layers[0].mlp.up_proj.__class__ = Custom
    with pytest.warns(UserWarning, match="no packed form of Custom"):
        mx.quantize_model(model, "mxfp4", method="gptq", calibration=narrow_text(512))
    assert type(model.model.layers[0].mlp.up_proj) is Custom


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = blocky("granitemoe")
    model.save_pretrained("original")
    trained_tokenizer().save_pretrained("original")
    (tmp_path / "text.txt").write_text(SAMPLE_TEXT[:3000], encoding="utf-8")
    return model


def test_the_command_writes_an_ordinary_checkpoint(command, original, tmp_path):
    arguments = ["quantize", "original", "--recipe", "mxfp4_moe", "--method", "gptq"]
    status, _, err = command(*arguments, "-o", "a.gguf", "--calibration", "text.txt")
    assert status == 0 and " left" in err
    expected = mx.load("original", "mxfp4_moe", method="gptq", calibration=tmp_path / "text.txt")
    assert_same_weights(mx.load("a.gguf"), expected)
    assert json.loads(command("inspect", "a.gguf", "--json")[1])["method"] == "gptq"
    assert "gptq needs the original" in command("quantize", "a.gguf", *arguments[2:], "-o", "c")[2]
    assert "the model writes some" in command(*arguments, "-o", "b", "--calibration-tokens", 128)[2]


def test_sensitivity_predicts_kl():
    model, ids, predicted = blocky("llama"), torch.randint(448, (32, 64)), {}
    names = [f"model.layers.{part}_proj.weight" for part in ("0.self_attn.v", "1.mlp.up")]

    def visit(name, values, cost):
        predicted[name] = (cost * (mx.dequantize(mx.quantize(values, "mxfp4")) - values) ** 2).sum()

    budget.visit_sensitivities(checkpoint_of(model), names, ids, "cpu", visit, no_progress)
    recipes = [mx.Recipe(overrides={name: "mxfp4"}) for name in names]
    for name, result in zip(names, mx.compare(model, recipes, ids), strict=True):
        assert float(predicted[name]) == pytest.approx(result.kl, rel=0.2)


def test_the_frontier_buys_the_most_for_its_bytes():
    def ladder(kl):
        return dict(
            zip(budget.LADDER, map(budget.Option, (4, 6, 8), (kl, kl / 16, kl / 18)), strict=True)
        )

    mixes = budget.frontier({"a": ladder(1), "b": ladder(3), "c": ladder(2)}, ceiling=17)
    assert [[name for name in mix if mix[name] != "mxfp4"] for mix in mixes] == [
        [],
        ["b"],
        ["b", "c"],
    ]


def size_of(path):
    files = [path] if path.is_file() else path.iterdir()
    return sum(file.stat().st_size for file in files if file.suffix != ".toml")


@pytest.mark.parametrize("suffix", ["", ".gguf"])
def test_max_size(command, original, tmp_path, suffix):
    for name in ("mxfp4", "mxfp6"):
        command("quantize", "original", "-o", name + suffix, "--recipe", f"{name}_moe")
    limit = sum(size_of(tmp_path / f"{name}{suffix}") for name in ("mxfp4", "mxfp6")) // 2 + 30_000
    arguments = ["quantize", "original", "--calibration", "text.txt", "--max-size"]
    status, out, _ = command(*arguments, f"{limit / 1000}kB", "-o", f"mix{suffix}")
    assert status == 0 and size_of(tmp_path / f"mix{suffix}") <= limit
    mix = mx.load(f"mix{suffix}")
    assert "mxfp6_e2m3" in values_of(mix)[1].values()
    assert_same_weights(mix, mx.load("original", re.search(r"(\S+\.toml):", out)[1]))

    best = re.search(
        r"all in MXFP4, takes (.+ MB)", command(*arguments, "1kB", "-o", f"b{suffix}")[2]
    )
    assert command(*arguments, best[1], "-o", f"b{suffix}")[0] == 0


def test_max_kl(command, original, tmp_path):
    text = tmp_path / "text.txt"
    coarse, fine = (r.kl for r in mx.compare("original", ["mxfp4_moe", "mxfp6_moe"], text))
    arguments, limit = (
        ["quantize", "original", "--calibration", text, "--max-kl"],
        (coarse + fine) / 2,
    )
    assert command(*arguments, limit, "-o", "mix")[0] == 0
    assert fine < mx.compare("original", ["mix"], text)[0].kl < 1.15 * limit
    status, _, err = command(*arguments, fine / 100, "-o", "b")
    assert status == 1 and re.search("no mix reaches .* the best, of .* has", err)
    assert not (tmp_path / "b").exists()


def test_max_kl_warns_if_no_mix_has_the_margin(command, original):
    arguments = ["quantize", "original", "--calibration", "text.txt", "-o", "mix", "--max-kl"]
    least = float(re.search(r"the best, of .* has (\S+)", command(*arguments, 1e-12)[2])[1])
    status, _, err = command(*arguments, 1.01 * least)
    assert status == 0 and "barely under" in err


def test_a_file_that_ends_up_over_max_size_is_an_error(command, original, tmp_path, monkeypatch):
    command("quantize", "original", "-o", "least.gguf", "--recipe", "mxfp4_moe")
    limit = size_of(tmp_path / "least.gguf") + 100_000
    monkeypatch.setattr(SizeEstimator, "exact", lambda self, q: 0)  # Every format seems to fit.
    arguments = ["--calibration", "text.txt", "--max-size", f"{limit / 1000}kB"]
    status, _, err = command("quantize", "original", "-o", "mix.gguf", *arguments)
    assert status == 1 and "over --max-size" in err and size_of(tmp_path / "mix.gguf") > limit


@pytest.mark.parametrize(
    "text",
    [b"Text.", [b"a"], [[5, 6], [7]], [[5, 6], 7], [*torch.ones(2, 2)], [[{"role": "user"}]], {}],
)
def test_text_of_the_wrong_type(text):
    with pytest.raises(TypeError, match="give a str, a Path, or ids"):
        mx.compare(blocky("llama"), ["mxfp4"], text)


def test_max_kl_leaves_room_for_the_error_of_other_text():
    kls = [1.0, 0.9, 0.8, 0.7, 0.6]
    found = [SimpleNamespace(kl=kl, kl_standard_error=0.1) for kl in kls]
    assert cheapest_within(kls, 1.0, found.__getitem__) == (3, found[3])


def test_max_kl_gets_past_a_floor():
    predicted = [0.9**step for step in range(40)]
    found = [SimpleNamespace(kl=0.98 + kl / 10, kl_standard_error=0) for kl in predicted]
    first = next(index for index, distance in enumerate(found) if distance.kl <= 1)
    assert first <= cheapest_within(predicted, 1.0, found.__getitem__)[0] <= first + 8 < 39


def test_a_short_text_is_reported():
    with pytest.warns(UserWarning, match="gives .* of the 24,576 tokens"):
        mx.quantize_model(blocky("llama"), "mxfp4", method="search", calibration=narrow_text(512))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a --recipe"),
        (["--max-size", "big"], "such as 900MB"),
        (["--recipe", "mxfp4", "--calibration-tokens", "9"], "is for gptq"),
        (
            ["--recipe", "mxfp4", "--method", "gptq", "--calibration", "original"],
            "a folder or a pipe",
        ),
        (["--max-kl", "0"], "positive"),
        (["--recipe", "mxfp4", "--method", "awq"], "nearest, search, gptq"),
        (["--recipe", "mxfp4", "--calibration", "text.txt"], "methods search, gptq and best"),
        (["--recipe", "fp8_b128", "--method", "gptq"], "not for fp8_b128"),
        (["--recipe", "mxfp4", "--method", "gptq", "--calibration", "absent"], "absent"),
    ],
)
def test_mistakes(command, original, arguments, message):
    status, _, err = command("quantize", "original", "-o", "a", *arguments)
    assert (status, err.count("\n")) == (1, 1) and message in err
