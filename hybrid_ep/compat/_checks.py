"""Checks under DeepEP's names. One call here is several of ours, so all come before the first."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import FLOAT_TYPES

IDS = (torch.int16, torch.int32, torch.int64)
FLOATS = FLOAT_TYPES
FP32 = (torch.float32,)
BOOL = (torch.bool,)


def tensor(
    name: str,
    value: Any,
    shape: tuple[int | None, ...],
    dtypes: Collection[torch.dtype] | None,
    beside: Tensor | None = None,
) -> Tensor:
    """Returns it without its history: DeepEP's callers write the backward pass themselves."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}.")
    if dtypes is not None and value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}.")
    found = value.shape
    if found != shape and not _fits(found, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have the shape [{wanted}], not {list(found)}.")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} is on {value.device}, but the tokens are on {beside.device}.")
    return value.detach() if value.requires_grad else value


def _fits(found: torch.Size, shape: tuple[int | None, ...]) -> bool:
    return len(found) == len(shape) and all(
        wanted is None or wanted == size for wanted, size in zip(shape, found, strict=True)
    )


def tokens(name: str, x: Any, scales_name: str, scales: Any) -> tuple[Tensor, Tensor | None]:
    """Tokens of a float type, or of any type with their scales."""
    checked = tensor(name, x, (None, None), None)
    if scales is not None:
        return checked, tensor(scales_name, scales, (checked.shape[0], None), None, checked)
    if checked.dtype not in FLOATS:
        raise TypeError(f"{name} is {checked.dtype}, so it needs {scales_name}.")
    return checked, None


def same(name: str, given: Any, right: int, why: str) -> None:
    """A size that is known already. One on the device is not read, as the host would wait."""
    if given is None or (isinstance(given, Tensor) and given.is_cuda):
        return
    if int(given) != right:
        raise ValueError(f"{name} is {int(given)}, but must be {right}: {why}.")


def lacking(**arguments: object) -> None:
    """Refuses any of these that is set."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"hybrid-ep does not support DeepEP's {name}.")
