"""Loading a cargo's tokens into the form in which they travel, and unloading them into rows."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.layout import scales_offset
from .._core.payload import Cargo
from .._core.status import Failure
from . import fp8
from . import rows as move
from .memory import prefer_huge_pages
from .rows import as_bytes, bits, poison_if_failed
from .tables import Arrivals, CpuTables


def load(cargo: Cargo, tokens: Tensor | slice, wire: Tensor) -> None:
    """`wire` is bytes, with a row for each of the tokens."""
    values, scales = _parts(cargo, wire)
    if cargo.quantises:
        for part, quantised in zip((values, scales), fp8.quantise(cargo.x[tokens]), strict=True):
            part.copy_(as_bytes(quantised))
        return
    move.gather(as_bytes(cargo.x), tokens, values)
    if cargo.scales is not None:
        move.gather(as_bytes(cargo.scales), tokens, scales)


def loaded(cargo: Cargo) -> Tensor:
    """All of this rank's tokens, outside any window."""
    if not cargo.has_scales:
        return as_bytes(cargo.x)
    wire = cargo.x.new_empty((len(cargo.x), cargo.token_bytes), dtype=torch.uint8)
    load(cargo, slice(None), wire)
    return wire


def poison_cargo_if_failed(cargo: Cargo, failure: Failure) -> bool:
    return poison_if_failed(failure, cargo.rows, cargo.row_scales, cargo.row_probs, cargo.dots)


def zero_idle_rows(cargo: Cargo, tables: CpuTables) -> None:
    prefer_huge_pages(cargo.rows)
    for matrix in (cargo.rows, cargo.row_scales):
        if matrix is not None:
            as_bytes(matrix)[tables.zero_rows] = 0
    for scalars in (cargo.row_probs, cargo.dots):
        if scalars is not None:
            bits(scalars)[tables.idle_rows] = 0


def unload(cargo: Cargo, wire: Tensor, arrivals: Arrivals) -> None:
    """None of the arrivals was dropped."""
    values, scales = _parts(cargo, wire)
    if not len(arrivals.rows):
        return
    if cargo.weights is not None:
        move.scatter_weighted(
            values, arrivals, cargo.weights, cargo.rows, cargo.saved_rows, cargo.dots
        )
    elif cargo.quantises and cargo.row_scales is None:
        values = move.typed(values[arrivals.tokens], torch.float8_e4m3fn)
        scales = move.typed(scales[arrivals.tokens], torch.float32)
        cargo.rows[arrivals.rows] = fp8.restore(values, scales).to(cargo.rows.dtype)
    else:
        move.scatter(values, arrivals, as_bytes(cargo.rows))
        if cargo.row_scales is not None:
            move.scatter(scales, arrivals, as_bytes(cargo.row_scales))


def _parts(cargo: Cargo, wire: Tensor) -> tuple[Tensor, Tensor]:
    values = cargo.value_bytes
    return wire[:, :values], wire[:, scales_offset(values) : cargo.token_bytes]
