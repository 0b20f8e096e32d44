import json
import math

import pytest
import torch
from tiny_models import SAMPLE_TEXT, blocky, sentencepiece_tokenizer, trained_tokenizer, twin

import microscale as mx
from microscale.accuracy import reference, text
from microscale.checkpoints.saving import checkpoint_of

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")


@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss", "qwen3"])
@torch.no_grad()
def test_every_figure_against_float64(architecture, monkeypatch):
    monkeypatch.setattr(reference, "_PART_TOKENS", 192)
    model, ids = blocky(architecture), torch.randint(448, (8, 64))
    (result,) = mx.compare(model, ["mxfp4"], ids.flatten().tolist() + [5] * 9, layers=True)

    quantized = twin(model, "mxfp4", "mxfp4")
    outputs, chosen = [], []
    for each in (model, quantized):
        chosen.append([])
        for name, module in each.named_modules():
            if name.endswith(".experts"):  # whose second argument is each token's experts
                module.register_forward_pre_hook(
                    lambda _, args: chosen[-1].extend(args[1].tolist())
                )
        outputs.append(each(ids))
    p, q = (output.logits.double().log_softmax(-1) for output in outputs)
    kl = (p.exp() * (p - q)).sum(-1).flatten()
    losses = [-x[:, :-1].gather(2, ids[:, 1:, None]).mean() for x in (p, q)]
    expected = {
        "tokens": 512,
        "kl": kl.mean(),
        "kl_standard_error": kl.view(4, -1).mean(1).std() / 2,
        "kl_p99": kl.sort().values[506],
        "original_perplexity": losses[0].exp(),
        "perplexity": losses[1].exp(),
        "same_top_token": (p.argmax(-1) == q.argmax(-1)).double().mean(),
    }
    if architecture != "qwen3":
        first, second = chosen
        changed = sum(len({*a} - {*b}) for a, b in zip(first, second, strict=True))
        expected["routing_changed"] = changed / (2 * len(first))
    for name, value in expected.items():
        assert getattr(result, name) == pytest.approx(float(value), rel=1e-3), name
    name = next(name for name in result.layer_sqnr if "1." in name and "down_proj" in name)
    weight, rounded = model.get_parameter(name), quantized.get_parameter(name)
    sqnr = 20 * math.log10(weight.norm() / (weight - rounded).norm())
    assert result.layer_sqnr[name] == pytest.approx(sqnr, abs=1e-3)


@pytest.mark.parametrize("build", [trained_tokenizer, sentencepiece_tokenizer])
def test_reading_in_pieces_changes_no_token(build, monkeypatch, tmp_path):
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 300)
    tokenizer, words = build(), SAMPLE_TEXT.replace("\r", "")
    (tmp_path / "windows.txt").write_text(words, encoding="utf-8-sig", newline="\r\n")
    rows = torch.stack(
        [*text.windows(checkpoint_of(blocky("llama"), tokenizer), tmp_path / "windows.txt")]
    )
    if build is sentencepiece_tokenizer:
        assert (rows[:, 0] == tokenizer.bos_token_id).all()
        rows = rows[:, 1:]
    expected = tokenizer(words, add_special_tokens=False).input_ids
    assert rows.flatten().tolist() == expected[: rows.numel()] and len(expected) - rows.numel() < 64


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocky("mixtral").save_pretrained("original")
    trained_tokenizer().save_pretrained("original")
    (tmp_path / "text.txt").write_text(SAMPLE_TEXT[:1000], encoding="utf-8")
    return tmp_path


def test_the_command(command, folder):
    command("quantize", "original", "-o", "saved.gguf", "--recipe", "mxfp4_moe")
    candidates = ["mxfp4_moe", "saved.gguf", "mxfp8", "original"]
    status, out, _ = command("compare", "original", *candidates, "--text", "text.txt", "--json")
    recipe, saved, wide, same = json.loads(out)
    assert status == 0 and (recipe["kl"], recipe["bytes"]) == (saved["kl"], saved["bytes"])
    assert same["kl"] < 1e-6 < wide["kl"] < recipe["kl"] and same["bits_per_weight"] == 32

    status, out, err = command(
        "compare", "original", "mxfp6", "--max-tokens", 128, "--layers", "--plot", "a.svg"
    )
    assert status == 0 and "sampled from the original" in err
    assert "On 128 tokens" in out and "experts.down_proj" in out
    assert "mxfp6" in (folder / "a.svg").read_text()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b" \n", "text.txt is empty"),
        (b"a few words", "text.txt is too short: it has"),
        ("café ".encode("latin-1") * 99, "not UTF-8"),
        (SAMPLE_TEXT[:900].encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_bad_text(command, folder, contents, message):
    (folder / "text.txt").write_bytes(contents)
    status, out, err = command("compare", "original", "mxfp4", "--text", "text.txt")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_different_tokenizers_are_not_compared(command, folder):
    mx.save(mx.load("original"), "other", tokenizer=sentencepiece_tokenizer())
    assert (
        "different tokenizers" in command("compare", "original", "other", "--text", "text.txt")[2]
    )


def test_none_measures_with_exact_activations():
    model, ids = blocky("llama"), list(range(64))
    rounding = mx.Recipe(linear="mxfp6", activation_format="mxfp4")
    exact, rounded = mx.compare(model, ["mxfp6", rounding], ids)
    (found,) = mx.compare(model, [rounding], ids, activation_format="None")
    assert found.kl == exact.kl < rounded.kl
