"""summary: a model's formats, sizes, kernels and decoder, as text."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from ..backends import backend_for
from ..display import aligned, dtype_name, listed, size_text
from ..tensor import storage
from .engine.derived import expanded_bytes
from .engine.options import default_cache_format
from .generation import decoder_in_use
from .host_experts import host_experts
from .modules import GroupedExperts, PackedEmbedding, PackedExperts, PackedLinear, PackedWeight
from .packing import embedding_weight, origin_of
from .towers import in_tower, output_head, tower_names


class _Stored(NamedTuple):
    kind: str
    format: str
    numel: int
    nbytes: int


def summary(model: nn.Module) -> str:
    """Returns a table of formats and sizes, then the share packed, the kernels and the decoder."""
    groups: dict[tuple[str, str], list[_Stored]] = {}
    for stored in _inventory(model):
        groups.setdefault((stored.kind, stored.format), []).append(stored)

    rows = [["", "format", "tensors", "weights", "size", "bits"]]
    for (kind, format), members in sorted(groups.items()):
        count, nbytes = sum(m.numel for m in members), sum(m.nbytes for m in members)
        bits = 8 * nbytes / max(count, 1)
        sizes = [f"{count:,}", size_text(nbytes), f"{bits:.2f}"]
        rows.append([kind, format, str(len(members)), *sizes])
    decoder = decoder_lines(model) if hasattr(model, "generate") else []
    earlier = origin_of(model).get("requantized_from")
    notes = [f"requantized from {listed(map(str, earlier))}"] if isinstance(earlier, list) else []
    return "\n".join([aligned(rows, left=2), headline(model), *notes, *decoder])


def decoder_lines(model: nn.Module) -> list[str]:
    """The last line names the decoder. Any before it say what else it stores."""
    lines = [f"decoder: {decoder_in_use(model)}"]
    if format := default_cache_format(model):
        lines.insert(0, f"KV cache: {format}")
    if nbytes := expanded_bytes(model):
        lines.insert(0, f"the decoder holds {size_text(nbytes)} more, in weights that it expands")
    return lines


def headline(model: nn.Module) -> str:
    """Returns one line with the model's size, the share of weights packed, and the kernels."""
    inventory = list(_inventory(model))
    total = max(sum(stored.numel for stored in inventory), 1)
    packed = sum(stored.numel for stored in inventory if not stored.kind.startswith("unpacked"))
    share = math.floor(1000 * packed / total) / 10  # rounded down, so that 100% means all
    size = size_text(sum(stored.nbytes for stored in inventory))
    return f"{size}, {share:.1f}% of weights packed; {_placement(model)}kernels: {_kernels(model)}"


def _placement(model: nn.Module) -> str:
    if not (layers := host_experts(model)):
        return ""
    size = size_text(sum(stored.nbytes for layer in layers for stored in _inventory(layer)))
    device = embedding_weight(model).device if hasattr(model, "get_input_embeddings") else None
    return f"experts on the CPU ({size}){f', the rest on {device}' if device else ''}; "


def _inventory(model: nn.Module) -> Iterator[_Stored]:
    head = output_head(model)
    seen: set[nn.Module] = set()
    towers = tower_names(model)
    for name, module in model.named_modules():
        if in_tower(name, towers):
            kind = "towers"
        elif module is head or isinstance(module, PackedEmbedding):
            kind = "embeddings"
        else:
            kind = "experts" if isinstance(module, PackedExperts) else "linear"
        for weight in module.children():
            if isinstance(weight, PackedWeight) and weight not in seen:
                seen.add(weight)
                q = weight.tensor
                yield _Stored(kind, q.format, q.shape.numel(), q.nbytes)
    for name, parameter in model.named_parameters():
        kind = "unpacked towers" if in_tower(name, towers) else "unpacked"
        yield _Stored(kind, dtype_name(parameter.dtype), parameter.numel(), parameter.nbytes)


def _kernels(model: nn.Module) -> str:
    weights = [module.tensor for module in model.modules() if isinstance(module, PackedWeight)]
    if not weights:
        return "PyTorch's own"
    parts = sorted({backend_for(q.device, q).describe(q.device) for q in weights})
    matmuls = [m for m in model.modules() if isinstance(m, PackedLinear | PackedExperts)]
    parts += sorted({f"{module.activation_format or 'exact'} activations" for module in matmuls})
    if grouped := sum(isinstance(module, GroupedExperts) for module in matmuls):
        parts.append(f"{grouped} expert layers run as grouped matmuls around the model's own gate")
    layouts = [storage(tensor).layout for tensor in weights]
    if slow := sum(layout is not None and not layout.ordinary for layout in layouts):
        parts.append(f"{slow} tensors with extreme values take a slow path")
    return ", ".join(parts)
