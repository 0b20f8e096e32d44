"""Records which experts the routers choose during a forward pass."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .layers import is_experts
from .modules import PackedExperts


@contextlib.contextmanager
def recording_routing(root: nn.Module | None) -> Iterator[list[list[Tensor]]]:
    """Yields a list per MoE layer, which collects the expert ids [T, k] of this thread's calls."""
    modules = [
        m for m in (root.modules() if root else ()) if is_experts(m) or isinstance(m, PackedExperts)
    ]
    calls: dict[nn.Module, list[Tensor]] = {module: [] for module in modules}
    thread = threading.get_ident()

    # `options` has a default because another thread can call a half-registered hook without it.
    def record(module: nn.Module, arguments: tuple[Tensor, ...], options: Any = None) -> None:
        if threading.get_ident() == thread:
            calls[module].append([*arguments, *options.values()][1].int())

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield list(calls.values())
