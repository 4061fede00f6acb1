"""What one dispatch carries, in which form, and where it is to end up."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from .layout import BLOCK_VALUES, Layout, ceil_div, scales_offset, window_pitch


@dataclass(slots=True)
class Cargo:
    """Matrices have contiguous rows; probs and weights are contiguous."""

    x: Tensor
    rows: Tensor
    probs: Tensor | None = None
    row_probs: Tensor | None = None
    is_call: bool = True  # for the statistics: not the rest of one
    is_forward: bool = True
    in_place: bool = False  # `x` is the input tensor, so as it is, it needs no staging

    # `x` travels as e4m3. Without `row_scales` it is restored to its own type.
    quantises: bool = False
    scales: Tensor | None = None  # or the caller's own travel with it, untouched
    row_scales: Tensor | None = None

    # The backward pass of a weighted combine: each row is scaled, and its token is dotted with the
    # same row of `saved_rows`.
    weights: Tensor | None = None
    saved_rows: Tensor | None = None
    dots: Tensor | None = None

    @property
    def row_scalars(self) -> Tensor | None:
        return self.row_probs if self.weights is None else self.dots

    @property
    def has_scales(self) -> bool:
        return self.quantises or self.scales is not None

    @property
    def value_bytes(self) -> int:
        """Of a token on its way."""
        return self.x.shape[1] * (1 if self.quantises else self.x.itemsize)

    @property
    def token_bytes(self) -> int:
        """Likewise, with its scales."""
        if self.quantises:
            scale_bytes = 4 * ceil_div(self.x.shape[1], BLOCK_VALUES)
        elif self.scales is not None:
            scale_bytes = self.scales.shape[1] * self.scales.itemsize
        else:
            return self.value_bytes
        return scales_offset(self.value_bytes) + scale_bytes

    def staging(self, layout: Layout) -> tuple[int, int]:
        """In one node: the offset of the staged tokens in a window, and their pitch."""
        if self.has_scales:
            # In the slots, since `x` may be the input tensor.
            return layout.slots_offset, window_pitch(self.token_bytes)
        return layout.staged_offset, self.value_bytes

    def split(self, widest: int) -> list[Cargo]:
        """Scales that do not fit behind their tokens follow by themselves, as tokens would."""
        if self.scales is None or self.row_scales is None or self.token_bytes <= widest:
            return [self]
        columns = widest // self.scales.itemsize
        parts = zip(self.scales.split(columns, 1), self.row_scales.split(columns, 1), strict=True)
        return [
            replace(self, scales=None, row_scales=None),
            *(Cargo(*part, is_call=False) for part in parts),
        ]
