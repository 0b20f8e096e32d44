"""The solvers against plain float64 versions."""

import itertools

import numpy as np
import oracle
import pytest
import torch

import microscale as mx
from microscale.accuracy import annealing
from microscale.accuracy.annealing import anneal
from microscale.accuracy.linear_calibration import LinearStatistics
from microscale.accuracy.rounding import gptq, nearest, neighbours, weighted_search
from microscale.accuracy.statistics import Fit, Moments
from microscale.formats import FORMATS

CALIBRATED = [*oracle.MX, "nvfp4"]


def correlated(rows, width):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    return (torch.randn(rows, width) * torch.logspace(0, -2, width)) @ mixing


@pytest.mark.parametrize("format", oracle.MX)
def test_nearest(format):
    ladder = oracle.magnitudes(format)
    values = np.concatenate([(ladder[:-1] + ladder[1:]) / 2, ladder * 1.01, [1e30]])
    values = torch.from_numpy(np.append(values, -values)).float()
    expected = oracle.nearest_elements(format, values.double().numpy())
    assert nearest(values, FORMATS[format].element).tolist() == expected.tolist()


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2"])
def test_weighted_search_picks_the_best_neighbour(format):
    weights, importance = torch.randn(2, 9, 64), torch.rand(2, 64) ** 8
    found = mx.dequantize(weighted_search(weights, importance, FORMATS[format])).double()
    floors = mx.quantize(weights, format, "floor").scales
    for e, n, b in itertools.product(range(2), range(9), range(2)):
        span = slice(32 * b, 32 * b + 32)
        block, cost = weights[e, n, span].double().numpy(), importance[e, span].numpy()
        scales = [2.0 ** (int(floors[e, n, b]) - 127 + step) for step in (-1, 0, 1)]
        errors = [
            cost @ (oracle.nearest_elements(format, block / s) * s - block) ** 2 for s in scales
        ]
        assert cost @ (found[e, n, span].numpy() - block) ** 2 == pytest.approx(min(errors), 1e-5)


def test_gptq_is_the_published_algorithm():
    weights, x = torch.randn(24, 96), correlated(4000, 96)
    hessian = Moments(x).add(x).hessian()
    q = gptq(weights[None], hessian[None], FORMATS["mxfp4"])[0]

    scales, order = 2.0 ** (q.scales.double() - 127), hessian.diagonal().argsort(descending=True)
    moved, expected, inverse = weights.double(), torch.zeros(24, 96), hessian.double().inverse()
    for k in order.tolist():  # optimal brain surgeon, a column at a time
        scale = scales[:, k // 32]
        rounded = torch.from_numpy(oracle.nearest_elements("mxfp4", (moved[:, k] / scale).numpy()))
        expected[:, k] = rounded * scale
        moved -= ((moved[:, k] - expected[:, k]) / inverse[k, k])[:, None] * inverse[k]
        inverse -= inverse[:, k, None] * inverse[k] / inverse[k, k]
    assert (mx.dequantize(q) == expected).all(1).sum() >= 23  # a near tie may turn one row


@pytest.mark.parametrize("format", CALIBRATED)
def test_gptq_lowers_the_error_on_other_inputs(format):
    weights, seen, unseen = torch.randn(40, 75), correlated(3000, 75), correlated(500, 75)
    weights[0], weights[1], weights[2] = 0, weights[1] * 1e-40, weights[2] * 1e-3
    q = gptq(weights[None], Moments(seen).add(seen).hessian()[None], FORMATS[format])[0]
    errors = [
        (unseen @ (mx.dequantize(found) - weights).T).norm()
        for found in (q, mx.quantize(weights, format, "search"))
    ]
    assert errors[0] < 0.75 * errors[1] and not mx.dequantize(q)[0].any()


@pytest.mark.parametrize("format", CALIBRATED)
def test_without_tokens_gptq_is_no_worse_than_search(format):
    weights = torch.randn(40, 96)
    q = gptq(weights[None], Moments(weights).add(weights[:0]).hessian()[None], FORMATS[format])[0]
    ours, searched = (mx.dequantize(found) for found in (q, mx.quantize(weights, format, "search")))
    assert ((ours - weights).norm(dim=1) <= 1.00001 * (searched - weights).norm(dim=1)).all()


@pytest.mark.parametrize("format", CALIBRATED)
def test_neighbours_are_adjacent_elements_around_the_value(format):
    element = FORMATS[format].element
    grid = torch.tensor([element.value(code) for code in range(1 << element.bits)])
    grid = grid[grid.abs() <= element.largest].unique()
    values = torch.lerp(grid[:-1], grid[1:], torch.tensor([[0.01], [0.5], [0.9]]))
    lower, upper = neighbours(values, element)
    assert (lower == grid[:-1]).all() and (upper == grid[1:]).all()
    lower, upper = neighbours(torch.tensor([-1e30, 1e30]), element)
    assert lower[0] == grid[0] and upper[1] == grid[-1]


@pytest.mark.parametrize("format", CALIBRATED)
def test_annealing_beats_gptq_and_gains_from_the_output_hessian(format):
    weights, x, gradients = torch.randn(2, 43, 75), correlated(3000, 75), correlated(3000, 43)
    weights[0, 0] = 0
    h, g = (Moments(rows).add(rows).hessian().repeat(2, 1, 1) for rows in (x, gradients))
    g[1] = g[1].flip(0, 1)

    def error(q, g):
        d = (mx.dequantize(q) - weights).double()
        return ((g.double() @ d @ h.double()) * d).sum((1, 2))

    one_sided, both = (anneal(weights, h, own, FORMATS[format]) for own in (None, g))
    plain = gptq(weights, h, FORMATS[format])
    assert (error(one_sided, torch.eye(43)) < error(plain, torch.eye(43))).all()
    assert (error(both, g) < 0.8 * error(one_sided, g)).all()


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_tall_matrix_is_annealed_in_slabs(format, monkeypatch):
    weights, format = torch.randn(1, 40, 64), FORMATS[format]
    h, g = (Moments(x).add(x).hessian()[None] for x in (correlated(999, 64), correlated(999, 40)))
    monkeypatch.setattr(annealing, "_SLAB_ROWS", 24)
    whole = anneal(weights, h, g, format)
    last = anneal(weights[:, 24:], h, g[:, 24:, 24:], format, whole.global_scale)
    assert torch.equal(mx.dequantize(whole)[:, 24:], mx.dequantize(last))


def test_the_rate_allows_for_a_lone_eigenvalue():
    """Annealing diverges if the two sides' largest eigenvalues are together a sixth too low."""
    for _ in range(8):
        x = torch.randn(4000, 300) + 0.9 * torch.randn(4000, 1) * torch.randn(300) / 300**0.5
        capped = annealing._capped(Moments(x).add(x).hessian(), 10.0)
        assert capped.largest_eigenvalue > 0.95 * torch.linalg.eigvalsh(capped.matrix)[-1]


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3"])
def test_without_tokens_annealing_is_as_good_as_search(format, size):
    weights = size * torch.randn(1, 40, 96)
    ours = anneal(weights, torch.eye(96)[None], None, FORMATS[format])
    searched = mx.quantize(weights, format, "search")
    ours, searched = ((mx.dequantize(q) - weights).double().norm() for q in (ours, searched))
    assert ours <= 1.001 * searched


def test_moments_against_float64():
    x = correlated(5000, 70)
    exact = x.double().T @ x.double()
    moments = Moments(x).add(x[:100]).add(x[100:])
    found = moments.hessian(damping_factor=0, least=0).double() * moments.mean_energy
    assert (found - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("solver", [gptq, lambda w, h, format: anneal(w, h, None, format)])
def test_an_attention_sink_does_not_hide_the_other_tokens(solver):
    weights, seen, unseen = torch.randn(1, 40, 96), correlated(3000, 96), correlated(500, 96)
    sink = 3000 * torch.randn(1, 96)

    def errors(x):
        q = solver(weights, Moments(x).add(x).hessian()[None], FORMATS["mxfp4"])
        return [(rows @ (mx.dequantize(q) - weights)[0].T).norm() for rows in (unseen, sink)]

    without, with_sink = errors(seen), errors(torch.cat([seen, sink / 30]))
    assert with_sink[0] < 1.2 * without[0] and with_sink[1] < 0.5 * without[1]


def test_a_fit_finds_a_small_change_and_ignores_a_silent_input():
    weights, x = torch.randn(24, 64), torch.randn(20_000, 64)
    wanted = 0.02 * torch.randn(24, 64)

    def change(inputs, shortfall):
        return Fit(weights, FORMATS["mxfp4"]).add(inputs, shortfall).change(Moments(x).add(inputs))

    assert (change(x, x @ wanted.T) - wanted).norm() < 0.1 * wanted.norm()
    assert change(1e-5 * x, x @ wanted.T).norm() < 0.2 * wanted.norm()
    assert change(x, 100 * x @ wanted.T).norm() < 0.05 * weights.norm()


@pytest.mark.parametrize("sink_size", [1, 1000])
def test_a_fit_corrects_a_sink_only_where_other_tokens_do_not_pay(sink_size):
    module, x = torch.nn.Linear(64, 24).requires_grad_(False), torch.randn(4096, 64) + 1
    module.weight.normal_()
    error = 0.3 * torch.randn(4096, 24)
    x[::512], error[::512] = sink_size * (torch.randn(64) + 1), 50 * torch.randn(24)
    statistics = LinearStatistics(module, module.weight, Fit(module.weight, FORMATS["mxfp4"]))
    statistics.add(x, None, error)
    left = error - x @ (statistics.fitted(module.weight)[0] - module.weight).T
    others = torch.arange(4096) % 512 != 0
    assert left[others].norm() < 1.01 * error[others].norm()
    assert (left[0].norm() < 0.5 * error[0].norm()) == (sink_size > 1)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp8_e4m3"])
def test_gptq_leaves_a_block_of_zeros_alone(format):
    weights, x = torch.randn(1, 16, 96), correlated(300, 96)
    weights[..., 32:64] = 0
    found = gptq(weights, (x.T @ x + torch.eye(96))[None], FORMATS[format])
    assert not mx.dequantize(found)[..., 32:64].any()
