"""What one dispatch or combine carries, and where it is to end up.

Matrices have contiguous rows, and vectors are contiguous. The extension reads these records by
their fields' names, in csrc/bindings/records.h.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .layout import quantized_bytes, scales_offset


class Fp8(NamedTuple):
    """The tokens are quantised to e4m3 on their way."""

    row_scales: Tensor | None  # without these, the rows are restored to the tokens' type


class Scaled(NamedTuple):
    """The caller's own scales travel behind the tokens, untouched."""

    scales: Tensor
    row_scales: Tensor


class ScaleColumns(NamedTuple):
    """The tokens are some columns of scales that did not fit behind an earlier payload."""

    row_scales: Tensor  # all of them, for a failure to mark


class Weighted(NamedTuple):
    """The backward pass of a weighted combine: each row is its token times the row's weight."""

    weights: Tensor
    saved_rows: Tensor | None
    dots: Tensor | None  # of each row's token with its saved row


class Payload(NamedTuple):
    """A dispatch: tokens in, rows out."""

    x: Tensor
    rows: Tensor
    probs: Tensor | None = None
    row_probs: Tensor | None = None
    form: Fp8 | Scaled | ScaleColumns | Weighted | None = None
    is_forward: bool = True  # the statistics count only those rows
    in_place: bool = False  # `x` is the zero-copy input, so as it is, it needs no staging

    @property
    def token_bytes(self) -> int:
        """Of a token on its way, with its scales."""
        if isinstance(self.form, Fp8):
            return quantized_bytes(self.x.shape[1])
        if isinstance(self.form, Scaled):
            return scales_offset(row_bytes(self.x)) + row_bytes(self.form.scales)
        return row_bytes(self.x)

    def split(self, widest: int) -> list[Payload]:
        """Scales that do not fit behind their tokens follow by themselves, as tokens would."""
        if not isinstance(self.form, Scaled) or self.token_bytes <= widest:
            return [self]
        scales, row_scales = self.form
        columns, form = widest // scales.itemsize, ScaleColumns(row_scales)
        parts = zip(scales.split(columns, 1), row_scales.split(columns, 1), strict=True)
        return [self._replace(form=None), *(Payload(x, rows, form=form) for x, rows in parts)]


class Reduction(NamedTuple):
    """A combine: rows in, tokens out."""

    rows: Tensor
    y: Tensor
    weights: Tensor | None = None
    row_probs: Tensor | None = None  # their gradients, in the backward pass of a dispatch
    probs: Tensor | None = None


def row_bytes(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize
