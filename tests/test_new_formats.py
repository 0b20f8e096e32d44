"""A format that exists only as a record is right everywhere, though it has no kernels."""

import copy

import numpy as np
import pytest
import torch
from tiny_models import (
    assert_same_logits,
    assert_same_weights,
    blocky,
    trained_tokenizer,
    values_of,
)

import microscale as mx
from microscale import formats
from microscale.accuracy.rounding import gptq
from microscale.formats import E2M1, INT4, Format

pytestmark = pytest.mark.filterwarnings("ignore:.*has no kernels for", "ignore:stock transformers")

RECORDS = [
    Format("mxint4", INT4, "e8m0", 32, "rceil"),
    Format("mxfp4_b16", E2M1, "e8m0", 16, "rceil"),
]
# Each format's magnitudes, written out from its definition.
GRIDS = {"mxint4": np.arange(8) / 4, "mxfp4_b16": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])}


@pytest.fixture(params=RECORDS, ids=lambda record: record.name)
def record(request, monkeypatch):
    for table in (formats.FORMATS, formats.FORMAT_NAMES):
        monkeypatch.setitem(table, request.param.name, request.param)
    return request.param


def expected_values(x, record):
    """In float64: the smallest power of two under which nothing saturates, and nearest elements."""
    grid, blocks = GRIDS[record.name], x.double().numpy().reshape(-1, record.block)
    scale = 2 ** np.ceil(np.log2(abs(blocks).max(-1, keepdims=True) / grid[-1]))
    nearest = grid[abs(abs(blocks / scale)[..., None] - grid).argmin(-1)]
    return torch.from_numpy(np.sign(blocks) * nearest * scale).view(x.shape)


def test_values_and_matmuls_are_right_and_say_that_they_are_slow(backend, record):
    x, weights = torch.randn(5, 128), torch.randn(4, 48, 128)
    with pytest.warns(match="slow reference") if backend != "reference" else torch.no_grad():
        w = mx.prepare(mx.quantize(weights, record.name))
    values = expected_values(weights, record)
    assert torch.equal(mx.dequantize(w).double(), values)
    assert w.nbytes == weights.numel() // 2 + weights.numel() // record.block
    torch.testing.assert_close(mx.linear(x, w[1]), (x.double() @ values[1].T).float())

    other = mx.prepare(mx.quantize(weights[0], "mxfp8"))
    expected = (expected_values(x, record) @ mx.dequantize(other).double().T).float()
    torch.testing.assert_close(mx.linear(x, other, activation_format=record.name), expected)
    torch.testing.assert_close(
        mx.linear(mx.quantize(x, record.name), other, out_dtype=x.dtype), expected
    )


def test_gptq_beats_nearest_on_correlated_inputs(record):
    weights, inputs = torch.randn(1, 48, 128), torch.randn(512, 32) @ torch.randn(32, 128)
    inputs += 0.5 * torch.randn_like(inputs)
    rounded = mx.dequantize(gptq(weights, (inputs.T @ inputs)[None], record))
    errors = [
        (inputs @ (w - weights)[0].T.float()).norm()
        for w in (rounded, expected_values(weights, record))
    ]
    assert errors[0] < 0.6 * errors[1]


def test_calibration_reaches_every_weight(record):
    original, ids = blocky("mixtral"), torch.randint(3, 448, (1024,)).tolist()
    nearest, calibrated = (
        mx.quantize_model(copy.deepcopy(original), record.name, method=method, calibration=text)
        for method, text in (("search", None), ("gptq", ids))
    )
    (values, packed), others = values_of(calibrated), values_of(nearest)[0]
    assert set(packed.values()) == {record.name}
    assert all((values[name] != others[name]).float().mean() > 0.05 for name in packed)
    costs = mx.compare(original, [nearest, calibrated], ids)
    assert costs[1].kl < costs[0].kl


@pytest.mark.parametrize("name", ["folder", "file.gguf"])
def test_saving_and_loading_keep_every_value(tmp_path, record, name):
    model = mx.quantize_model(blocky("mixtral"), mx.Recipe(*[record.name] * 3))
    assert "reference" in str(mx.summary(model))
    mx.save(model, tmp_path / name, tokenizer=trained_tokenizer())
    loaded = mx.load(tmp_path / name)
    assert_same_weights(loaded, model)
    assert_same_logits(loaded, model)
    assert mx.generate(loaded, [[5, 6]], 4).token_ids == mx.generate(model, [[5, 6]], 4).token_ids
