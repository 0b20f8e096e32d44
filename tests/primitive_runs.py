"""Runs the engine's primitives for tests, one at a time or over ragged steps of sequences."""

import torch

from microscale.backends import CPU, backend_for
from microscale.backends import primitives as p
from microscale.ops import primitives as in_pytorch


def owner(operation=None):
    """The chosen backend's own primitives, or else those in PyTorch."""
    backend = backend_for(CPU)
    is_recurrent = isinstance(operation, p.CausalConv | p.GatedDelta)
    if backend.FITS_CUDA_GRAPHS and (is_recurrent or getattr(operation, "cache_format", None)):
        return in_pytorch  # Triton has no kernels for these.
    return backend.PRIMITIVES or in_pytorch


def values(*tensors):
    return [p.Value(number, tensor.shape[1]) for number, tensor in enumerate(tensors)]


def stateless_step(token_ids):
    zeros = torch.zeros_like(token_ids)
    return p.Step(token_ids, zeros, zeros, [], [], None)


def compiled(operation, width, inputs):
    assert owner(operation).supports(operation)
    result = p.Value(len(inputs), width)
    return owner(operation).compile([(result, operation)], inputs, [result])


def run(kind, width, tensors, *fields, **named):
    """Runs one operation, whose first fields are the `tensors`, and whose result has `width`."""
    inputs, given = values(*tensors), [tensor.clone() for tensor in tensors]
    step = stateless_step(torch.zeros(len(tensors[0]), dtype=torch.int64))
    (result,) = compiled(kind(*inputs, *fields, **named), width, inputs)(step, given)
    assert all(
        a.view(torch.int32).equal(b.view(torch.int32)) for a, b in zip(given, tensors, strict=True)
    )
    assert (result.shape, result.dtype) == ((len(tensors[0]), width), torch.float32)
    return result


def dirty_pool(operation, entries):
    """Every float in it is NaN, and so is every scale of a quantized cache."""
    shape, dtype = owner(operation).pool_entry(operation)
    return torch.empty(entries, *shape, dtype=dtype).view(torch.uint8).fill_(255).view(dtype)


def run_steps(segment, operation, sequences, schedule):
    """Feeds the sequences through a stateful segment, and returns each one's results.

    A sequence is a list of input tensors. Each step of `schedule` has every sequence's row count.
    """
    count, is_paged = len(sequences), isinstance(operation, p.Attention)
    columns = -(-max(len(inputs[0]) for inputs in sequences) // p.PAGE) if is_paged else 1
    pages = torch.randperm(count * columns + 2)[2:].view(count, columns)
    pools, done = [dirty_pool(operation, count * columns + 2)], [0] * count
    results = [[] for _ in sequences]
    for counts in schedule:
        table, runs, spans = pages.clone(), [], []
        for s in torch.randperm(count).tolist():
            start, end = done[s], done[s] + counts[s]
            if is_paged:
                table[s, -(-end // p.PAGE) :] = -1
                table[s, : max(start + 1 - (operation.window or end + 1), 0) // p.PAGE] = -1
            if counts[s]:
                runs.append((sum(rows for _, rows, _ in runs), counts[s], start))
                spans.append((s, start, end))
            done[s] = end
        positions = torch.cat([torch.arange(start, end) for _, start, end in spans])
        owners = torch.cat([torch.full([end - start], s) for s, start, end in spans])
        parts = [[x[start:end] for x in sequences[s]] for s, start, end in spans]
        # A step of single rows goes without `runs`, as it does under a CUDA graph.
        known = runs if max(counts) > 1 else None
        step = p.Step(positions * 0, positions, owners, [table], pools, known)
        result = torch.cat(segment(step, [torch.cat(rows) for rows in zip(*parts, strict=True)]), 1)
        for (s, _, _), (first, rows, _) in zip(spans, runs, strict=True):
            results[s].append(result[first : first + rows])
    return [torch.cat(rows) for rows in results]


def assert_close(result, expected, tolerance=2e-6):
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)
