"""What an operation is, packed into one word for the barrier to compare between ranks."""

import functools
from enum import IntEnum

import torch

from .dtypes import ALL_TYPES, ELEMENT_TYPES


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


@functools.lru_cache(maxsize=256)
def sign(
    operation: Operation,
    dtype: torch.dtype,
    hidden: int,
    probs_dtype: torch.dtype | None = None,
    scales_dtype: torch.dtype | None = None,
    scales: int = 0,
) -> int:
    """In bits: operation 4, probs' type 3, type 7, hidden 25, scales' type 7, their number 18."""
    probs_code, scales_code = (
        0 if each is None else ELEMENT_TYPES[each].code + 1 for each in (probs_dtype, scales_dtype)
    )
    values = ELEMENT_TYPES[dtype].code << 7 | hidden << 14
    return operation | probs_code << 4 | values | scales_code << 39 | scales << 46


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
