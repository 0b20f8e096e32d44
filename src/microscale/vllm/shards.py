"""This rank's packed weights. Updates keep their addresses, which CUDA graphs have captured."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..backends import backend_for
from ..checkpoints.checkpoint import AnyTensor, format_name
from ..checkpoints.values import by_rows
from ..formats import Format
from ..ops.codec import quantize
from ..tensor import (
    QuantizedTensor,
    format_of,
    from_storage,
    scale_dtype,
    storage,
    take_rows,
    unprepared,
)
from .tracing import Placement


class Shard:
    """The rows of one of vLLM's parameters that have one format, gathered from their sources.

    Args:
        format: None for floats, which are part of a fused layer whose other rows are packed.
        shape: [N, K] or [E, N, K].
        placements: By the name of each source. Rows that none of them fills are zero.
        like: Gives the device, and the dtype of floats.
    """

    def __init__(
        self,
        format: Format | None,
        shape: tuple[int, ...],
        placements: Mapping[str, Placement],
        like: Tensor,
    ) -> None:
        # vLLM cuts rows anywhere, so each row gets its own block scales and global scale.
        self.format = format and format.by_rows()
        self.shape, self.placements, self._like = shape, placements, like
        self._weight: AnyTensor | None = None
        self._staged: list[Tensor] = []  # Row-major, until every source has come.
        self._arrived: set[str] = set()

    @property
    def weight(self) -> AnyTensor:
        if self._weight is None:
            raise RuntimeError(f"{min(self.placements)} has not been loaded")
        return self._weight

    def write(self, name: str, values: AnyTensor, first_row: int = 0) -> None:
        """Takes its rows of a source. `values` may be a run of experts, from `first_row` on."""
        self._staged = self._staged or self._zeros()
        sources, targets = self.placements[name].rows()
        parts = self._columns(name, values)
        for staged, part in zip(self._staged, parts, strict=True):
            rows = part.flatten(0, -2)[(sources - first_row).to(part.device)]
            staged[targets.to(staged.device)] = rows.to(staged)
        self._arrived.add(name)
        if self._arrived == self.placements.keys():
            whole = [part.view(*self.shape[:-1], -1) for part in self._staged]
            self.discard_staged()
            if self.format is None:
                self._hold(whole[0])
            else:
                codes, scales, global_scale = (*whole, None)[:3]
                self._hold(from_storage(self.format, self.shape, codes, scales, global_scale))

    def discard_staged(self) -> None:
        self._staged, self._arrived = [], set()

    def fill_with_dummies(self, scale_rule: str | None) -> None:
        """Repeats one small row. It is really quantized, so that it gets a real weight's layout."""
        row = torch.linspace(-1e-3, 1e-3, self.shape[-1], device=self._like.device)[None]
        if self.format is None:
            self._hold(row.to(self._like).expand(self.shape).contiguous())
        else:
            first = torch.zeros(self.shape[:-1], dtype=torch.int64, device=row.device)
            self._hold(take_rows(quantize(row, self.format.name, scale_rule), first))

    def _zeros(self) -> list[Tensor]:
        like, format = self._like, self.format
        shape = torch.Size(self.shape[:-1]).numel(), self.shape[-1]
        if format is None:
            return [like.new_zeros(shape)]
        codes = like.new_zeros(format.codes_shape(shape), dtype=torch.uint8)
        scales = like.new_zeros(format.scales_shape(shape), dtype=scale_dtype(format))
        global_scale = like.new_ones(shape[0], 1, dtype=torch.float32)
        return [codes, scales] + [global_scale] * format.has_global_scale

    def _columns(self, name: str, values: AnyTensor) -> list[Tensor]:
        """Returns views of this rank's columns of the source, one for each staged tensor."""
        first, width, format = self.placements[name].first_column, self.shape[-1], self.format
        if isinstance(values, Tensor) and format is None:
            return [values.narrow(-1, first, width)]
        if isinstance(values, Tensor) or not format or format_of(values).by_rows() != format:
            raise other_format(name, format_name(values), format)
        q = by_rows(unprepared(values))
        codes = q.codes.narrow(-1, format.codes_shape((first,))[0], format.codes_shape((width,))[0])
        scales = q.scales.narrow(-1, format.blocks(first), format.blocks(width))
        return [part for part in (codes, scales, q.global_scale) if part is not None]

    def _hold(self, values: AnyTensor) -> None:
        old = self._weight
        if isinstance(values, Tensor):
            self._weight = old.copy_(values) if isinstance(old, Tensor) else values
            return
        backend = backend_for(values.device, values)
        if not isinstance(old, QuantizedTensor):
            self._weight = backend.prepare(values)
            return
        new, home = storage(backend.prepare(values, old)), storage(old)
        if new.global_scale is not None and home.global_scale is not None:
            new = new._replace(global_scale=home.global_scale.copy_(new.global_scale))
        if new.scales.data_ptr() != home.scales.data_ptr() and values.device.type != "cpu":
            raise ValueError(
                f"{min(self.placements)} comes with another kind of scales than vLLM started "
                "with, which CUDA graphs would not see; keep to one scale_rule"
            )
        self._weight = from_storage(*new)


def other_format(name: str, found: str, held: Format | None) -> ValueError:
    return ValueError(
        f"{name} is {found}, but vLLM started with it in {held.name if held else 'floats'}; "
        "restart it to change formats"
    )
