"""The types of tensors, as the kernels and the signatures number them."""

from enum import IntEnum
from typing import NamedTuple

import torch

# Those that the kernels compute with, in the order of their `Type`, then 8-bit ones for probs.
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
PROBS_TYPES = (*FLOAT_TYPES, torch.float8_e4m3fn, torch.float8_e5m2)
# `dispatch_quantized` moves any other as bytes.
_OTHERS = {value for value in vars(torch).values() if type(value) is torch.dtype} - {*PROBS_TYPES}
ALL_TYPES = [*PROBS_TYPES, *sorted(_OTHERS, key=str)]


class Recipe(IntEnum):
    """How tokens are quantised to e4m3 on their way. Mirrored in csrc/kernels/movers.h."""

    NONE = 0
    FP32_SCALES = 1  # one for each 128 values
    BLOCKWISE = 2  # a power of two for each 128 values
    MXFP8 = 3  # a power of two for each 32 values


class ElementType(NamedTuple):
    code: int
    itemsize: int
    poison: int  # what a failed operation fills a result with: every byte of a NaN, or else zero


def _poison(dtype: torch.dtype) -> int:
    if not dtype.is_floating_point or "float4" in str(dtype):
        return 0
    return 0x80 if str(dtype).endswith("fnuz") else 0xFF


# The extension reads this too, in csrc/bindings/records.h.
ELEMENT_TYPES = {
    dtype: ElementType(code, dtype.itemsize, _poison(dtype)) for code, dtype in enumerate(ALL_TYPES)
}


def row_types(device: torch.device) -> tuple[torch.dtype, ...]:
    return FLOAT_TYPES if device.type == "cpu" else FLOAT_TYPES[:3]
