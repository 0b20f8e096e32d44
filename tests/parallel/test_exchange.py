import os
import signal
import time

import oracle
import pytest
import torch
import torch.distributed as dist

import microscale as mx
from microscale.parallel import ExpertParallel, dispatcher

EXPERTS, HIDDEN, INNER, TOP_K = 11, 75, 40, 3
TOKENS = [9, 0, 33, 1]


def inputs(rank, tokens=None):
    generator, count = (
        torch.Generator().manual_seed(rank),
        TOKENS[rank] if tokens is None else tokens,
    )
    ids = torch.randint(-1, EXPERTS, (count, TOP_K), generator=generator)  # some name one twice
    x, weights = (torch.randn(count, n, generator=generator) for n in (HIDDEN, TOP_K))
    return x, ids, weights


def stacks():
    generator = torch.Generator().manual_seed(99)
    shapes = [(EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)]
    return [mx.quantize(torch.randn(shape, generator=generator) / 8, "mxfp4") for shape in shapes]


def own(ep, stack):
    return stack[ep.local_experts.start : ep.local_experts.stop]


def rounded(x, format):
    """Each token by itself."""
    return mx.dequantize(mx.quantize(x[:, None], format))[:, 0] if format else x


def expected_linear(x, ids, weights):
    matrices = oracle.exact_values(stacks()[0])[ids]
    return torch.einsum(
        "tknh,th,tk->tn", matrices, x.double(), weights.double() * (ids >= 0)
    ).float()


@pytest.mark.parametrize("steps", ["cpu", "reference"])  # the second are those that a GPU takes
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_dispatch_and_combine_in_every_format(on_ranks, count, steps):
    def run(rank):
        for format in [None, *oracle.ROW_WISE]:
            ep, (x, ids, weights) = ExpertParallel(EXPERTS, format), inputs(rank)
            routed = ep.dispatch(x, ids)
            rows, ends = [], []
            for expert in ep.local_experts:
                for source_x, source_ids, _ in map(inputs, range(count)):
                    rows.append(rounded(source_x, format)[(source_ids == expert).nonzero()[:, 0]])
                ends.append(sum(map(len, rows)))
            assert routed.offsets.tolist() == ends
            assert torch.equal(
                mx.dequantize(routed.tokens) if format else routed.tokens, torch.cat(rows)
            )

            outputs = mx.grouped_linear(
                routed.tokens, own(ep, stacks()[0]), routed.offsets, out_dtype=torch.float32
            )
            expected = expected_linear(rounded(x, format), ids, weights)
            torch.testing.assert_close(ep.combine(outputs, routed, weights), expected)
        return list(ep.local_experts)

    shards = on_ranks(count, lambda rank: mx.use_backend(steps)(run)(rank))
    assert [expert for shard in shards for expert in shard] == list(range(EXPERTS))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@pytest.mark.parametrize("capacity", [None, 33])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_moe_matches_one_process(on_ranks, count, capacity):
    def run(rank):
        (x, ids, weights), bias = inputs(rank), torch.randn(EXPERTS, HIDDEN)
        for format in (None, "mxfp4", "nvfp4"):
            ep = ExpertParallel(EXPERTS, format, capacity=capacity)
            local, options = [own(ep, stack) for stack in stacks()], {"gate": "gelu"}
            first, again = (
                ep.moe(x, *local, ids, weights, down_bias=own(ep, bias), **options) for _ in "12"
            )
            alone = mx.moe(rounded(x, format), *stacks(), ids, weights, down_bias=bias, **options)
            torch.testing.assert_close(first, alone)
            assert torch.equal(first, again)

    on_ranks(count, run)


def test_more_ranks_than_experts_and_no_tokens_at_all(on_ranks):
    def run(rank):
        ep, whole = ExpertParallel(2), [stack[:2] for stack in stacks()]
        for tokens in (5, 0):
            x, ids, weights = inputs(rank, tokens)
            found = ep.moe(x, *(own(ep, stack) for stack in whole), ids % 2, weights)
            torch.testing.assert_close(found, mx.moe(x, *whole, ids % 2, weights))
            routed = ep.dispatch(x, ids % 2)
            torch.testing.assert_close(
                ep.combine(routed.tokens, routed, weights), x * weights.sum(1, True)
            )
        x, ids, weights = inputs(rank, 5)
        assert not ep.moe(x, *(own(ep, s) for s in whole), ids[:, :0], weights[:, :0]).any()
        assert ep.dispatch(x, ids[:, :0]).tokens.shape == (0, HIDDEN)

    on_ranks(3, run)


def test_a_token_crosses_once_and_buffers_are_reused_only_when_free(on_ranks):
    def run(rank):
        ep, x = ExpertParallel(8, "mxfp4"), torch.randn(64, 4096)
        ids = torch.arange(8).expand(64, 8)
        kept = ep.dispatch(x, ids)
        assert ep._dispatcher.comm.bytes_sent == 64 * (4096 * 17 // 32 + 8 * 4)
        codes = kept.tokens.codes.clone()
        addresses = {ep.dispatch(-x, ids).tokens.codes.data_ptr() for _ in range(20)}
        assert len(addresses) <= 2 and torch.equal(kept.tokens.codes, codes)

    on_ranks(2, run)


def test_two_batches_overlap(on_ranks):
    def run(rank):
        ep, batches = ExpertParallel(EXPERTS), [inputs(rank, tokens) for tokens in (400, 7)]
        sent = [ep.start_dispatch(x, ids) for x, ids, _ in batches]
        back = [
            ep.start_combine(p.wait().tokens, p.wait(), b[2])
            for p, b in zip(sent, batches, strict=True)
        ]
        for pending, (x, ids, weights) in zip(back[::-1], batches[::-1], strict=True):
            torch.testing.assert_close(pending.wait(), x * (weights * (ids >= 0)).sum(1, True))

    on_ranks(2, run)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_fixed_capacity(on_ranks, as_on_a_gpu):
    def run(rank):
        ep, agreements = ExpertParallel(EXPERTS, "mxfp8", capacity=33), []
        agree, is_host = ep._dispatcher.comm.exchange, dispatcher._is_host
        ep._dispatcher.comm.exchange = lambda *arguments: agreements.append(1) or agree(*arguments)
        dispatcher._is_host = lambda device: not as_on_a_gpu
        for turn in range(3):
            x, ids, weights = inputs(rank, [TOKENS[rank], 4, 2][turn])
            given = ids.clone()
            if (turn, rank) == (2, 1):
                given[0, 0], ids[0, 0] = 2**40, -1
            routed = ep.dispatch(x, given)
            assert routed.tokens.shape == (len(ep.local_experts), 99, HIDDEN)
            assert bool(routed.invalid) == (turn == 2)
            outputs = torch.full((*routed.tokens.shape[:2], 2 * INNER), torch.nan)
            mx.masked_linear(routed.tokens, own(ep, stacks()[0]), routed.counts, out=outputs)
            expected = expected_linear(rounded(x, "mxfp8"), ids, weights)
            torch.testing.assert_close(ep.combine(outputs, routed, weights), expected)
        dispatcher._is_host = is_host
        return len(agreements)

    assert on_ranks(3, run) == [2 if as_on_a_gpu else 6] * 3


def dispatch(experts=EXPERTS, format=None, capacity=None, x=None, ids=None):
    usual_x, usual_ids, _ = inputs(0)
    ep = ExpertParallel(experts, format, capacity=capacity)
    try:
        ep.dispatch(usual_x if x is None else x, usual_ids if ids is None else ids)
    finally:
        assert ep._dispatcher.comm.bytes_sent == 0


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ({}, {"format": "mxfp4"}, "disagree on the format: rank 0 has None, and rank 1 has mxfp4"),
        ({}, {"x": torch.ones(9, 76)}, "disagree on the hidden size"),
        ({}, {"x": torch.ones(9, HIDDEN).half()}, "disagree on the parts"),
        ({}, {"experts": 12}, "disagree on the number of experts"),
        ({}, {"ids": torch.full((9, 3), 11)}, "expert_ids holds 11, outside -1 to 10"),
        ({}, {"ids": torch.full((9, 3), -2)}, "expert_ids holds -2"),
        ({}, {"ids": torch.zeros(8, 3).long()}, "expert_ids has shape"),
        ({}, {"x": "text"}, "must be a torch.Tensor"),
        ({}, {"x": torch.ones(9, HIDDEN, requires_grad=True)}, "requires a gradient"),
        ({"capacity": 9}, {"capacity": 10}, "disagree on the capacity"),
        (
            {"capacity": 9},
            {"x": torch.ones(10, HIDDEN), "ids": torch.zeros(10, 3).long()},
            "over the capacity of 9",
        ),
    ],
)
def test_one_ranks_error_raises_everywhere_and_delivers_nothing(on_ranks, usual, odd, message):
    def run(rank):
        with pytest.raises((ValueError, TypeError), match=message):
            dispatch(**usual | (odd if rank == 1 else {}))
        assert ExpertParallel(3).dispatch(torch.ones(1, 4), torch.tensor([[rank]])).offsets == 1

    on_ranks(3, run)


def test_errors_in_combine_and_moe(on_ranks):
    def run(rank):
        ep, (x, ids, weights) = ExpertParallel(EXPERTS), inputs(rank, 6)
        first, second = ep.dispatch(x, ids), ep.dispatch(x[:3], ids[:3])
        local = [own(ep, stack) for stack in stacks()]
        calls = [
            (lambda: ep.combine(first.tokens[rank:], first, weights), "outputs has shape"),
            (lambda: ep.combine(first.tokens[:, rank:], first, weights), "width of the outputs"),
            (
                lambda: ep.combine(
                    *[(first.tokens, first, weights), (second.tokens, second, weights[:3])][rank]
                ),
                "dispatch to combine",
            ),
            (
                lambda: ep.dispatch(x, ids) if rank else ep.combine(first.tokens, first, weights),
                "disagree on the call",
            ),
            (lambda: ep.moe(x, *[local, stacks()][rank], ids, weights), "this rank's 5 experts"),
            (lambda: ep.moe(x, *local, ids, weights, gate=["silu", "relu"][rank]), "unknown gate"),
            (lambda: ep.moe(x, *local, ids, weights, gate=["silu", "gelu"][rank]), "on the gate"),
            (
                lambda: ep.moe(x, *local, ids, weights, gate="clamped_swiglu", gate_limit=1 + rank),
                "on the gate",
            ),
        ]
        for call, message in calls:
            with pytest.raises(ValueError, match=message):
                call()

    on_ranks(2, run)


def test_a_killed_rank(on_ranks):
    def run(rank):
        ep, (x, ids, _) = ExpertParallel(EXPERTS), inputs(rank)
        dist.barrier()
        if rank == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="a rank is gone"):  # so not at the timeout
            ep.dispatch(x, ids)
        return "told"

    assert on_ranks(3, run, is_last_use=True) == ["told", "told", None]


@pytest.mark.parametrize("phase", ["agreeing on the sizes for dispatch", "sending results back"])
def test_a_stalled_rank(on_ranks, phase):
    def run(rank):
        ep, (x, ids, weights) = ExpertParallel(EXPERTS, timeout=1.0), inputs(rank, 5)
        dist.barrier()
        if rank == 1:  # it stays connected, and does no more
            if "back" in phase:
                ep._dispatcher._send_back = lambda *_: None
                routed = ep.dispatch(x, ids)
                ep.start_combine(routed.tokens, routed, weights)
            return "stalled"
        with pytest.raises(RuntimeError, match=f"while {phase}: no answer in 1 s"):
            routed = ep.dispatch(x, ids)
            ep.combine(routed.tokens, routed, weights)
        for retrying in (ep, ExpertParallel(EXPERTS)):
            with pytest.raises(RuntimeError, match=r"earlier, .* make a new process group"):
                retrying.dispatch(x, ids)
        dist.destroy_process_group()  # which would wait for a collective that is still running
        return "told"

    assert on_ranks(2, run, is_last_use=True) == ["told", "stalled"]


@pytest.mark.parametrize("capacity", [None, 6])
def test_the_ranks_must_combine_the_same_dispatch(on_ranks, capacity):
    def run(rank):
        x, ids, weights = inputs(rank, 6)
        both = [ExpertParallel(EXPERTS, capacity=capacity) for _ in range(2)]
        routed = [ep.dispatch(x, ids) for ep in both][rank]
        with pytest.raises(ValueError, match="dispatch to combine"):
            both[rank].combine(routed.tokens, routed, weights)

    on_ranks(2, run)


def test_with_a_capacity_moe_flags_bad_ids(on_ranks):
    def run(rank):
        ep, (x, ids, weights) = ExpertParallel(EXPERTS, capacity=6), inputs(rank, 6)
        flags = []
        for shift in (99 * rank, 0):
            ep.moe(x, *(own(ep, stack) for stack in stacks()), ids + shift, weights)
            flags.append(bool(ep.invalid))
        return flags

    assert on_ranks(2, run) == [[True, False]] * 2
