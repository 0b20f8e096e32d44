"""How much KL each weight's rounding errors cost, from one backward pass."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..checkpoints import Checkpoint, Progress
from ..models.layers import in_packed_order
from ..models.packing import checked_for_packing
from .layerwise import Call, Layerwise, refusing_errors


@torch.inference_mode(False)
@torch.enable_grad()
def visit_sensitivities(
    source: Checkpoint,
    names: list[str],
    ids: Tensor,
    device: torch.device | str,
    visit: Callable[[str, Tensor, Tensor], None],
    progress: Progress,
) -> None:
    """Calls visit(name, values, cost); cost is the KL per unit of each value's squared error.

    For small weight changes d, KL is half of dᵀFd, where the Fisher matrix F is the second moment
    of the gradient with labels drawn from the model itself. Rounding errors are nearly independent,
    so F's diagonal is enough. Routing changes have no gradient and are left out, so the ratios
    between weights are reliable, but the total KL must be measured.

    The ids [windows, length] are one batch, run with gradient checkpointing: the backward pass
    loads each layer again. So memory holds every layer's input and one layer's weights.
    """
    runner, unvisited = Layerwise(source, device), dict.fromkeys(names)
    model, total, steps = runner.model, 4 * len(runner.layers), itertools.count(1)

    def run(call: Call) -> Any:
        runner.load(call.index)
        step = next(steps)  # The backward pass takes three times as long as the forward.
        progress(min(max(step, 3 * step - total // 2), total - 1), total)
        return call.run()

    def on_call(call: Call) -> Any:
        # The first run may leave state in its arguments, and the second must not see that.
        calls = iter([call, call.copied(lambda tensor: tensor)])
        return checkpoint(lambda: run(next(calls)), use_reentrant=False, preserve_rng_state=False)

    @torch.no_grad()
    def on_gradient(name: str, weight: Tensor) -> None:
        cost = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad = None
        cost = in_packed_order(model, name, cost.square_().mul_(0.5 / ids.numel()))
        visit(name, checked_for_packing(model, name, weight.detach()), cost)
        del unvisited[name]

    hooks = []
    for name in names:
        weight = model.get_parameter(name).requires_grad_()
        hooks.append(
            weight.register_post_accumulate_grad_hook(functools.partial(on_gradient, name))
        )
    try:
        hidden = runner.hidden(ids, on_call)
        if hidden.requires_grad:
            with refusing_errors(source.name):
                hidden.backward(_loss_gradient(runner, hidden.detach(), ids))
    finally:
        for hook in hooks:
            hook.remove()
    # Some weights have no gradient, such as those of a sparse attention's indexer.
    for index, own in itertools.groupby(list(unvisited), runner.layer_of):
        runner.load(index)
        for name in own:
            on_gradient(name, model.get_parameter(name))
    progress(total, total)


def _loss_gradient(runner: Layerwise, hidden: Tensor, ids: Tensor) -> Tensor:
    """Differentiates the loss on sampled labels a window at a time, since logits are large."""
    generator, gradient = torch.Generator(hidden.device).manual_seed(0), torch.empty_like(hidden)
    for window, last in enumerate(hidden):
        last = last[None].clone().requires_grad_()
        logits = runner.logits(last, ids[window, None])[0]
        labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        gradient[window] = torch.autograd.grad(loss, last)[0][0]
    return gradient
