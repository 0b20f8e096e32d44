import oracle
import pytest
import torch
import torch.distributed as dist

import microscale as mx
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
        came, local_ids, shares, counts, handle, _ = buffer.dispatch(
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

        y, summed, _ = buffer.combine(came, handle, shares, bias=torch.ones_like(x))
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


def test_one_ranks_mistake_raises_everywhere(on_ranks):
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
