"""What an operation is, packed into one word for the barrier to compare between ranks."""

from __future__ import annotations

from enum import IntEnum

import torch
from torch import Tensor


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

# Those that the kernels compute with, in the order of their `Type`, then 8-bit ones for probs.
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
PROBS_TYPES = (*FLOAT_TYPES, torch.float8_e4m3fn, torch.float8_e5m2)
# `dispatch_quantized` moves any other as bytes.
_OTHERS = {value for value in vars(torch).values() if type(value) is torch.dtype} - {*PROBS_TYPES}
_TYPES = [*PROBS_TYPES, *sorted(_OTHERS, key=str)]
TYPE_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}


def poison_byte(dtype: torch.dtype) -> int:
    """What a failed operation fills a result with: every byte of a NaN, if the type has one."""
    if dtype in PROBS_TYPES:
        return 0xFF
    if not dtype.is_floating_point or "float4" in str(dtype):
        return 0
    return 0x80 if str(dtype).endswith("fnuz") else 0xFF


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
    parts = [f"width {signature >> 14 & 2**25 - 1}", str(_TYPES[signature >> 7 & 0x7F])]
    if scales_code := signature >> 39 & 0x7F:
        parts.append(f"{signature >> 46} {_TYPES[scales_code - 1]} scales")
    probs_code = signature >> 4 & 7
    parts.append(f"{_TYPES[probs_code - 1]} probs" if probs_code else "no probs")
    return f"{name} ({', '.join(parts)})"
