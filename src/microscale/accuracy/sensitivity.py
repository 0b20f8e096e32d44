"""How much KL each weight's rounding adds, from one backward pass over some text.

For small changes d of the weights, KL is half of dᵀFd, where the Fisher matrix F is the second
moment of the gradient when labels are drawn from the model itself. Rounding errors are nearly
independent, so F's diagonal is enough. This leaves out changes of routing, which have no gradient:
trust the ratios between weights, and measure the total.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..checkpoints import Checkpoint, Progress
from ..models.layers import in_packed_order
from ..models.packing import to_quantize
from .layerwise import Layerwise

# Called with a weight's name, its values, and what each one's squared error adds to KL.
Visit = Callable[[str, Tensor, Tensor], None]


@torch.enable_grad()
def visit_sensitivities(
    source: Checkpoint,
    names: list[str],
    ids: Tensor,
    device: torch.device | str,
    visit: Visit,
    progress: Progress,
) -> None:
    """Holds every layer's input, and one layer's weights."""
    walk, inputs = Layerwise(source, ids.shape[1], device), []
    count = len(walk.layers)
    with torch.no_grad():
        hidden = walk.embed(ids)
        for index in range(count):
            inputs.append(hidden.clone())
            with walk.layer(index) as run:
                walk.advance(run, hidden)
            progress(index + 1, 4 * count)  # going back takes three times as long

    generator, gradient = torch.Generator(device).manual_seed(0), torch.empty_like(hidden)
    for window, last in enumerate(hidden):
        last = last[None].clone().requires_grad_()
        logits = walk.logits(last)[0]
        labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        gradient[window] = torch.autograd.grad(loss, last)[0][0]

    for index in reversed(range(count)):
        hidden, own = inputs.pop(), [name for name in names if walk.layer_of(name) == index]
        with walk.layer(index) as run:
            weights = [walk.model.get_parameter(name).requires_grad_() for name in own]
            fisher = [torch.zeros_like(weight) for weight in weights]
            for batch in walk.batches(len(ids)):
                x = hidden[batch].clone().requires_grad_()
                gradient[batch], *found = torch.autograd.grad(
                    run(x), [x, *weights], gradient[batch], materialize_grads=True
                )
                for total, part in zip(fisher, found, strict=True):
                    total.addcmul_(part, part, value=0.5 / ids.numel())
            for name, weight, total in zip(own, weights, fisher, strict=True):
                total = in_packed_order(walk.model, name, total)
                visit(name, to_quantize(walk.model, name, weight.detach()), total)
        progress(count + 3 * (count - index), 4 * count)
