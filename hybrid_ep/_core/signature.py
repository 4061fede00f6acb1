"""What an operation is, packed into one word for the barrier to compare between ranks."""

import functools
from enum import IntEnum

import torch

from .dtypes import ALL_TYPES, ELEMENT_TYPES, Recipe
from .limits import MAX_MIN_REPLICA_ROWS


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
    REPLICATE = 10
    RETURN_GRADIENTS = 11


_NAMES = {
    Operation.DISPATCH_FP8: "dispatch",
    Operation.DISPATCH_QUANTIZED: "dispatch_quantized",
    Operation.INPUT_TENSOR: "input_tensor",
    Operation.RETURN_GRADIENTS: "replicate's backward pass",
}
_RECIPE_ARGUMENTS = {
    Recipe.FP32_SCALES: "True",
    Recipe.BLOCKWISE: '"blockwise"',
    Recipe.MXFP8: '"mxfp8"',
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
    recipe: Recipe = Recipe.NONE,
) -> int:
    """In bits: operation 4, probs' type 3, type 7, hidden 25, scales' type 7, their number 18.
    An operation without the caller's scales has its recipe in place of their number."""
    probs_code, scales_code = (
        0 if each is None else ELEMENT_TYPES[each].code + 1 for each in (probs_dtype, scales_dtype)
    )
    values = ELEMENT_TYPES[dtype].code << 7 | hidden << 14
    return operation | probs_code << 4 | values | scales_code << 39 | (scales or recipe) << 46


def sign_plan(is_static: bool, max_tokens: int, top_k: int, min_replica_rows: int) -> int:
    """With the layout's sizes: ranks must never read each other's windows by different layouts.
    In bits: operation 4, top_k 11, tokens 25, and one more than `min_replica_rows` 24."""
    balancing = 1 + min(min_replica_rows, MAX_MIN_REPLICA_ROWS + 1)
    return _PLANS[is_static] | top_k << 4 | max_tokens << 15 | balancing << 40


def sign_replication(operation: Operation, dtype: torch.dtype, values: int) -> int:
    """In bits: operation 4, type 7, and an expert's values."""
    return operation | ELEMENT_TYPES[dtype].code << 4 | values << 11


def describe(signature: int) -> str:
    operation = Operation(signature & 0xF)
    name = _NAMES.get(operation, operation.name.lower().replace("_", " "))
    if operation in _PLANS:
        if (least := (signature >> 40) - 1) >= 0:
            shown = f"={least}" if least <= MAX_MIN_REPLICA_ROWS else f" over {least - 1}"
            name += f" with balance=True and min_replica_rows{shown}"
        tokens, top_k = signature >> 15 & 2**25 - 1, signature >> 4 & 2**11 - 1
        return f"{name} (room for {tokens} tokens, top_k {top_k})"
    if operation in (Operation.REPLICATE, Operation.RETURN_GRADIENTS):
        return f"{name} (experts of {signature >> 11} x {ALL_TYPES[signature >> 4 & 0x7F]})"
    if operation is Operation.INPUT_TENSOR:
        return name
    parts = [f"width {signature >> 14 & 2**25 - 1}", str(ALL_TYPES[signature >> 7 & 0x7F])]
    if scales_code := signature >> 39 & 0x7F:
        parts.append(f"{signature >> 46} {ALL_TYPES[scales_code - 1]} scales")
    elif recipe := Recipe(signature >> 46):
        argument = "fp8" if operation is Operation.DISPATCH_FP8 else "fp8_backward"
        name += f" with {argument}={_RECIPE_ARGUMENTS[recipe]}"
    probs_code = signature >> 4 & 7
    parts.append(f"{ALL_TYPES[probs_code - 1]} probs" if probs_code else "no probs")
    return f"{name} ({', '.join(parts)})"
