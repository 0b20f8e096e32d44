"""Backward passes of a random gradient, whose second moment is the model's Fisher matrix F.

For a small change d, KL is half of dᵀFd. Routing changes have no gradient, and are left out.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..checkpoints import Progress
from .layerwise import Call, Layerwise, refusing_errors, tensors_in

_LOGIT_ROWS = 512  # Logits are large, so the loss is differentiated this many tokens at a time.
_SIGN_PLACES = 1 << 16


@torch.inference_mode(False)
@torch.enable_grad()
def run_backward(
    runner: Layerwise,
    ids: Tensor,
    progress: Progress,
    on_gradient: Callable[[int, Tensor], None] | None = None,
    seed: int = 0,
) -> None:
    """Runs a batch of ids [windows, length] forward and backward, loading each layer twice.

    Memory holds every layer's input and one layer's weights. on_gradient(layer, gradient) gets the
    gradient at the hidden states that a layer's first call returns, if the loss depends on them.
    """
    total, steps, called = 4 * len(runner.layers), itertools.count(1), set()

    def run(call: Call) -> Any:
        runner.load(call.index)
        step = next(steps)  # The backward pass takes three times as long as the forward.
        progress(min(max(step, 3 * step - total // 2), total - 1), total)
        return call.run()

    def on_call(call: Call) -> Any:
        # The first run may leave state in its arguments, and the second must not see that.
        calls = iter([call, call.copied(lambda tensor: tensor)])
        result = checkpoint(lambda: run(next(calls)), use_reentrant=False, preserve_rng_state=False)
        if on_gradient is not None and call.index not in called:
            called.add(call.index)
            hidden = tensors_in(result)[0]
            if not hidden.requires_grad:
                hidden += hidden.new_zeros((), requires_grad=True)
            hidden.register_hook(lambda gradient: on_gradient(call.index, gradient))
        return result

    hidden = runner.hidden(ids, on_call)
    if hidden.requires_grad:
        with refusing_errors(runner.source.name):
            hidden.backward(_loss_gradient(runner, hidden.detach(), ids, seed))


def _loss_gradient(runner: Layerwise, hidden: Tensor, ids: Tensor, seed: int) -> Tensor:
    generator, parts = torch.Generator().manual_seed(seed), []
    size = max(_LOGIT_ROWS // ids.shape[1], 1)
    for last, own in zip(hidden.split(size), ids.split(size), strict=True):
        last = last.clone().requires_grad_()
        logits = runner.logits(last, own)
        parts.append(torch.autograd.grad(logits, last, fisher_sample(logits, generator))[0])
    return torch.cat(parts)


def fisher_sample(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a random gradient at the logits, with the second moment diag(p) - ppᵀ.

    The cross-entropy on a drawn label has that moment too, but its size varies far more.
    """
    p, size = logits.detach().softmax(-1), logits.shape[-1]
    # Each token takes its signs from a random place in one table, which saves most of the draws.
    signs = torch.randint(2, (size + _SIGN_PLACES,), generator=generator).to(p).mul_(2).sub_(1)
    places = torch.randint(_SIGN_PLACES, p.shape[:-1], generator=generator).to(p.device)
    roots = signs.unfold(0, size, 1)[places].mul_(p.sqrt())
    sums = roots.sum(-1, keepdim=True)
    if not sums.isfinite().all():
        raise ValueError("the model gives a NaN or an infinity on the calibration text")
    return roots.addcmul_(p, sums, value=-1)


class Use(NamedTuple):
    """One call of a module inside a layer."""

    module: nn.Module
    inputs: list[Tensor]
    gradient: Tensor  # at its output; zeros if the loss does not depend on that


@torch.inference_mode(False)
@torch.enable_grad()
def trace_uses(
    call: Call, modules: Sequence[nn.Module], gradient: Tensor
) -> tuple[Tensor, list[Use]]:
    """Runs a copy of a layer's call, and takes its hidden states' `gradient` back to the modules.

    Returns those hidden states, and each call of one of the modules.
    """
    uses: list[Use] = []

    def mark(module: nn.Module, arguments: Any, options: Any, output: Tensor) -> Tensor:
        inputs = [x.detach() for x in tensors_in((arguments, options))]
        uses.append(Use(module, inputs, torch.zeros_like(output, requires_grad=True)))
        return output + uses[-1].gradient

    hooks = [module.register_forward_hook(mark, with_kwargs=True) for module in modules]
    try:
        hidden = tensors_in(call.copied().run())[0]
    finally:
        for hook in hooks:
            hook.remove()
    found: Sequence[Tensor] = [use.gradient for use in uses]
    if hidden.requires_grad:
        with refusing_errors(call.source):
            found = torch.autograd.grad(hidden, found, gradient.clone(), materialize_grads=True)
    pairs = zip(uses, found, strict=True)
    return hidden.detach(), [use._replace(gradient=own.detach()) for use, own in pairs]
