"""Accepts a binding only if it computes what the module's own forward does, on a few tokens.

Both run on a float32 twin, in which only the first layer of each structure is kept. Nothing is
sent to other ranks, and the global random state is left alone.
"""

import contextlib
import functools
import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...backends import primitives as p
from ..towers import output_head, tower_names
from .builder import Builder, Span
from .families.common import causal_lm
from .program import Executor, Program
from .twin import ScalarExperts, Skipped, SmallHead, random_rows, twins

_TOKENS = 6  # These fit in one page.
_MARKED = 16
_LARGEST_ROUNDING = 2e-2
_MISMATCH = "its binding does not match its own forward"
_SCALARS = {bool, int, float, str, type(None)}


class Verdict(NamedTuple):
    failure: str | None = None
    culprit: type | None = None  # The class of a stateless module that fails by itself.
    outputs: int = 0  # The length of the tuple that a block returns, or 0 for a tensor.


class _InconclusiveError(Exception):
    """The module's own result is not finite, so the verdict must not outlive its weights."""


_verdicts = weakref.WeakKeyDictionary[nn.Module, dict[Any, tuple[Verdict, bytes | None]]]()


def probe_model(model: Any, b: Builder) -> Verdict:
    """Probes a model that `b` has bound."""
    return _cached(model, b, lambda: _probe_model(model, b))


def probe_block(model: Any, b: Builder) -> Verdict:
    """Probes the stateless block of `model` that `b` has bound."""
    span = b.spans[-1]
    return _cached(model, b, lambda: _probe_block(span, twins(span.module, _experts(b)), b))


def _cached(model: Any, b: Builder, probe: Callable[[], Verdict]) -> Verdict:
    # Settings that no binding reads count too, since they may be what a forward multiplies by.
    root: Any = b.spans[-1].module
    configs = (model.config, model.config.get_text_config()) if root is model else ()
    kinds = [type(span.module) for span in b.spans] + [type(module) for module, _ in b.own_forwards]
    settings = tuple(map(_settings, (root, *configs)))
    key = tuple(b.structure), tuple(kinds), settings, b.device, torch.get_default_dtype()
    verdicts = _verdicts.setdefault(model, {})
    verdict, mark = verdicts.get(key, (None, None))
    # A failure may be the weights' doing, as with a router of zeros whose scores all tie.
    if verdict is None or (verdict.failure and mark != _mark(root)):
        try:
            with torch.no_grad(), torch.autocast(b.device.type, enabled=False), _quiet_kernels():
                verdict = probe()
        except (_InconclusiveError, torch.OutOfMemoryError, MemoryError) as error:
            return Verdict(str(error) or "its probe ran out of memory")
        except Exception as error:  # A forward may raise anything on a twin.
            verdict = Verdict(f"its probe failed ({type(error).__name__}: {error})")
        if len(verdicts) >= 64:
            verdicts.clear()
        verdicts[key] = verdict, _mark(root) if verdict.failure else None
    return verdict


def _mark(module: nn.Module) -> bytes:
    """The first values of each float weight, which change whenever it is trained or loaded."""
    starts = [x.detach().flatten()[:_MARKED].float().cpu() for x in module.parameters()]
    return torch.cat([torch.zeros(0), *starts]).numpy().tobytes()


@contextlib.contextmanager
def _quiet_kernels() -> Iterator[None]:
    """transformers warns that its DeltaNet is slow, which would mislead: only the probe runs it."""

    def is_other(record: logging.LogRecord) -> bool:
        return "is falling back to its reference" not in str(record.msg)

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _settings(holder: Any) -> Hashable:
    skipped = ("layer_idx", "training")
    return tuple(
        (k, v) for k, v in vars(holder).items() if type(v) in _SCALARS and k not in skipped
    )


def _experts(b: Builder) -> dict[nn.Module, nn.Module]:
    return {module: ScalarExperts(module) for module in b.expert_modules}


def _builder(b: Builder, copies: dict[nn.Module, Any]) -> Builder:
    """A twin's classes may differ, so it is told which modules run their own forward."""
    refused = {copies[module]: why for module, why in b.own_forwards if module in copies}
    return Builder(torch.float32, b.device, refused=refused)


def _probe_model(model: Any, b: Builder) -> Verdict:
    modules, head = dict(model.named_modules()), output_head(model)
    towers = [modules[name] for name in tower_names(model) if name in modules]
    stand_ins: dict[Any, nn.Module] = _experts(b)
    stand_ins |= {module: Skipped(module) for module in (*towers, *_repeated_layers(model, b))}
    copies = twins(model, stand_ins | {head: SmallHead(head)})
    twin, builder = copies[model], _builder(b, copies)
    program = builder.program(builder.require(twin, binder=causal_lm))
    vocabulary = model.get_input_embeddings().weight.shape[0]
    for first in (11, 43):  # The second try is in case a router's scores all but tied.
        ids = (first + 5 * torch.arange(_TOKENS, device=b.device)) % vocabulary
        forward = functools.partial(twin, input_ids=ids[None], use_cache=False, return_dict=True)
        theirs, tolerance = forward().logits[0], _tolerance(b)
        error = _error(_run(program, ids, []), theirs)
        if tolerance < error <= _LARGEST_ROUNDING:
            with _jittered(twin):
                tolerance += _error(forward().logits[0], theirs)
        if error <= tolerance:
            return Verdict()
    for span in b.spans:
        if span.x is not None and span.module in copies and span.module not in (*stand_ins, head):
            with contextlib.suppress(Exception):  # Not every module can run alone.
                if _probe_block(span, copies, b).failure:
                    return Verdict(_MISMATCH, type(span.module))
    return Verdict(_MISMATCH)


def _probe_block(span: Span, copies: dict[nn.Module, Any], b: Builder) -> Verdict:
    assert span.x is not None
    twin, builder, width = copies[span.module], _builder(b, copies), span.x.width
    options: dict[str, Any] = {"size": span.size} if span.size else {}
    program = builder.program(builder.require(twin, builder.input(width), **options))
    for seed in range(2):
        x = random_rows(_TOKENS, width, b.device, seed)
        # The rows go from small to large, so that an epsilon or a clamp shows.
        x *= torch.logspace(-2, 1, _TOKENS, device=b.device)[:, None]
        theirs = twin(x.view(1, _TOKENS, -1, span.size).clone() if span.size else x[None].clone())
        outputs = len(theirs) if isinstance(theirs, tuple) else 0
        theirs = theirs[0] if outputs else theirs
        ours = _run(program, x.new_zeros(_TOKENS, dtype=torch.int64), [x])
        is_shaped = span.size or theirs.shape == (1, *ours.shape)
        if is_shaped and _error(ours, theirs.reshape(_TOKENS, -1)) <= _tolerance(b):
            return Verdict(outputs=outputs)
    return Verdict(_MISMATCH)


def _run(program: Program, ids: Tensor, inputs: list[Tensor]) -> Tensor:
    executor, positions = Executor(program), torch.arange(len(ids), device=ids.device)
    pools = [ids.new_zeros((1, *pool.shape), dtype=pool.dtype) for pool in executor.pools]
    tables = [ids.new_zeros(1, 1) for _ in program.kinds]
    step = p.Step(ids, positions, 0 * positions, tables, pools, [(0, len(ids), 0)])
    ropes = [rope(positions, [len(ids)] * len(ids)) for rope in program.ropes]
    return executor(step, inputs + ropes)[0]


def _tolerance(b: Builder) -> float:
    # A GPU may multiply float32 as TF32, which keeps 11 bits.
    return 1e-4 if b.device.type == "cpu" else 5e-3


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Returns the largest relative error of a row."""
    if not theirs.isfinite().all():
        raise _InconclusiveError("its own forward gives values that are not finite")
    if ours.shape != theirs.shape:
        return math.inf
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)).max())


@contextlib.contextmanager
def _jittered(twin: nn.Module) -> Iterator[None]:
    """Moves each linear layer's results by about 16 ulps, to show how much rounding matters.

    Large biases in queries and keys give attention logits that float32 holds to few decimals.
    """

    def jitter(module: nn.Module, inputs: Any, y: Tensor) -> Tensor:
        return y + y * random_rows(1, y.numel(), y.device).view(y.shape) * 2**-19

    with contextlib.ExitStack() as stack:
        for module in twin.modules():
            if isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_hook(jitter))
        yield


def _repeated_layers(model: nn.Module, b: Builder) -> Iterator[nn.Module]:
    """Yields each layer that is like an earlier one, unless another layer reads its KV cache."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = {layer for own in lists for layer in own}
    readers = Counter(op.pool for _, op in b.instructions if isinstance(op, p.Stateful))
    seen: set[Any] = set()
    for module, first, end, *_ in b.spans:
        own = [op for _, op in b.instructions[first:end] if isinstance(op, p.Stateful)]
        if module not in layers or not own:
            continue
        if any(readers[op.pool] > 1 and getattr(op, "k", None) for op in own):
            continue
        settings = tuple((type(part), _settings(part)) for part in module.modules())
        if (key := (_relative(b, first, end), settings)) in seen:
            yield module
        seen.add(key)


def _relative(b: Builder, first: int, end: int) -> Hashable:
    """Returns the structure of these instructions, without what depends on where they are."""
    start, inputs = b.instructions[first][0].number, b.instructions[0][0].number

    def relative(field: Any) -> Any:
        if not isinstance(field, p.Value) or field.number < inputs:
            return field
        return max(field.number - start, -1), field.width

    return tuple(
        tuple(relative(f) for f, name in zip(fields, _names(fields), strict=True) if name != "pool")
        for fields in b.structure[first:end]
    )


def _names(structure: Any) -> list[str]:
    return [""] * len(structure) if structure[0] is p.Call else ["", *structure[0]._fields]
