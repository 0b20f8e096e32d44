"""The engine on Triton's primitives, in the interpreter. tests/ops checks each against float64."""

import pytest
import torch
import zoo
from engines import answers, checked_engine, sampled
from primitive_runs import assert_close, compiled, values
from recorded_graphs import Cuda
from tiny_models import blocky
from torch.utils._python_dispatch import TorchDispatchMode

import microscale as mx
from microscale.backends import CPU
from microscale.backends import primitives as p
from microscale.backends.triton import program, runtime
from microscale.models.engine.builder import Builder
from microscale.models.engine.families.common import causal_lm
from microscale.models.engine.program import Executor
from microscale.ops import primitives as in_pytorch

pytestmark = pytest.mark.usefixtures("on_triton")
FREE = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view"}


@pytest.fixture
def on_triton():
    with mx.use_backend("triton"):
        yield


class Launches(TorchDispatchMode):
    """Lists PyTorch's kernels, and Triton's, which it does not run."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []
        monkeypatch.setattr(runtime, "launch", self.launch)

    def launch(self, kernel, grid, *arguments, **options):
        self.names.append(kernel.__name__)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and function.overloadpacket.__name__ not in FREE:
            self.names.append(str(function))
        return function(*arguments, **options or {})


def zero_step(executor, rows, columns):
    zeros, table = torch.zeros(rows, dtype=torch.int64), torch.zeros(rows, columns).long()
    pools = [torch.zeros(1, *pool.shape, dtype=pool.dtype) for pool in executor.pools]
    return p.Step(zeros, zeros, torch.arange(rows), [table], pools, None)


def test_a_qwen3_moe_layer_takes_at_most_twenty_launches(monkeypatch):
    """The widths are Qwen3-30B-A3B's, since they decide which GEMMs and contexts are split."""
    launches = Launches(monkeypatch)
    sizes = {"hidden_size": 2048, "head_dim": 128, "moe_intermediate_size": 768}
    counts = {"num_attention_heads": 32, "num_key_value_heads": 4, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = blocky("qwen3_moe", **sizes, **counts, num_experts=8, num_experts_per_tok=8)
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    layer = mx.quantize_model(model, "mxfp4_moe").model.layers[0]

    def count(layers, rows):
        b = Builder(torch.bfloat16, CPU)
        x, cos_sin = b.input(2048), b.input(128)
        for _ in range(layers):
            x = b.require(layer, x, cos_sin, None)
        executor = Executor(b.program(x))
        step = zero_step(executor, rows, 8192)
        inputs = torch.zeros(rows, 2048), torch.zeros(rows, 128)
        launches.names.clear()
        with launches:
            executor(step, inputs)
        return len(launches.names)

    for rows in (1, 16, 256):
        first = count(1, rows)
        assert 10 < count(2, rows) - first <= 20, launches.names


def test_columns_cost_no_launch(monkeypatch):
    x, made = p.Value(0, 96), [p.Value(1, 48), p.Value(2, 24), p.Value(3, 24)]
    operations = p.Columns(x, 5, 48), p.Columns(made[0], 2, 8, 3), p.RmsNorm(made[1], None, 8, 0.1)
    source, rows = (list(zip(made, operations, strict=True)), [x], made[-1:]), torch.randn(3, 96)
    torch.testing.assert_close(*(b.compile(*source)(None, [rows]) for b in (program, in_pytorch)))
    with Launches(monkeypatch) as launches:
        program.compile(*source)(None, [rows])
    assert launches.names == ["norm_kernel"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen3_moe", torch.bfloat16),
        ("gpt_oss", torch.float32),
        ("deepseek_v3", torch.float32),
        ("gemma4_text", torch.float32),
        ("qwen3_next", torch.float32),
    ],
)
def test_fused_programs_match_pytorchs(name, dtype):
    with mx.use_backend("reference"), torch.no_grad():
        model, b = zoo.build(name).to(dtype), Builder(dtype, CPU)
        whole = b.program(b.require(model, binder=causal_lm))
        executors = [Executor(whole)]
    executors.append(Executor(whole))
    left = {type(op) for op in executors[1].in_pytorch}
    assert left <= {p.Call, p.CausalConv, p.GatedDelta}
    positions, results = torch.arange(2), []
    for executor in executors:
        step = zero_step(executor, 2, 1)
        tables = [step.tables[0]] * len(whole.kinds)
        step = p.Step(positions + 7, positions, 0 * positions, tables, step.pools, [(0, 2, 0)])
        with torch.no_grad():
            results.append(executor(step, [rope(positions, [2, 2]) for rope in whole.ropes])[0])
    tolerance = 2e-2 if dtype == torch.bfloat16 else 1e-5
    assert (results[1] - results[0]).norm() <= tolerance * results[0].norm()


def test_one_graph_serves_every_length(monkeypatch):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = blocky("qwen3_moe", **sizes, num_hidden_layers=1, head_dim=16)
    recipe = mx.Recipe(experts="mxfp4", linear=None, embeddings=None)
    model, cuda = mx.quantize_model(model, recipe), Cuda(monkeypatch)

    def expected(ids):
        with mx.use_backend("reference"):
            return model(ids)

    monkeypatch.setattr(runtime, "interpreted_target", runtime.GpuTarget("sm_90", 2))
    engine = checked_engine(model, expected)
    answers(engine, sampled([list(range(3, 18))], [3]))
    assert (len(cuda.captures), cuda.replays) == (1, 3)


def attention(heads=2, **options):
    given = torch.randn(1, heads * 16), torch.randn(1, 16), torch.randn(1, 16)
    op = p.Attention(*values(*given), 0, 0, 1, 16, 16, 0.25, torch.bfloat16, **options)
    return op, compiled(op, heads * 16, values(*given)), given


def one_row(position, sequence, table, pool):
    row = torch.tensor([position])
    return p.Step(row, row, torch.tensor([sequence]), [torch.as_tensor(table)], [pool], None)


@pytest.mark.parametrize("position", [0, 127, 128, 700])
def test_a_split_context_reads_only_its_own_length(position):
    op, segment, given = attention(sinks=torch.tensor([-3.0, 4.0]))
    pool, table = torch.randn(64, p.PAGE, 1, 32).bfloat16(), torch.randperm(64)[None]
    pool[table[0, position // p.PAGE], position % p.PAGE :] = torch.nan
    pool[table[0, position // p.PAGE + 1 :]] = torch.nan
    made = p.Value(3, 32)
    twin = in_pytorch.compile([(made, op)], values(*given), [made])
    results = [run(one_row(position, 0, table, pool.clone()), given)[0] for run in (segment, twin)]
    assert_close(results[0], results[1].double(), 1e-5)


@pytest.mark.parametrize(
    ("position", "sequence", "page"),
    [
        (5, 0, -1),
        (5, 0, 2),
        (5, 0, 1 << 60),
        (-3, 0, 0),
        (16, 0, 0),
        (1 << 40, 0, 0),
        (5, 1, 0),
        (5, -1, 0),
    ],
)
def test_kernels_stay_inside_the_pool_whatever_the_step_holds(position, sequence, page):
    (_, segment, given), tables = attention(), torch.tensor([[1], [page], [1]])
    around = torch.full((4, p.PAGE, 1, 32), 1e6).bfloat16()
    around[1], before = 0, around.clone()
    (result,) = segment(one_row(position, sequence, tables[1:2], around[1:3]), given)
    assert not (result.abs() > 1).any()
    assert around[1].eq(0).all() and around[[0, 2, 3]].equal(before[[0, 2, 3]])


def test_a_page_beyond_two_billion_elements():
    _, segment, given = attention(1)
    pages = (1 << 31) // (p.PAGE * 32) + 1
    pool = torch.empty(pages, p.PAGE, 1, 32, dtype=torch.bfloat16)  # Only one page is touched.
    (result,) = segment(one_row(0, 0, [[pages - 1]], pool), given)
    assert pool[-1, 0, 0, 16:].equal(given[2][0].bfloat16())
    assert_close(result, given[2].bfloat16().double())


def test_what_is_left_to_pytorch():
    op, x = attention()[0], p.Value(0, 64)
    assert not program.supports(op._replace(cache_format="mxint8"))
    assert not program.supports(op._replace(sinks=torch.ones(3)))
    assert not program.supports(p.RmsNorm(x, torch.ones(5), 64, 1e-6))
    assert not program.supports(p.Linear(x, torch.ones(64, 64).T))
    assert not program.supports(p.Linear(x, torch.ones(64, 32)))
    shape, dtype = program.pool_entry(op)
    assert (shape, dtype) == in_pytorch.pool_entry(op)
