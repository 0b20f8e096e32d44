import copy
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from oracle import ALL, assert_identical, assert_same_bytes, exact_values

import microscale as mx
from microscale.models.modules import PackedWeight


def uint8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("prepared", [False, True])
def test_indexing_follows_torch(format, prepared):
    q = mx.quantize(torch.randn(3, 131, 70) * torch.rand(3, 131, 1), format)
    values = exact_values(q).float()
    q = mx.prepare(q) if prepared else q
    mask = torch.rand(3, 131) < 0.1
    for index in (
        1,
        -1,
        slice(1, None),
        slice(0, 0),
        [2, 0],
        None,
        mask,
        (1, 130),
        (2, slice(5, None, 9)),
        (slice(None), 129),
        (torch.tensor([0, 2]), torch.tensor([7, 128])),
    ):
        assert_identical(mx.dequantize(q[index]), values[index])
    assert_identical(mx.dequantize(q[2][129]), values[2][129])
    assert len(list(q)) == len(q) == 3


@pytest.mark.parametrize("index", [(0, 0), (..., 0), (slice(None), slice(0, 32)), 9])
def test_the_last_axis_and_missing_rows_cannot_be_indexed(index):
    with pytest.raises(IndexError):
        mx.quantize(torch.ones(4, 64), "mxfp4")[index]


@pytest.mark.parametrize("format", ALL)
@pytest.mark.parametrize("rule", [None, "rceil"])
def test_a_prepared_tensor_reads_back_and_copies(backend, format, rule):
    q = mx.quantize(torch.randn(2, 160, 256), format, None if format == "nvfp4" else rule)
    prepared = mx.prepare(q)
    assert prepared.nbytes <= q.nbytes * 1.04
    assert mx.prepare(prepared) is prepared and prepared.to("cpu") is prepared
    wrapped = mx.QuantizedTensor(q.format, prepared.codes, prepared.scales, q.shape, q.global_scale)
    for same in (prepared, wrapped, copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
        assert_same_bytes(same, q)


def test_moving_to_another_device():
    moved = mx.prepare(mx.quantize(torch.ones(5, 64), "nvfp4")).to("meta")
    assert moved.device.type == moved.global_scale.device.type == "meta"
    assert (moved.shape, moved.codes.shape) == ((5, 64), (5, 32))
    with pytest.raises(TypeError, match="dequantize"):
        moved.to(torch.float16)


def test_codes_without_their_padding_are_accepted():
    q = mx.quantize(torch.randn(3, 200), "fp8_g128")
    assert_same_bytes(mx.QuantizedTensor("fp8_g128", q.codes[:, :200], q.scales), q)


@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 1), (5, 1), (2, 5, 1)])
def test_global_scales_broadcast(backend, shape):
    q = mx.quantize(torch.randn(2, 5, 32), "nvfp4")
    scale = torch.rand(shape)
    unscaled = exact_values(mx.QuantizedTensor("nvfp4", q.codes, q.scales, None, torch.ones(())))
    wrapped = mx.QuantizedTensor("nvfp4", q.codes, q.scales, global_scale=scale)
    assert_identical(mx.dequantize(wrapped), (unscaled * scale).float())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("mxfp4", uint8(4, 32), uint8(4, 1)), ValueError, r"scales has shape \[4, 1\].*\[4, 2\]"),
        (("mxfp4", uint8(4, 32), uint8(4, 2), (4, 96)), ValueError, r"codes.*\[4, 32\].*\[4, 48\]"),
        (("mxfp4", uint8(4, 32).float(), uint8(4, 2)), TypeError, "codes is torch.float32.*uint8"),
        (("mxfp4", uint8(4, 32), torch.full((4, 2), 1.5)), TypeError, "scales is torch.float32"),
        (("fp4_g32", uint8(4, 32), uint8(4, 2)), TypeError, "scales is torch.uint8.*float32"),
        (("mxfp4", uint8(4, 32), uint8(4, 2).to("meta")), ValueError, "scales is on meta.*cpu"),
        (("mxfp4", uint8(4, 0), uint8(4, 0), (4, -1)), ValueError, "negative"),
        (("mxfp4", uint8(4, 32), uint8(4, 2), None, torch.ones(())), ValueError, "has none"),
        (("nvfp4", uint8(4, 32), uint8(4, 4)), ValueError, "needs global_scale"),
        (("nvfp4", uint8(4, 32), uint8(4, 4), None, torch.ones(4)), ValueError, r"\[4\].*\[4, 1\]"),
        (("fp4_g32", uint8(1, 16), torch.ones(1, 1, requires_grad=True)), ValueError, "gradient"),
    ],
)
def test_bad_parts(arguments, error, message):
    with pytest.raises(error, match=message):
        mx.QuantizedTensor(*arguments)


def test_pickles_that_hold_each_field_as_an_attribute():
    """The file stands for what users have saved with torch.save. Never write it again."""
    saved = torch.load(Path(__file__).with_name("pickled_tensors.pt"), weights_only=False)
    for name, (q, prepared, values) in saved.items():
        assert q.format == prepared.format == name
        assert torch.equal(mx.dequantize(q), values) and torch.equal(
            mx.dequantize(prepared), values
        )


@pytest.mark.filterwarnings("ignore:these MXFP6 weights")
def test_pickles_of_mxfp6_in_its_first_prepared_layout():
    """The file stands for what users have saved with torch.save. Never write it again."""
    saved = torch.load(Path(__file__).with_name("pickled_mxfp6.pt"), weights_only=False)
    for q, prepared in saved.values():
        for same in (prepared, mx.prepare(prepared)):
            assert torch.equal(same.codes, q.codes) and torch.equal(same.scales, q.scales)
            assert torch.equal(same[1][3:18].codes, q.codes[1, 3:18])
            assert torch.equal(mx.linear(torch.eye(40), same[1]), mx.dequantize(q[1]).T)


def test_a_pickled_model_takes_the_present_layout_of_mxfp6():
    saved = torch.load(Path(__file__).with_name("pickled_mxfp6.pt"), weights_only=False)
    q, older = next(pair for pair in saved.values() if pair[0].format == "mxfp6_e2m3")
    with pytest.warns(UserWarning, match="earlier layout"):
        mx.linear(torch.eye(40), older[1])
    weight = PackedWeight(q, torch.float32)
    weight.tensor = older
    revived = pickle.loads(pickle.dumps(weight))
    with warnings.catch_warnings(action="error"):
        assert torch.equal(mx.linear(torch.eye(40), revived.tensor[1]), mx.dequantize(q[1]).T)
