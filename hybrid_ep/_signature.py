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


# Those that the kernels compute with, in the order of their `Type`, then 8-bit ones for probs.
# In each, all ones is NaN, which is how a failed kernel marks its results.
_TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
_TYPES += [torch.float8_e4m3fn, torch.float8_e5m2]
TYPE_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}


def sign(operation: Operation, rows: torch.Tensor, probs: torch.Tensor | None) -> int:
    probs_code = 0 if probs is None else TYPE_CODES[probs.dtype] + 1
    return operation | TYPE_CODES[rows.dtype] << 8 | probs_code << 16 | rows.shape[1] << 24


def sign_plan(max_tokens: int, top_k: int) -> int:
    """With the layout's sizes: ranks must never read each other's windows by different layouts."""
    return Operation.PLAN | top_k << 8 | max_tokens << 24


def describe(signature: int) -> str:
    operation = Operation(signature & 0xFF)
    name = operation.name.lower().replace("_", " ")
    if operation is Operation.PLAN:
        return f"{name} (room for {signature >> 24} tokens, top_k {signature >> 8 & 0xFFFF})"
    probs_code = signature >> 16 & 0xFF
    probs = f"{_TYPES[probs_code - 1]} probs" if probs_code else "no probs"
    return f"{name} (width {signature >> 24}, {_TYPES[signature >> 8 & 0xFF]}, {probs})"
