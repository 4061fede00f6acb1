"""What an operation is, packed into one word for the barrier to compare between ranks."""

from __future__ import annotations

from enum import IntEnum

import torch


class Operation(IntEnum):
    PLAN = 1
    DISPATCH = 2
    COMBINE = 3
    DISPATCH_BACKWARD = 4
    COMBINE_BACKWARD = 5


def _float_types() -> list[torch.dtype]:
    """Those that the kernels compute with, in the order of their `Type`, then the 8-bit ones."""
    narrow = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
    found = (getattr(torch, f"float8_{name}", None) for name in narrow)
    return [torch.bfloat16, torch.float16, torch.float32, torch.float64, *filter(None, found)]


_TYPES = _float_types()
TYPE_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}


def sign(operation: Operation, rows: torch.Tensor, probs: torch.Tensor | None) -> int:
    probs_code = 0 if probs is None else TYPE_CODES[probs.dtype] + 1
    return operation | TYPE_CODES[rows.dtype] << 8 | probs_code << 16 | rows.shape[1] << 24


def describe(signature: int) -> str:
    operation = Operation(signature & 0xFF)
    name = operation.name.lower().replace("_", " ")
    if operation is Operation.PLAN:
        return name
    probs_code = signature >> 16 & 0xFF
    probs = f"{_TYPES[probs_code - 1]} probs" if probs_code else "no probs"
    return f"{name} (width {signature >> 24}, {_TYPES[signature >> 8 & 0xFF]}, {probs})"
