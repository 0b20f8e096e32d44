"""Records which experts the routers choose during a forward pass."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .experts import is_experts
from .mixins import own_class
from .modules import PackedExperts

# These blocks do not pass expert ids [T, k] to their experts. Their router's last output is its
# logits, of which it chooses the largest.
_SCORING_BLOCKS = ("Llama4TextMoe", "JetMoeMoE", "JetMoeMoA")
_ROUTED_BLOCKS = ("DbrxExperts",)  # These are given the ids, in place of the module within them.


@contextlib.contextmanager
def recording_routing(root: nn.Module | None) -> Iterator[list[list[Tensor]]]:
    """Yields a list per MoE layer, which collects the expert ids [T, k] of this thread's calls."""
    calls: dict[nn.Module, list[Tensor]] = {}
    thread, covered = threading.get_ident(), set[nn.Module]()

    # `options` has a default because another thread can call a half-registered hook without it.
    def record(module: nn.Module, arguments: tuple[Tensor, ...], options: Any = None) -> None:
        if threading.get_ident() == thread:
            calls[module].append([*arguments, *options.values()][1].int())

    def record_largest(router: Any, _: Any, output: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:
            calls[router].append(output[-1].topk(router.top_k).indices.int())

    with contextlib.ExitStack() as stack:
        for module in root.modules() if root else ():
            if module in covered:
                continue
            kind = own_class(module).__name__
            if kind in _SCORING_BLOCKS:
                calls[router := module.get_submodule("router")] = []
                stack.enter_context(router.register_forward_hook(record_largest))
            elif kind in _ROUTED_BLOCKS or is_experts(module) or isinstance(module, PackedExperts):
                calls[module] = []
                stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
            else:
                continue
            covered.update(module.modules())
        yield list(calls.values())
