"""Rows to and from e4m3, with the same bits as csrc/device/fp8.cuh."""

import torch
from torch import Tensor

from .._core.dtypes import Recipe
from .._core.layout import BLOCK_VALUES, round_up
from .rows import typed

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_FP32 = torch.finfo(torch.float32)
_MX_VALUES = BLOCK_VALUES // 4  # that share an e8m0 on the way


def quantise(x: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The values, and their scales: an fp32 for each block, or an e8m0 for each quarter of one."""
    tokens, hidden = x.shape
    padded = x.new_zeros((tokens, round_up(hidden, BLOCK_VALUES)), dtype=torch.float32)
    padded[:, :hidden] = x
    sharing = _MX_VALUES if recipe is Recipe.MXFP8 else BLOCK_VALUES
    blocks = padded.view(tokens, padded.shape[1] // sharing, sharing)
    finite = blocks.isfinite()
    largest = blocks.abs().where(finite, 0).amax(2)
    if recipe is Recipe.FP32_SCALES:
        sent = scales = (largest / _LARGEST).clamp_(min=_FP32.smallest_normal)
    else:
        exponents = _scale_exponents(largest)
        sent, scales = exponents.repeat_interleave(sharing // _MX_VALUES, 1), _from_e8m0(exponents)
    values = (blocks * scales.reciprocal()[..., None]).where(finite, torch.nan)
    return values.flatten(1)[:, :hidden].to(torch.float8_e4m3fn), sent


def restore(values: Tensor, scales: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    """From the bytes of what `quantise` gives."""
    wide, hidden = typed(values, torch.float8_e4m3fn).float(), values.shape[1]
    if recipe is Recipe.FP32_SCALES:
        wide *= typed(scales, torch.float32).repeat_interleave(BLOCK_VALUES, 1)[:, :hidden]
        return wide.to(dtype)
    wide *= _from_e8m0(scales).repeat_interleave(_MX_VALUES, 1)[:, :hidden]
    # The type's largest values have been rounded up to a power of two that it does not have.
    limit = min(torch.finfo(dtype).max, _FP32.max)
    return wide.clamp_(-limit, limit).to(dtype)


def _scale_exponents(largest: Tensor) -> Tensor:
    """The e8m0 of `largest / 448`, rounded up. 448 is 1.75 * 2**8, and the sum carries into the
    exponent just when the significand is over 1.75."""
    return (((largest.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp_(min=0).to(torch.uint8)


def _from_e8m0(exponents: Tensor) -> Tensor:
    """The least, 2**-127, is a subnormal."""
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)
