"""What one operation carries, and where it is to end up.

Matrices have contiguous rows, and vectors are contiguous. The extension reads these records by
their fields' names, in csrc/bindings/records.h.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .dtypes import Recipe
from .layout import quantized_bytes, scales_offset
from .limits import MAX_LISTED_EXPERTS


class Fp8(NamedTuple):
    """The tokens are quantised to e4m3 on their way."""

    recipe: Recipe
    # Only with fp32 scales. Without these, the rows are restored to the tokens' type.
    row_scales: Tensor | None = None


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
    recipe: Recipe  # a quantised token is restored to its type before either product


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
    def recipe(self) -> Recipe:
        return self.form.recipe if isinstance(self.form, Fp8 | Weighted) else Recipe.NONE

    @property
    def token_bytes(self) -> int:
        """Of a token on its way, with its scales."""
        if self.recipe:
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


class Replication(NamedTuple):
    """Some of this rank's experts go to their replicas, or have the replicas' gradients added."""

    experts: list[int]  # their addresses; each is as long as a row of `replicas`
    first_expert: int  # among this rank's
    replicas: Tensor  # [spare experts, values], contiguous
    returns: bool  # the gradients
    result: Tensor  # a vector, for a failure to mark

    @property
    def nbytes(self) -> int:
        """Of one expert."""
        return row_bytes(self.replicas)


def list_replications(
    parts: Sequence[Tensor], is_stacked: bool, replicas: Tensor, returns: bool
) -> list[Replication]:
    """`parts` are a tensor for each local expert, or one of them all. Each expert is contiguous."""
    first, addresses = parts[0].detach(), [part.data_ptr() for part in parts]
    if is_stacked:
        addresses = [addresses[0] + n * first.stride(0) * first.itemsize for n in range(len(first))]
    matrix = replicas.detach().view(len(replicas), replicas.numel() // len(replicas))
    result = (matrix if not returns else first if first.is_contiguous() else first[0]).view(-1)
    return [
        Replication(addresses[n : n + MAX_LISTED_EXPERTS], n, matrix, returns, result)
        for n in range(0, len(addresses), MAX_LISTED_EXPERTS)
    ]


def are_experts_dense(tensor: Tensor, is_stacked: bool) -> bool:
    """Whether each expert in it is contiguous, and has memory of its own."""
    if not is_stacked or tensor.is_contiguous():
        return tensor.is_contiguous()
    return tensor[0].is_contiguous() and tensor.stride(0) >= tensor[0].numel()


def row_bytes(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize
