"""Rows to and from e4m3, with the same bits as csrc/device/fp8.cuh."""

import torch
from torch import Tensor

from .._core.layout import BLOCK_VALUES, ceil_div

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and an fp32 scale for each block of them."""
    tokens, hidden = x.shape
    blocks = x.new_zeros(
        (tokens, ceil_div(hidden, BLOCK_VALUES), BLOCK_VALUES), dtype=torch.float32
    )
    blocks.flatten(1)[:, :hidden] = x
    finite = blocks.isfinite()
    scales = blocks.abs().where(finite, 0).amax(2) / _LARGEST
    scales.clamp_(min=torch.finfo(torch.float32).smallest_normal)
    values = (blocks * scales.reciprocal()[..., None]).where(finite, torch.nan)
    return values.flatten(1)[:, :hidden].to(torch.float8_e4m3fn), scales


def restore(values: Tensor, scales: Tensor) -> Tensor:
    """In fp32."""
    return values.float() * scales.repeat_interleave(BLOCK_VALUES, 1)[:, : values.shape[1]]
