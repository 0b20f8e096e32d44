"""What the native core promises of programs beyond their values: the same bits, and safety."""

import concurrent.futures
import gc
import random

import pytest
import torch
from oracle import assert_identical
from primitive_runs import assert_close, dirty_pool, run, run_steps, stateless_step, values

import microscale as mx
from microscale.backends import primitives as p
from microscale.backends.cpu import program
from microscale.numerics.gates import Gate
from microscale.ops import primitives as in_pytorch

WIDTH = 64


def packed(*shape):
    return mx.prepare(mx.quantize(torch.randn(shape) / shape[-1] ** 0.5, "mxfp4"))


def network(mixer):
    """Returns the instructions of a layer with every stateless primitive, and a stateful one."""
    x, instructions = p.Value(0, WIDTH), []

    def add(width, operation):
        instructions.append((p.Value(len(instructions) + 1, width), operation))
        return instructions[-1][0]

    def project(x, width):
        return add(width, p.Linear(x, packed(width, x.width), None, "mxint8"))

    normed = add(WIDTH, p.RmsNorm(x, torch.randn(WIDTH).bfloat16(), WIDTH, 1e-6, 1.0))
    q, k, v = project(normed, 224), project(normed, 32), project(normed, 32)
    q = add(224, p.Rope(q, add(8, p.Columns(x, 3, 8)), 32))
    if mixer == "delta":
        gates = [add(2, p.Linear(normed, torch.randn(2, WIDTH) / 8)) for _ in "ab"]
        stateful = p.GatedDelta(k, v, q, *gates, torch.randn(2), torch.randn(2), 32, 0, 0)
    elif mixer == "convolution":
        stateful = p.CausalConv(q, torch.randn(224, 4), torch.randn(224), 0, 0)
    else:
        v = None if "is_latent" in mixer else v
        stateful = p.Attention(q, k, v, 0, 0, 1, 32, 32, 0.1, torch.bfloat16, **mixer)
    mixed = add(224, stateful)
    mixed = add(WIDTH, p.Linear(mixed, torch.randn(2, 32, 112).bfloat16() / 10, torch.ones(WIDTH)))
    hidden = add(WIDTH, p.Add(x, add(WIDTH, p.Clamp(mixed, 3.0, True))))
    logits = add(6, p.Linear(hidden, torch.randn(6, WIDTH) / 8))
    routing = add(4, p.Route(logits, 2, bias=torch.rand(6) / 9, groups=3, top_groups=2))
    experts = packed(6, 64, WIDTH), packed(6, WIDTH, 32), None, None, Gate("silu"), "mxint8"
    routed = add(WIDTH, p.Moe(hidden, routing, *experts))
    shared = add(32, p.Activate(project(hidden, 32), project(hidden, 32), Gate("gelu_tanh")))
    shared = add(32, p.SigmoidGate(shared, add(1, p.Columns(logits, 0, 1))))
    add(96, p.Scale(add(96, p.Join(routed, shared, 2)), 0.5, torch.randn(96)))
    return instructions, [x], [instructions[-1][0]], stateful


MIXERS = [
    {"sinks": torch.arange(7.0)},
    {"window": 270},
    {"is_latent": True},
    {"cache_format": "mxint8"},
    "delta",
    "convolution",
]


@pytest.mark.parametrize("mixer", MIXERS, ids=lambda m: m if isinstance(m, str) else next(iter(m)))
def test_threads_batches_and_chunks_change_no_bit(variant, mixer):
    *source, stateful = network(mixer)
    segment, long, short = program.compile(*source), torch.randn(530, WIDTH), torch.randn(9, WIDTH)
    torch.set_num_threads(1)
    (alone,) = run_steps(segment, stateful, [[long]], [[530]])
    assert alone.isfinite().all()
    torch.set_num_threads(3)
    schedule = [(1, 2), (2, 0), (252, 1), (1, 1), (1, 0), (5, 3), (263, 0), (1, 1), (3, 1), (1, 0)]
    assert_identical(run_steps(segment, stateful, [[long], [short]], schedule)[0], alone)


def first_step(stateful, rows):
    positions, table = torch.arange(rows), torch.tensor([[1, 0]])
    return p.Step(positions, positions, positions * 0, [table], [dirty_pool(stateful, 2)], None)


def test_a_program_runs_on_several_threads_at_once():
    *source, stateful = network({})
    segment, inputs = program.compile(*source), [torch.randn(r, WIDTH) for r in range(1, 33)]
    del source  # The program must keep its weights alive.
    gc.collect()

    def forward(x):
        return segment(first_step(stateful, len(x)), [x])[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_identical(
            torch.cat(list(pool.map(forward, inputs))), torch.cat([*map(forward, inputs)])
        )


def test_scratch_is_reused_only_after_a_values_last_use(variant):
    rng, x = random.Random(0), torch.randn(3, 24)
    made, instructions = values(x), []
    for number in range(1, 300):
        a, b = rng.choice(made[-9:]), rng.choice(made[-30:])
        if a.width == b.width:
            width, operation = a.width, p.Add(a, b, 0.5)
        elif a.width + b.width < 60:
            width, operation = a.width + b.width, p.Join(a, b)
        else:
            width, operation = rng.choice([(12, p.Columns(a, 0, 12)), (a.width, p.Scale(a, -0.5))])
        if number % 7 == 0:
            width, operation = 12, p.Columns(b, b.width - 12, 12)
        made.append(p.Value(number, width))
        instructions.append((made[-1], operation))
    source, step = (instructions, made[:1], made[9::10]), stateless_step(torch.zeros(3).long())
    results = [torch.cat(b.compile(*source)(step, [x]), 1) for b in (program, in_pytorch)]
    assert_identical(*results)


def test_a_program_sees_changes_to_its_weights():
    x, weight = torch.randn(2, 8), torch.nn.Parameter(torch.zeros(3, 8))
    (v,), out = values(x), p.Value(1, 3)
    segment = program.compile([(out, p.Linear(v, weight))], [v], [out])
    weight.data.fill_(1)
    assert_close(segment(None, [x])[0], x.double().sum(1, keepdim=True).expand(2, 3))


def test_what_is_left_to_pytorch():
    x, large = p.Value(0, 600), torch.empty(600, 600, dtype=torch.bfloat16)
    assert program.supports(p.Linear(x, large))  # PyTorch would convert it to float32.
    assert program.supports(p.Linear(x, large[:256], input_dtype=torch.bfloat16))
    assert not program.supports(p.Linear(x, large, input_dtype=torch.bfloat16))
    assert not program.supports(p.Linear(x, large.T))
    assert not program.supports(p.Linear(x, mx.quantize(torch.ones(4, 600), "mxfp4")))
    assert not program.supports(p.RmsNorm(x, torch.ones(600).double(), 600, 1e-6))
    assert not program.supports(p.Call((x,), torch.relu))


def test_bad_programs_and_steps_are_refused(variant):
    x = torch.randn(2, WIDTH)
    with pytest.raises(ValueError, match="RmsNorm: weight has 5 elements, but needs 64"):
        run(p.RmsNorm, WIDTH, [x], torch.ones(5), WIDTH, 1e-6)
    with pytest.raises(ValueError, match="Activate: up does not apply"):
        run(p.Activate, WIDTH, [x, x], Gate("relu2"))
    embed = program.compile([(p.Value(0, WIDTH), p.Embed(x))], [], [p.Value(0, WIDTH)])
    with pytest.raises(ValueError, match="token id is out of range"):
        embed(stateless_step(torch.tensor([2])), [])
    *source, stateful = network({})
    segment, step = program.compile(*source), first_step(stateful, 2)
    for change, message in [
        ({"tables": [torch.tensor([[-1]])]}, "page lies outside"),
        ({"tables": [torch.tensor([[2]])]}, "page lies outside"),
        ({"positions": torch.tensor([31, 32])}, "outside its page table"),
        ({"sequences": torch.tensor([0, 1])}, "outside its page table"),
        ({"positions": torch.tensor([0, 2])}, "not consecutive"),
        ({"pools": [step.pools[0].float()]}, "wrong dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            segment(step._replace(**change), [x])
