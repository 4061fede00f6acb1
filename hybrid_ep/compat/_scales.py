"""FP8 in the forms of DeepEP's low-latency mode."""

import torch
from torch import Tensor

_BLOCK_VALUES = 128  # that share a scale
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_SMALLEST_MAGNITUDE = 1e-4  # DeepEP's floor for a block
_MANTISSA_BITS = 23
_PACKED = 4  # exponents in an int32


def check_width(hidden: int, use_ue8m0: bool) -> None:
    multiple = _BLOCK_VALUES * (_PACKED if use_ue8m0 else 1)
    if hidden % multiple:
        name = "use_ue8m0" if use_ue8m0 else "use_fp8"
        raise ValueError(f"{name} needs a multiple of {multiple} values a token, not {hidden}.")


def quantise_by_powers_of_two(x: Tensor, packed: bool) -> tuple[Tensor, Tensor]:
    """Scales are rounded up. They are fp32, or packed: the exponents alone, four to an int32."""
    blocks = x.float().unflatten(1, (-1, _BLOCK_VALUES))
    # As in our kernels, an infinity becomes NaN and leaves its neighbours alone.
    blocks = blocks.where(blocks.isfinite(), torch.nan)
    least = blocks.abs().nan_to_num_(0).amax(2).clamp_(min=_SMALLEST_MAGNITUDE) / _LARGEST
    exponents = (least.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
    scales = (exponents << _MANTISSA_BITS).view(torch.float32)
    values = (blocks / scales[:, :, None]).flatten(1).to(torch.float8_e4m3fn)
    if packed:
        scales = exponents.new_empty((len(x), exponents.shape[1] // _PACKED))
        scales.view(torch.uint8).copy_(exponents)
    return values, scales


def column_major(scales: Tensor) -> Tensor:
    """Within each expert, as DeepGEMM loads them."""
    return scales.mT.contiguous().mT
