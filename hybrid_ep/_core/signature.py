"""What an operation is, packed into one word for the barrier to compare between ranks."""

from __future__ import annotations

from enum import IntEnum

from torch import Tensor

from .dtypes import ALL_TYPES, TYPE_CODES


class Operation(IntEnum):
    PLAN = 1
    DISPATCH = 2
    COMBINE = 3
    DISPATCH_BACKWARD = 4
    COMBINE_BACKWARD = 5
    STATIC_PLAN = 6
    DISPATCH_FP8 = 7
    DISPATCH_QUANTIZED = 8
    INPUT_TENSOR = 9


_NAMES = {
    Operation.DISPATCH_FP8: "dispatch with fp8=True",
    Operation.DISPATCH_QUANTIZED: "dispatch_quantized",
    Operation.INPUT_TENSOR: "input_tensor",
}
_PLANS = (Operation.PLAN, Operation.STATIC_PLAN)


def sign(
    operation: Operation, rows: Tensor, probs: Tensor | None, scales: Tensor | None = None
) -> int:
    """In bits: operation 4, probs' type 3, type 7, width 25, scales' type 7, their width 18."""
    probs_code = 0 if probs is None else TYPE_CODES[probs.dtype] + 1
    signature = operation | probs_code << 4 | TYPE_CODES[rows.dtype] << 7 | rows.shape[1] << 14
    if scales is None:
        return signature
    return signature | TYPE_CODES[scales.dtype] + 1 << 39 | scales.shape[1] << 46


def sign_plan(is_static: bool, max_tokens: int, top_k: int) -> int:
    """With the layout's sizes: ranks must never read each other's windows by different layouts."""
    return _PLANS[is_static] | top_k << 8 | max_tokens << 24


def describe(signature: int) -> str:
    operation = Operation(signature & 0xF)
    name = _NAMES.get(operation, operation.name.lower().replace("_", " "))
    if operation in _PLANS:
        return f"{name} (room for {signature >> 24} tokens, top_k {signature >> 8 & 0xFFFF})"
    if operation is Operation.INPUT_TENSOR:
        return name
    parts = [f"width {signature >> 14 & 2**25 - 1}", str(ALL_TYPES[signature >> 7 & 0x7F])]
    if scales_code := signature >> 39 & 0x7F:
        parts.append(f"{signature >> 46} {ALL_TYPES[scales_code - 1]} scales")
    probs_code = signature >> 4 & 7
    parts.append(f"{ALL_TYPES[probs_code - 1]} probs" if probs_code else "no probs")
    return f"{name} ({', '.join(parts)})"
