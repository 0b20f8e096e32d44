"""A format that is only a record in FORMATS must save and load exactly, or be refused."""

import pytest
import torch
from tiny_models import assert_same_weights, blocky, trained_tokenizer, values_of

import microscale as mx
from microscale import formats, rollout
from microscale.models.modules import PackedWeight

pytestmark = pytest.mark.filterwarnings("ignore:stock transformers")
RECORDS = [
    formats.Format("mxint4", formats.INT4, "e8m0", 32, "rceil"),
    formats.Format("mxfp4_g16", formats.E2M1, "e8m0", 16, "even"),
]
NAMES = [record.name for record in RECORDS]


@pytest.fixture(autouse=True)
def new_records(monkeypatch):
    for record in RECORDS:
        monkeypatch.setitem(formats.FORMATS, record.name, record)
        monkeypatch.setitem(formats.FORMAT_NAMES, record.name, record)
    with mx.use_backend("reference"):
        yield


@pytest.mark.parametrize("output", ["folder", "model.gguf"])
@pytest.mark.parametrize("format", NAMES)
def test_a_new_format_comes_back(tmp_path, format, output):
    for index, layers in enumerate((format, "mxfp4")):
        model = mx.quantize_model(blocky("mixtral"), mx.Recipe(layers, layers, format))
        mx.save(model, tmp_path / f"{index}{output}", tokenizer=trained_tokenizer())
        assert_same_weights(mx.load(tmp_path / f"{index}{output}"), model)


def test_a_code_that_quantize_never_makes_keeps_its_value(tmp_path):
    model = mx.quantize_model(blocky("llama"), "mxint4")
    weight = next(module for module in model.modules() if isinstance(module, PackedWeight))
    codes = weight.tensor.codes.clone()
    codes[0, 0] = 0x18  # The elements are -8 and 1.
    weight.overwrite(mx.QuantizedTensor("mxint4", codes, weight.tensor.scales.clone()))
    mx.save(model, tmp_path / "model.gguf", tokenizer=trained_tokenizer())
    loaded = mx.load(tmp_path / "model.gguf")
    torch.testing.assert_close(values_of(loaded)[0], values_of(model)[0], rtol=0, atol=0)


@pytest.mark.parametrize("format", NAMES)
def test_other_engines_are_not_sent_a_new_format(format):
    with pytest.raises(ValueError, match=f"would be {format}"):
        rollout.quantize_weights([], blocky("llama").config, format)
