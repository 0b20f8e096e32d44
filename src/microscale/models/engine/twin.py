"""The copy of a module that a probe runs: in float32, with exact activations, and without hooks.

It shares the large weights. Stand-ins take the place of what is slow to run and that no family
binds for itself: the experts, which may also be on other ranks, and the head.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...backends import primitives as p
from ...torch_private import children_of
from ...transformers_private import with_eager_attention
from ..experts import is_experts
from ..mixins import copy_as, overriding, underlying
from ..modules import PackedExperts, PackedWeight
from .builder import Builder
from .registry import binds

_RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")


class StandIn(nn.Module):
    """Takes a module's place. Its parent can still read the module's attributes."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self)["original"] = original

    def __getattr__(self, name: str) -> Any:
        own = children_of(self)
        return own[name] if name in own else getattr(vars(self)["original"], name)


class Skipped(StandIn):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


@binds(f"{__name__}.Skipped")
def _skipped(b: Builder, m: Any, x: p.Value, *_: Any, **__: Any) -> p.Value:
    return x


class ScalarExperts(StandIn):
    """Each expert multiplies by a number of its own, so that a wrong id or weight shows."""

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **_: Any
    ) -> Tensor:
        factors = (top_k_weights * (top_k_index + 0.5).sin()).sum(-1, keepdim=True)
        return hidden_states.roll(1, -1) * factors / 4


class _Linear(nn.Linear):
    """Holds one matrix at a time in float32, since a whole layer of them may not fit."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight.float(), self.bias)


@binds(f"{__name__}._Linear")
def _linear(b: Builder, m: Any, x: p.Value) -> p.Value:
    return b.emit(p.Linear(x, m.weight, m.bias))


class _Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return self.weight[input].float()


class SmallHead(StandIn):
    """Repeats a few logits across the vocabulary. They are large enough for a soft cap to show."""

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        (count, width), device = original.weight.shape, original.weight.device
        self.out_features, self._repeats = count, torch.arange(count, device=device) % 32
        self._rows = random_rows(32, width, device)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._rows)[..., self._repeats]


def random_rows(count: int, width: int, device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, width, generator=generator, dtype=torch.float32, device="cpu")
    return rows.to(device)


def twins(root: nn.Module, stand_ins: Mapping[Any, nn.Module]) -> dict[nn.Module, Any]:
    """Copies `root`, and maps each module that was reached to its copy."""
    found = dict(stand_ins)
    _twin_of(root, found, {})
    return found


def _twin_of(module: Any, found: dict[nn.Module, Any], configs: dict[int, Any]) -> Any:
    if module is None or module in found:
        return found.get(module)
    if isinstance(module, PackedExperts) or is_experts(module):
        return found.setdefault(module, ScalarExperts(module))
    twin = found[module] = _in_float32(module)
    own = vars(twin)
    # peft's forward can unmerge an adapter, which would write to the shared weights.
    changes: dict[str, Any] = {"training": False, "activation_format": None, "merged_adapters": []}
    own.update({key: value for key, value in changes.items() if key in own})
    if hasattr(config := own.get("config"), "get_text_config"):
        own["config"] = _config_twin(config, configs)
    for name, child in children_of(module).items():
        children_of(twin)[name] = _twin_of(child, found, configs)
    return twin


def _config_twin(config: Any, configs: dict[int, Any]) -> Any:
    """Sub-configs are replaced too, since a multimodal class makes its masks from the text's."""
    if id(config) not in configs:
        configs[id(config)] = with_eager_attention(config)
        settings = vars(configs[id(config)])
        settings.update({key: False for key in _RECORDED if key in settings})
        parts = {key: settings.get(key) for key in config.sub_configs}
        settings.update({k: _config_twin(v, configs) for k, v in parts.items() if v is not None})
    return configs[id(config)]


def _in_float32(module: Any) -> Any:
    kind: Any = type(module)
    if kind is nn.Linear:
        kind = _Linear
    elif isinstance(module, nn.Embedding) and isinstance(module.weight, Tensor):
        kind = (overriding if kind is nn.Embedding else underlying)(module, _Embedding)
    twin = copy_as(module, kind)
    if isinstance(module, PackedWeight):
        twin.dtype = torch.float32
        return twin
    for name, values in module.named_parameters(recurse=False, remove_duplicate=False):
        is_shared = name == "weight" and kind is not type(module) and values.numel() > 1 << 20
        if values.is_floating_point() and not is_shared:
            twin.register_parameter(name, nn.Parameter(values.detach().float(), False))
    for name, values in module.named_buffers(recurse=False, remove_duplicate=False):
        setattr(twin, name, values.float().clone() if values.is_floating_point() else values)
    return twin
