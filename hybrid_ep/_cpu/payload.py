"""Loading a payload's tokens into the form in which they travel, and unloading them into rows."""

import torch
from torch import Tensor

from .._core.layout import scales_offset
from .._core.payload import Fp8, Payload, ScaleColumns, Scaled, Weighted, row_bytes
from . import fp8
from . import rows as move
from .memory import prefer_huge_pages
from .rows import as_bytes, bits
from .tables import Arrivals, CpuIndices


def has_scales(payload: Payload) -> bool:
    return bool(payload.recipe) or isinstance(payload.form, Scaled)


def load(payload: Payload, tokens: Tensor | slice, wire: Tensor) -> None:
    """`wire` is bytes, with a row for each of the tokens."""
    values, scales = _parts(payload, wire)
    if payload.recipe:
        quantised = fp8.quantise(payload.x[tokens], payload.recipe)
        for part, source in zip((values, scales), quantised, strict=True):
            part.copy_(as_bytes(source))
        return
    move.gather(as_bytes(payload.x), tokens, values)
    if isinstance(payload.form, Scaled):
        move.gather(as_bytes(payload.form.scales), tokens, scales)


def loaded(payload: Payload) -> Tensor:
    """All of this rank's tokens, outside any window."""
    if not has_scales(payload):
        return as_bytes(payload.x)
    wire = payload.x.new_empty((len(payload.x), payload.token_bytes), dtype=torch.uint8)
    load(payload, slice(None), wire)
    return wire


def poison_results(payload: Payload) -> None:
    form = payload.form
    all_scales = form.row_scales if isinstance(form, ScaleColumns) else _row_scales(payload)
    move.poison(payload.rows, all_scales, _row_scalars(payload))


def zero_idle_rows(payload: Payload, indices: CpuIndices) -> None:
    prefer_huge_pages(payload.rows)
    for matrix in (payload.rows, _row_scales(payload)):
        if matrix is not None:
            as_bytes(matrix)[indices.zero_rows] = 0
    if (scalars := _row_scalars(payload)) is not None:
        bits(scalars)[indices.idle_rows] = 0


def unload(payload: Payload, wire: Tensor, arrivals: Arrivals) -> None:
    """None of the arrivals was dropped."""
    (values, scales), form, rows = _parts(payload, wire), payload.form, payload.rows
    if not len(arrivals.rows):
        return

    def read(tokens: Tensor) -> Tensor:
        """In the rows' type."""
        chosen = values.index_select(0, tokens)
        if payload.recipe:
            return fp8.restore(chosen, scales[tokens], payload.recipe, rows.dtype)
        return move.typed(chosen, rows.dtype)

    if isinstance(form, Weighted):
        move.scatter_weighted(read, arrivals, form.weights, rows, form.saved_rows, form.dots)
    elif isinstance(form, Fp8) and form.row_scales is None:
        rows[arrivals.rows] = read(arrivals.tokens)
    else:
        move.scatter(values, arrivals, as_bytes(rows))
        if (row_scales := _row_scales(payload)) is not None:
            move.scatter(scales, arrivals, as_bytes(row_scales))


def _row_scales(payload: Payload) -> Tensor | None:
    return payload.form.row_scales if isinstance(payload.form, Fp8 | Scaled) else None


def _row_scalars(payload: Payload) -> Tensor | None:
    return payload.form.dots if isinstance(payload.form, Weighted) else payload.row_probs


def _parts(payload: Payload, wire: Tensor) -> tuple[Tensor, Tensor]:
    values = payload.x.shape[1] if payload.recipe else row_bytes(payload.x)
    return wire[:, :values], wire[:, scales_offset(values) : payload.token_bytes]
