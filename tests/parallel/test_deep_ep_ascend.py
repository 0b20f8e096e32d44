import math
import os
from unittest import mock

import numpy as np
import oracle
import pytest
import torch

from microscale.compat import deep_ep
from microscale.compat.deep_ep_ascend import Buffer

HIDDEN, EXPERTS = 96, 6
# Each mode's dtype, the oracle's name for its element, and that element's largest value.
MODES = {
    "bf16": (torch.bfloat16, None, None),
    "int8": (torch.int8, None, 127),
    "pertoken_fp8_e4m3": (torch.float8_e4m3fn, "mxfp8_e4m3", 448),
    "mx_fp8_e4m3": (torch.float8_e4m3fn, "mxfp8_e4m3", 448),
    "mx_fp8_e5m2": (torch.float8_e5m2, "mxfp8_e5m2", 57344),
    "mx_fp4_e2m1": (torch.float4_e2m1fn_x2, "mxfp4", 6),
}


def inputs(rank):
    """Returns 9 or 6 tokens for 3 experts. Some ids are skipped, and none is 1."""
    generator, tokens = torch.Generator().manual_seed(rank), 9 - 3 * rank
    x = torch.randn(tokens, HIDDEN, generator=generator).bfloat16()
    ids = torch.rand(tokens, EXPERTS, generator=generator).topk(3).indices
    return x, ids.masked_fill(ids == 1, -1), torch.rand(tokens, 3, generator=generator)


def groups_for(rank):
    """Returns the tokens that each source rank has for each of this rank's experts, in order."""
    experts, sources = range(3 * rank, 3 * rank + 3), [inputs(0), inputs(1)]
    return [x[(ids == expert).any(1)] for expert in experts for x, ids, _ in sources]


def rounded(x, mode):
    """Returns in float64 the values that `mode` keeps of x."""
    (_, element, largest), values = MODES[mode], x.float().numpy()
    if mode.startswith("mx"):
        blocks = values.astype(float).reshape(len(x), -1, 32)
        exponents = np.floor(np.log2(np.abs(blocks).max(2, keepdims=True)))
        scales = np.exp2(exponents - math.floor(math.log2(largest)))
        values = (oracle.nearest_elements(element, blocks / scales) * scales).reshape(x.shape)
    elif largest:
        multipliers = np.float32(largest) / np.abs(values).max(1, keepdims=True)
        values = values * multipliers
        values = oracle.nearest_elements(element, values) if element else np.rint(values)
        values = values.astype(float) * (np.float32(1) / multipliers)
    return torch.from_numpy(values).double()


def decoded(received, mode):
    if mode == "bf16":
        return received.double()
    data, scales = received
    assert data.dtype == MODES[mode][0]
    if not mode.startswith("mx"):
        assert (scales.shape, scales.dtype) == ((len(data),), torch.float32)
        return data.double() * scales.double()[:, None]
    assert (scales.shape, scales.dtype) == ((len(data) * HIDDEN // 32,), torch.float8_e8m0fnu)
    codes = data.view(torch.uint8)
    if mode == "mx_fp4_e2m1":
        codes = torch.stack([codes & 15, codes >> 4], 2)
    elements = torch.from_numpy(oracle.element_values(MODES[mode][1], codes)).view(-1, 32)
    return (elements * 2 ** (scales.view(torch.uint8).double()[:, None] - 127)).view(-1, HIDDEN)


def dispatch(buffer, x, ids, weights=None, **options):
    per_rank, _, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    assert is_in_rank.dtype == torch.int32
    return buffer.dispatch(x, None, per_rank, None, is_in_rank, per_expert, ids, weights, **options)


@pytest.mark.parametrize("mode", MODES)
def test_both_dispatches_give_a_row_for_each_expert_without_being_waited_for(on_ranks, mode):
    def run(rank):
        buffer, (x, ids, weights), groups = Buffer(None), inputs(rank), groups_for(rank)
        rows, sizes = rounded(torch.cat(groups), mode), np.array([len(group) for group in groups])
        counts = sizes.reshape(3, 2).sum(1).tolist()
        # Expert e multiplies by e + 1, so that a weight on the wrong row shows.
        factors = (3 * rank + 1 + torch.repeat_interleave(torch.tensor(counts)))[:, None]
        expected = rounded(x, mode) * (weights.double() * (ids + 1)).sum(1, True)

        for waiting in ({"async_finish": True}, {"return_recv_hook": True}):
            came, found, handle, *_ = buffer.low_latency_dispatch(
                x, ids, 10, EXPERTS, topk_weights=weights, quant_mode=mode, **waiting
            )
            outputs = decoded(came, mode)
            assert outputs.shape == (60, HIDDEN) and torch.equal(outputs[: len(rows)], rows)
            assert found.tolist() == handle[5].tolist() == counts
            assert handle[1].tolist() == sizes.cumsum().tolist()
            assert (*handle[2:5], *handle[6:]) == (10, HIDDEN, EXPERTS, None)
            outputs[: len(rows)] *= factors
            out = torch.zeros(10, HIDDEN)
            y, *_ = buffer.low_latency_combine(
                outputs.float(), ids, weights, handle, out=out, **waiting
            )
            torch.testing.assert_close(y, expected.float())
            assert torch.equal(out[: len(x)], y)

        came, _, _, found, handle, _ = dispatch(
            buffer, x, ids, weights, quant_mode=mode, expert_alignment=128, async_finish=True
        )
        assert found == counts and torch.equal(decoded(came, mode), rows)
        assert len(handle) == 8 and handle[6] is ids and handle[7] is weights
        y, summed, _ = buffer.combine((rows * factors).float(), handle, async_finish=True)
        torch.testing.assert_close(y, expected.float())
        assert summed is None

    on_ranks(2, run)


def test_the_other_ways_to_choose_a_mode(on_ranks):
    def run(rank):
        buffer, (x, ids, _), rows = Buffer(None), inputs(rank), torch.cat(groups_for(rank))
        for flags, mode in [
            ((), "int8"),
            ((False, False, True), "bf16"),
            ((True, False, True), "mx_fp8_e4m3"),
            ((False, False, False, True), "mx_fp4_e2m1"),
        ]:
            came = buffer.low_latency_dispatch(x, ids, 9, EXPERTS, None, *flags)[0]
            assert torch.equal(decoded(came, mode)[: len(rows)], rounded(rows, mode))
        for mode in ("int8", "mx_fp8_e4m3", "mx_fp8_e5m2", "mx_fp4_e2m1"):
            came = dispatch(buffer, (x, torch.empty(0, dtype=MODES[mode][0])), ids)[0]
            assert torch.equal(decoded(came, mode), rounded(rows, mode))
        (data, scales), *_, handle, _ = dispatch(buffer, (x.to(torch.float8_e4m3fn), x[:, :3]), ids)
        assert torch.equal(data.double(), rows.to(data.dtype).double())
        assert torch.equal(scales, rows[:, :3])
        assert torch.equal(buffer.dispatch(-x, handle)[0], -rows)

    on_ranks(2, run)


def test_the_ports_environment_variables(on_ranks):
    variables = {
        "DEEP_NORMAL_MODE_USE_INT8_QUANT": "1",
        "MOE_EXPERT_TOKEN_NUMS_TYPE": "0",
        "DEEPEP_NORMAL_LONG_SEQ_ROUND": "3",
        "DEEPEP_NORMAL_LONG_SEQ_PER_ROUND_TOKENS": "4",
    }

    def run(rank):
        buffer, (x, ids, _), groups = Buffer(None), inputs(rank), groups_for(rank)
        ends = np.cumsum([len(group) for group in groups])[1::2].tolist()
        with mock.patch.dict(os.environ, variables):
            by_round = [int((ids[t : t + 4] == e).sum()) for t in (0, 4, 8) for e in range(EXPERTS)]
            assert buffer.get_dispatch_layout(ids, EXPERTS)[2].tolist() == by_round
            came, _, _, counts, *_ = dispatch(buffer, x, ids)
            assert torch.equal(decoded(came, "int8"), rounded(torch.cat(groups), "int8"))
            assert counts == buffer.low_latency_dispatch(x, ids, 9, EXPERTS)[1].tolist() == ends
            os.environ["MOE_SHARED_EXPERT_RANK_NUM"] = str(rank)
            with pytest.raises((ValueError, NotImplementedError), match="RANK_NUM is not"):
                buffer.low_latency_dispatch(x, ids, 9, EXPERTS)

    on_ranks(2, run)


def test_repeated_experts_and_ranks_without_tokens(on_ranks):
    def run(rank):
        buffer, x = Buffer(None), inputs(0)[0][: 2 * rank]
        ids = torch.tensor([[2, 2], [0, -1]])[: 2 * rank]
        came, _, _, counts, handle, _ = dispatch(buffer, x, ids, quant_mode="mx_fp4_e2m1")
        assert (len(came[0]), counts) == [(3, [1, 0, 2]), (1, [0, 0, 0])][rank]
        outputs = decoded(came, "mx_fp4_e2m1").float()
        y, *_ = buffer.combine(outputs, handle, bias=torch.ones(len(x), HIDDEN))
        assert y.shape == x.shape
        if rank:  # without weights, each row counts once
            assert torch.equal(y.double(), rounded(x, "mx_fp4_e2m1") * torch.tensor([[2], [1]]) + 1)

    on_ranks(2, run)


def test_tokens_that_are_zero_tiny_or_not_finite(on_ranks):
    def run(rank):
        x, ids = torch.ones(4, HIDDEN), torch.zeros(4, 1, dtype=torch.int64)
        x[0], x[1], x[2, 3], x[3, 3] = 0, 2.0**-123, math.nan, math.inf
        for mode in ("int8", "pertoken_fp8_e4m3"):
            came = Buffer(None).low_latency_dispatch(x, ids, 4, 1, quant_mode=mode)[0]
            values = decoded(came, mode)
            assert torch.equal(values[:2], x[:2].double()) and not values[2:].isfinite().any()

    on_ranks(1, run)


def test_the_layout_argument_reaches_the_port_and_keeps_a_subclass(on_ranks):
    def run(rank):
        class Counting(deep_ep.Buffer):
            def dispatch(self, *arguments, **options):
                return len(super().dispatch(*arguments, **options)[0])

        x, ids, _ = inputs(rank)
        assert type(deep_ep.Buffer(None, layout="ascend")) is Buffer
        assert dispatch(Counting(None, layout="ascend"), x, ids) == sum(map(len, groups_for(rank)))
        with pytest.raises(ValueError, match="this class has 'ascend'"):
            Buffer(None, layout="deepep")

    on_ranks(2, run)


def test_one_ranks_error_raises_everywhere(on_ranks):
    def run(rank):
        buffer, (x, ids, weights) = Buffer(None, timeout=5), inputs(rank)
        came, *_, handle, _ = dispatch(buffer, x, ids, weights)
        fast_handle = buffer.low_latency_dispatch(x, ids, 9, EXPERTS)[2]
        slow, back = {"buffer": buffer, "x": x, "ids": ids}, {"x": came, "handle": handle}
        fast = {"x": x, "topk_idx": ids, "num_max_dispatch_tokens_per_rank": 9, "num_experts": 6}
        for call, good, bad, message in [
            (dispatch, slow, {"quant_mode": "fp8"}, "quant_mode is 'fp8'"),
            (dispatch, slow, {"quant_mode": "int8"}, "disagree on the parts of a token"),
            (dispatch, slow, {"ids": ids + 6}, "outside -1 to 5"),
            (dispatch, slow, {"x": (x, x[1:])}, "one row for each token"),
            (dispatch, slow, {"weights": weights[1:]}, "weights has shape"),
            (buffer.combine, back, {"x": came[1:]}, "outputs has shape"),
            (buffer.combine, back, {"handle": fast_handle}, "must be from dispatch"),
            (buffer.low_latency_dispatch, fast, {"topk_idx": ids * 0}, "an expert twice"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                call(**good | (bad if rank else {}))
        buffer.combine(**back)

    on_ranks(2, run)


@pytest.mark.parametrize(("mode", "width"), [("mx_fp8_e4m3", 80), ("mx_fp4_e2m1", 40)])
def test_the_padding_of_a_last_block_is_not_sent_as_data(on_ranks, mode, width):
    def run(rank):
        x, ids, _ = inputs(rank)
        (data, _), *_ = Buffer(None).low_latency_dispatch(
            x[:, :80], ids, 10, EXPERTS, quant_mode=mode
        )
        return data.shape[1]

    assert on_ranks(2, run) == [width] * 2
