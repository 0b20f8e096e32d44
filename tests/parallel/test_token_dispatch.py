"""Each backend's `find_route`, `sort_choices` and `gather_rows`, against plain Python."""

import pytest
import torch

from microscale.backends import backend_for
from microscale.parallel.partition import ExpertPartition


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ranks"),
    [(50, 3, 11, 4), (9, 8, 2, 3), (0, 2, 4, 2), (3, 0, 4, 2)],
)
def test_routing_and_sorting(backend, tokens, top_k, experts, ranks):
    ids = torch.randint(-1, experts, (top_k, tokens), dtype=torch.int16).T
    partitions = [ExpertPartition(experts, rank, ranks) for rank in range(ranks)]
    needed = [
        [t for t, row in enumerate(ids.tolist()) if set(row) & set(s.local_experts)]
        for s in partitions
    ]
    order, sent = partitions[0].find_route(ids)
    assert [part.tolist() for part in order.split(sent)] == needed

    rows, span = torch.full((tokens, 4 * top_k + 5), 7, dtype=torch.uint8), slice(3, 3 + 4 * top_k)
    for row, own in zip(rows, ids.int().numpy(), strict=True):
        row[span] = torch.tensor(list(own.tobytes()), dtype=torch.uint8)
    for partition in partitions:
        choices = [
            (e, t, j) for e in partition.local_experts for t, j in (ids == e).nonzero().tolist()
        ]
        expected = torch.full(ids.shape, -1)
        for place, (_, t, j) in enumerate(choices):
            expected[t, j] = place
        source_rows, positions, counts, ends = backend_for(rows.device).sort_choices(
            rows, span, partition.local_experts
        )
        assert source_rows.tolist() == [t for _, t, _ in choices] and torch.equal(
            positions, expected
        )
        assert counts.tolist() == [int((ids == e).sum()) for e in partition.local_experts]
        assert torch.equal(ends, counts.cumsum(0))


def test_gathering_touches_only_its_columns(backend):
    source = torch.randint(256, (7, 9000), dtype=torch.uint8)
    source_rows, out = torch.randint(7, (100,)), torch.zeros(100, 9000, dtype=torch.uint8)
    backend_for(source.device).gather_rows(source, slice(5, 8990), source_rows, out, 2)
    assert torch.equal(out, torch.nn.functional.pad(source[source_rows, 5:8990], (2, 13)))


@pytest.mark.parametrize("wrong", [-2, 11, 2**32])
def test_an_id_out_of_range(backend, wrong):
    with pytest.raises(ValueError, match=f"expert_ids holds {wrong}, outside -1 to 10"):
        ExpertPartition(11, 0, 3).find_route(torch.tensor([[0, 10], [wrong, -1]]))
