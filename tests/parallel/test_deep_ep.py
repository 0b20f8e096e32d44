import math
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist

import microscale as mx
from microscale.compat import deep_ep
from microscale.compat.deep_ep import Buffer, Config

TOKENS, HIDDEN, EXPERTS, TOP_K = 16, 7168, 16, 8


def inputs(rank):
    generator = torch.Generator().manual_seed(rank)
    x = torch.randn(TOKENS, HIDDEN, generator=generator).bfloat16()
    ids = torch.rand(TOKENS, EXPERTS, generator=generator).topk(TOP_K).indices
    return x, ids, torch.randn(TOKENS, TOP_K, generator=generator).abs()


def cosine_difference(found, expected):
    a, b = found.double() + 1, expected.double() + 1
    return float(1 - 2 * (a * b).sum() / (a * a + b * b).sum())


@pytest.mark.parametrize(
    ("flags", "format", "dtype", "width", "limits"),
    [
        ({"use_mxfp4": True}, "mxfp4", torch.float4_e2m1fn_x2, 3584, (0.0062, 0.0068)),
        ({"use_ue8m0": True}, "mxfp8_e4m3", torch.float8_e4m3fn, 7168, (3.9e-4, 4.5e-4)),
        ({"quant_mode": "mx_fp8_e5m2"}, "mxfp8_e5m2", torch.float8_e5m2, 7168, (4e-4, 2e-3)),
        ({}, "int8", torch.int8, 7168, (1e-6, 1e-4)),
        ({"use_fp8": False}, None, torch.bfloat16, 7168, (0, 1e-5)),
    ],
)
def test_the_ascend_ports_case(on_ranks, flags, format, dtype, width, limits):
    def run(rank):
        buffer, (x, ids, weights) = (
            Buffer(None, low_latency_mode=True, layout="ascend"),
            inputs(rank),
        )
        came, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, TOKENS, EXPERTS, **flags
        )
        data, scales = came if format else (came, None)
        assert (data.shape, data.dtype, hook) == ((256, width), dtype, None)
        assert (counts.shape, counts.dtype) == ((8,), torch.int64)
        if format == "int8":
            data = data * scales[:, None]
        elif format:
            assert (scales.shape, scales.dtype) == ((57344,), torch.float8_e8m0fnu)
            parts = data.view(torch.uint8), scales.view(torch.uint8).view(256, -1)
            data = oracle.exact_values(mx.QuantizedTensor(format, *parts))
        y, _, _ = buffer.low_latency_combine(data.bfloat16(), ids, weights, handle)
        return cosine_difference(y, x.float() * weights.sum(1, True))

    assert all(limits[0] <= difference <= limits[1] for difference in on_ranks(2, run))


@pytest.mark.parametrize(
    "flags", [{"use_fp8": False}, {}, {"round_scale": True, "use_ue8m0": True}]
)
def test_the_padded_layout_with_hooks_events_and_out(on_ranks, flags):
    def run(rank):
        buffer, (x, ids, weights), seen = (
            Buffer(None),
            inputs(rank),
            torch.ones(8, dtype=torch.int32),
        )
        came, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, 20, EXPERTS, seen, return_recv_hook=True, **flags
        )
        hook()
        if flags.get("use_fp8", True):
            scales = came[1]
            if "use_ue8m0" in flags:
                assert (scales.shape, scales.dtype) == ((8, 40, 14), torch.int32)
                scales = 2.0 ** (scales.view(torch.uint8) - 127.0)
            came = came[0].float() * scales.repeat_interleave(128, 2)
        assert came.shape == (8, 40, HIDDEN) and counts.dtype == torch.int32
        assert torch.equal(seen, counts + 1)
        for local, count in enumerate(counts):
            sent = [
                own[(chosen == 8 * rank + local).any(1)] for own, chosen, _ in map(inputs, (0, 1))
            ]
            torch.testing.assert_close(
                came[local, :count].float(), torch.cat(sent).float(), rtol=2**-4, atol=1e-4
            )

        out = torch.zeros_like(x)
        y, event, _ = buffer.low_latency_combine(
            came.bfloat16(), ids, weights, handle, async_finish=True, out=out
        )
        event.current_stream_wait()
        assert y is out and cosine_difference(y, x.float() * weights.sum(1, True)) < 2e-3
        with pytest.raises(ValueError, match="over the capacity of 8"):
            buffer.low_latency_dispatch(x[: 8 + rank], ids[: 8 + rank], 8, EXPERTS, **flags)

    on_ranks(2, run)


def test_the_normal_calls(on_ranks):
    def run(rank):
        def sparse(source):
            x, ids, weights = inputs(source)
            return x.float(), ids[:, :2].masked_fill(weights[:, :2] < 0.2, -1), weights[:, :2]

        buffer, (x, ids, weights) = Buffer(None), sparse(rank)
        per_rank, _, per_expert, is_in_rank, event = buffer.get_dispatch_layout(ids, EXPERTS)
        assert per_expert.tolist() == [int((ids == e).sum()) for e in range(EXPERTS)]
        layout = {
            "num_tokens_per_rank": per_rank,
            "is_token_in_rank": is_in_rank,
            "num_tokens_per_expert": per_expert,
        }
        came, local_ids, routing_weights, counts, handle, _ = buffer.dispatch(
            x,
            topk_idx=ids,
            topk_weights=weights,
            expert_alignment=4,
            previous_event=event,
            **layout,
        )
        all_x, all_ids, _ = (torch.cat(parts) for parts in zip(*map(sparse, range(4)), strict=True))
        is_ours = all_ids // 4 == rank
        assert torch.equal(came, all_x[is_ours.any(1)])
        assert torch.equal(local_ids, (all_ids % 4).where(is_ours, -1)[is_ours.any(1)])
        assert counts == [(int((all_ids == 4 * rank + e).sum()) + 3) // 4 * 4 for e in range(4)]
        assert torch.equal(buffer.dispatch((x, -x), handle)[0][1], -came)

        y, summed, _ = buffer.combine(came, handle, routing_weights, bias=torch.ones_like(x))
        torch.testing.assert_close(y, x * is_in_rank.sum(1, True) + 1)
        assert torch.equal(summed, weights * (ids >= 0))

    on_ranks(4, run)


def test_the_calls_that_size_and_tune_a_buffer(on_ranks):
    def run(rank):
        Buffer.set_num_sms(24)
        configs = [Buffer.get_dispatch_config(2), Buffer.get_combine_config(2), Config(24, 8, 256)]
        nvl = max(config.get_nvl_buffer_size_hint(2 * HIDDEN, 2) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(2 * HIDDEN, 2) for config in configs)
        rdma += Buffer.get_low_latency_rdma_size_hint(TOKENS, HIDDEN, 2, EXPERTS)
        buffer = Buffer(dist.group.WORLD, nvl, rdma, True, num_qps_per_rank=8, allow_mnnvl=False)
        assert (buffer.rank, buffer.group_size, buffer.num_rdma_bytes) == (rank, 2, rdma)
        buffer.clean_low_latency_buffer(TOKENS, HIDDEN, EXPERTS)
        x, ids, _ = inputs(rank)
        with Buffer.capture():
            counts = buffer.low_latency_dispatch(x, ids, TOKENS, EXPERTS)[1]
        buffer.destroy()
        return int(counts.sum()), Buffer.num_sms

    (first, sms), (second, _) = on_ranks(2, run)
    assert (first + second, sms) == (2 * TOKENS * TOP_K, 24)


def test_one_ranks_error_raises_everywhere(on_ranks):
    def run(rank):
        buffer, x, weights = Buffer(None, timeout=5), torch.ones(2, 128), torch.ones(2, 1)
        ids = torch.tensor([[0], [2]])

        def normal(ids, **changes):
            *_, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, 4)
            layout = {"num_tokens_per_expert": per_expert, "is_token_in_rank": is_in_rank}
            return buffer.dispatch(x, **layout | changes)

        def low_latency(most=2, weights=weights, out=None):
            came, _, handle, *_ = buffer.low_latency_dispatch(x, ids, most, 4, use_fp8=False)
            buffer.low_latency_combine(came, ids, weights, handle, out=out)

        came, *_, handle, _ = [normal(ids), normal(ids.flip(0))][rank]
        wide = torch.ones(2, 2 + rank, dtype=torch.bool)
        for call, message in [
            (lambda: buffer.combine(came, handle), "dispatch to combine"),
            (lambda: normal(ids, is_token_in_rank=wide), "is_token_in_rank has shape"),
            (lambda: normal(ids) if rank else buffer.dispatch(x, handle), "number of experts"),
            (lambda: low_latency(most=[2, 2.5][rank]), "capacity is 2.5"),
            (lambda: low_latency(weights=weights[rank:]), "expert_weights has shape"),
            (lambda: low_latency(out=x[rank:].clone()), "out has shape"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        low_latency()

    on_ranks(2, run)


def small(rank, hidden=128):
    """Returns 5 or 3 tokens for 3 of 6 experts. Some ids are skipped, and none is 4."""
    generator, tokens = torch.Generator().manual_seed(rank), 5 - 2 * (rank % 2)
    x = torch.randn(tokens, hidden, generator=generator).bfloat16()
    ids = torch.rand(tokens, 6, generator=generator).topk(3).indices.to(deep_ep.topk_idx_t)
    return x, ids.masked_fill(ids == 4, -1), torch.rand(tokens, 3, generator=generator)


def normal_dispatch(buffer, x, ids, weights=None, **options):
    per_rank, _, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, 6, None, False, False)
    layout = per_rank, None, is_in_rank, per_expert
    return buffer.dispatch(x, None, *layout, ids, weights, **options)


def test_positional_flags_the_handle_and_the_zero_copy_buffer(on_ranks):
    def run(rank):
        buffer, (x, ids, weights) = Buffer(None), small(rank)
        came, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, 7, 6, None, None, False, False, False, False, True
        )
        hook()
        token_indices, ranges, *sizes = handle
        assert sizes == [7, 128, 6] and isinstance(handle, tuple)
        assert (token_indices.shape, token_indices.dtype) == ((2, 21), torch.int32)
        assert (ranges.shape, ranges.dtype) == ((2, 3), torch.int64)
        for local in range(2):
            first = 0
            for source, (theirs, chosen, _) in enumerate(map(small, range(3))):
                tokens = (chosen == 2 * rank + local).any(1).nonzero()[:, 0]
                assert divmod(int(ranges[local, source]), 2**32) == (first, len(tokens))
                rows, first = slice(first, first + len(tokens)), first + len(tokens)
                assert token_indices[local, rows].tolist() == tokens.tolist()
                assert torch.equal(came[local, rows], theirs[tokens])
            assert counts[local] == first

        expected = x.double() * (weights * (ids >= 0)).sum(1, True)
        for is_lent, zero_copy, factor in [(True, True, 2), (True, False, 1), (False, True, 1)]:
            if is_lent:
                buffer.get_next_low_latency_combine_buffer(handle)[:] = 2 * came
            y, event, hook = buffer.low_latency_combine(
                came, ids, weights, handle, False, zero_copy, True, overlap=False, num_sms=3
            )
            event.current_stream_wait()
            assert hook is None
            torch.testing.assert_close(y.double(), factor * expected, rtol=2**-7, atol=0)

    on_ranks(3, run)


def test_a_later_call_finishes_an_asynchronous_one(on_ranks):
    def run(rank):
        buffer, (x, ids, weights) = Buffer(None), small(rank)
        outs = torch.zeros(2, *x.shape, dtype=x.dtype)
        came, _, handle, *_ = buffer.low_latency_dispatch(x, ids, 5, 6, use_fp8=False)
        for out in outs:
            event = buffer.low_latency_combine(
                came, ids, weights, handle, async_finish=True, out=out
            )[1]
        event.current_stream_wait()
        assert outs[0].any() and torch.equal(outs[0], outs[1])

    on_ranks(2, run)


def test_fp8_has_deepeps_bytes(on_ranks):
    def run(rank):
        x = torch.randn(64, 1024).bfloat16()
        x[0, :128], x[1, :128], x[2, 0], x[3, 0], x[4, 0] = 0, 1e-6, 896, math.nan, math.inf
        blocks = x.float().numpy().reshape(64, 8, 128)
        amax = np.maximum(np.abs(blocks).max(2, keepdims=True), np.float32(1e-4))
        is_finite, ids = np.isfinite(amax), torch.zeros(64, 1, dtype=torch.int64)
        amax, blocks = np.where(is_finite, amax, np.float32(1)), np.where(is_finite, blocks, 0)
        for round_scale, use_ue8m0 in [(False, False), (True, False), (True, True)]:
            (data, found), *_ = Buffer(None).low_latency_dispatch(
                x, ids, 64, 1, round_scale=round_scale, use_ue8m0=use_ue8m0
            )
            scales, values = amax * np.float32(1 / 448), blocks * (np.float32(448) / amax)
            if round_scale:
                scales = np.exp2(np.ceil(np.log2(amax.astype(float) / 448)))
                values = blocks / scales
            if use_ue8m0:
                exponents = found.view(torch.uint8).double()
                found = (2 ** (exponents - 127)).where(exponents < 255, math.nan)
            found = found.double().numpy().reshape(scales.shape)
            assert np.array_equal(np.isfinite(found), is_finite)
            assert np.array_equal(found[is_finite], scales[is_finite])
            elements = data.double().numpy().reshape(blocks.shape)
            expected = oracle.nearest_elements("mxfp8_e4m3", values)
            assert np.array_equal(elements[is_finite[..., 0]], expected[is_finite[..., 0]])

    on_ranks(1, run)


def test_nvfp4_with_a_given_global_scale(on_ranks):
    def run(rank):
        # Expert 0 of each rank gets 140 rows of 5 blocks, so both axes end inside a second tile.
        x, ids, global_scale = torch.randn(140, 80), torch.tensor([[0, 2]] * 70), 64.0
        x[3, 5], x[4, :16], x[5, 17] = 1000, 0, math.inf  # 1000 is past the largest value, 42
        (codes, tiles), counts, *_ = Buffer(None).low_latency_dispatch(
            *(x.chunk(2)[rank], ids, 70, 4),
            use_fp8=False,
            use_nvfp4=True,
            x_global_scale=torch.full((2,), global_scale),
        )
        assert (codes.shape, codes.dtype, counts.tolist()) == ((140, 40, 2), torch.uint8, [140, 0])
        assert (tiles.shape, tiles.dtype) == ((32, 4, 2, 4, 2, 2), torch.float8_e4m3fn)
        assert codes.permute(2, 0, 1).is_contiguous()
        assert tiles.permute(5, 2, 4, 0, 1, 3).is_contiguous()
        row, block = torch.arange(140)[:, None], torch.arange(5)
        found = tiles.double()[row % 32, row // 32 % 4, row // 128, block % 4, block // 4, 0]
        assert found.isnan().nonzero().tolist() == [[5, 1]]

        blocks = x.double().nan_to_num(posinf=0).numpy().reshape(140, 5, 16)
        scales = oracle.nearest_elements("mxfp8_e4m3", np.abs(blocks).max(2) / 6 * global_scale)
        elements = blocks * global_scale / np.where(scales > 0, scales, 1)[..., None]
        expected = oracle.nearest_elements("mxfp4", elements) * scales[..., None] / global_scale
        nibbles = torch.stack([codes[..., 0] & 15, codes[..., 0] >> 4], 2).view(140, 5, 16)
        values = oracle.element_values("mxfp4", nibbles) * found.numpy()[..., None] / global_scale
        expected[5, 1] = math.nan
        assert np.array_equal(values, expected, equal_nan=True) and values[3, 0, 5] == 42

    on_ranks(2, run)


def test_num_worst_tokens_and_the_normal_handle(on_ranks):
    def run(rank):
        buffer, (x, ids, weights) = Buffer(None), small(rank)
        # needs[i][j] marks the tokens of rank i that go to rank j.
        needs = [[(small(i)[1] // 2 == j).any(1) for j in range(3)] for i in range(3)]
        sources = torch.cat([row[rank].nonzero()[:, 0] for row in needs])
        traffic = torch.tensor([[int(marks.sum()) for marks in row] for row in needs])
        *exact, _, handle, _ = normal_dispatch(buffer, x, ids, weights)
        assert len(handle) == 6 and handle[0].tolist() == traffic.cumsum(0).tolist()
        assert handle[3].tolist() == sources.tolist()

        *padded, counts, handle, _ = normal_dispatch(buffer, x, ids, weights, num_worst_tokens=15)
        assert counts == [] and len(sources) < 15
        for part, long, filling in zip(exact, padded, (0, -1, 0), strict=True):
            assert len(long) == 15 and torch.equal(long[: len(sources)], part)
            assert (long[len(sources) :] == filling).all()
        assert torch.equal(buffer.dispatch(-x, handle)[0], -padded[0])
        outputs = padded[0].float()
        outputs[len(sources) :] = math.nan
        y, summed, _ = buffer.combine(outputs, handle, padded[2])
        assert torch.equal(y, x.float() * torch.stack(needs[rank]).sum(0)[:, None])
        assert torch.equal(summed, weights * (ids >= 0))

        with pytest.raises(ValueError, match=f"rank 1 gets {int(traffic[:, 1].sum())} tokens"):
            normal_dispatch(buffer, x, ids, num_worst_tokens=[15, 1, 15][rank])
        normal_dispatch(buffer, x, ids)

    on_ranks(3, run)


def test_what_one_rank_is_refused_raises_everywhere(on_ranks):
    def run(rank):
        buffer, (x, ids, weights) = Buffer(None, timeout=5), small(rank)
        *_, handle, _ = normal = normal_dispatch(buffer, x, ids)
        came, _, fast_handle, *_ = buffer.low_latency_dispatch(x, ids, 5, 6, use_fp8=False)
        sizes = {"num_max_dispatch_tokens_per_rank": 5, "num_experts": 6, "use_fp8": False}
        fast = {"x": x, "topk_idx": ids, "return_recv_hook": True, **sizes}
        fp4 = fast | {"use_nvfp4": True, "x_global_scale": torch.tensor(2.0)}
        back = {"x": came, "topk_idx": ids, "topk_weights": weights, "handle": fast_handle}
        slow, summing = {"buffer": buffer, "x": x, "ids": ids}, {"x": normal[0], "handle": handle}
        stats = "cumulative_local_expert_recv_stats"
        for call, good, bad, message in [
            (buffer.low_latency_dispatch, fast, {"topk_idx": ids + 6}, "outside -1 to 5"),
            (buffer.low_latency_dispatch, fast, {"x": None}, "x is a NoneType"),
            (buffer.low_latency_dispatch, fast, {stats: torch.zeros(6)}, "stats has shape"),
            (buffer.low_latency_dispatch, fast, {"use_mxfp4": True}, "the Ascend port's"),
            (buffer.low_latency_dispatch, fp4, {"use_fp8": True}, "needs use_fp8=False"),
            (buffer.low_latency_dispatch, fp4, {"use_ue8m0_for_sf": True}, "not supported"),
            (buffer.low_latency_dispatch, fp4, {"x_global_scale": None}, "needs x_global_scale"),
            (buffer.low_latency_dispatch, fp4, {"x_global_scale": torch.tensor(0.0)}, "positive"),
            (buffer.low_latency_dispatch, fp4, {"x_global_scale": torch.rand(3)}, "one positive"),
            (buffer.low_latency_dispatch, fp4, {"x_global_scale": torch.tensor(3.0)}, "disagree"),
            (buffer.low_latency_combine, back, {"overlap": True}, "overlap=True"),
            (buffer.low_latency_combine, back, {"zero_kopy": True}, "no argument 'zero_kopy'"),
            (buffer.low_latency_combine, back, {"handle": handle}, "handle must be"),
            (buffer.combine, summing, {"handle": (*handle,)}, "not a copy"),
            (buffer.combine, summing, {"bias": torch.ones(7, 128)}, "bias has shape"),
            (normal_dispatch, slow, {"expert_alignment": 0}, "expert_alignment is 0"),
            (normal_dispatch, slow, {"weights": weights[:, :2]}, "topk_weights has shape"),
        ]:
            with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
                call(**good | (bad if rank else {}))
        buffer.low_latency_combine(**back)

        mask = torch.ones(2, dtype=torch.int32)
        buffer.low_latency_query_mask_buffer(mask)
        assert mask.tolist() == [0, 0]
        with pytest.raises(NotImplementedError, match="cannot be masked"):
            buffer.low_latency_update_mask_buffer(1, True)

    on_ranks(2, run)


def test_the_manuals_example(on_ranks):
    page = (Path(__file__).parents[2] / "docs/deep-ep.md").read_text(encoding="utf-8")

    def run(rank):
        exec(page.split("```python")[1].split("```")[0], names := {})
        expected = 2 * names["x"] * names["weights"].sum(1, True)
        torch.testing.assert_close(names["y"].float(), expected, rtol=2**-7, atol=0)

    on_ranks(2, run)


@pytest.mark.parametrize(("dtype", "experts"), [(torch.int8, 128), (torch.uint8, 256)])
def test_ids_that_fill_their_dtype(on_ranks, dtype, experts):
    def run(rank):
        buffer, ids = Buffer(None), torch.tensor([[0, experts - 1]], dtype=dtype)
        per_rank, _, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, experts)
        layout = per_rank, None, is_in_rank, per_expert
        x, local, _, counts, handle, _ = buffer.dispatch(torch.ones(1, 8), None, *layout, ids)
        # A column of a transposed row is contiguous to PyTorch, though its stride is not 1.
        summed = buffer.combine(x, handle, torch.ones(1, 2).T)[1]
        return local.tolist(), sum(counts), summed.tolist()

    last = experts // 2 - 1
    assert on_ranks(2, run) == [([[0, -1]] * 2, 2, [[2]]), ([[-1, last]] * 2, 2, [[2]])]
