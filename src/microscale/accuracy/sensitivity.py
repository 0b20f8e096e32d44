"""How much KL each weight's rounding errors cost, from one backward pass."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ..checkpoints import Checkpoint, Progress
from ..models.layers import in_packed_order
from ..models.packing import checked_for_packing
from .backward import run_backward
from .layerwise import Layerwise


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

    Rounding errors are nearly independent, so the Fisher matrix's diagonal is enough. It leaves out
    routing changes, so the ratios between weights are reliable, but the total KL must be measured.
    The ids [windows, length] are one batch.
    """
    runner, unvisited = Layerwise(source, device), dict.fromkeys(names)
    model = runner.model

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
        run_backward(runner, ids, progress)
    finally:
        for hook in hooks:
            hook.remove()
    # Some weights have no gradient, such as those of a sparse attention's indexer.
    for index, own in itertools.groupby(list(unvisited), runner.layer_of):
        runner.load(index)
        for name in own:
            on_gradient(name, model.get_parameter(name))
    progress(4 * len(runner.layers), 4 * len(runner.layers))
