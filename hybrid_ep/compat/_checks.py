"""Argument checks under DeepEP's names. They all come before a call's first exchange."""

import math
import numbers
import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MAX_TOP_K = 1024  # a buffer's limit
IDS = (torch.int16, torch.int32, torch.int64)
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP32 = (torch.float32,)
BOOL = (torch.bool,)


def rank_and_size(group: Any) -> tuple[int, int]:
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in the group; only its members build the buffer.")
    if group is not None:
        raise TypeError(f"group must be a process group or None, not {type(group).__name__}.")
    return 0, 1


def integer(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = value if type(value) is int else operator.index(value)
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {number}.")
    if highest is not None and number > highest:
        raise ValueError(f"{name} is {number:,}, past the limit of {highest:,}.")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 < (number := float(value)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return number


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


def parts(x: Any, most: int) -> tuple[Tensor, ...]:
    """Tokens as a tuple: their values, and then up to `most - 1` kinds of scales."""
    values, *scales = x if isinstance(x, tuple) and x else (x,)
    if len(scales) >= most:
        raise ValueError(f"x has {len(x)} parts, but may have at most {most}: values and scales.")
    if len(scales) < 2:
        pair = tokens("x", values, "scales, as x=(values, scales)", *scales or [None])
        return tuple(part for part in pair if part is not None)
    values = tensor("x[0]", values, (None, None), None)
    shape = (len(values), None)
    return values, *(tensor(f"x[{i}]", x[i], shape, None, values) for i in range(1, len(x)))


def biases(bias: Any, num_tokens: int, rows: Tensor) -> list[Tensor]:
    """A combine's, of which there may be none, one or a tuple."""
    terms = [term for term in (bias if isinstance(bias, tuple) else [bias]) if term is not None]
    return [tensor("bias", term, (num_tokens, rows.shape[1]), FLOATS, rows) for term in terms]


def local_experts(num_experts: Any, ranks: int) -> int:
    if integer("num_experts", num_experts, 1) % ranks:
        raise ValueError(f"The {num_experts} experts are not a multiple of the {ranks} ranks.")
    return operator.index(num_experts) // ranks


def same(name: str, given: Any, right: int, why: str) -> None:
    """Checks a size that is known already, unless reading it would wait for the device."""
    if given is None or (isinstance(given, Tensor) and given.is_cuda):
        return
    if int(given) != right:
        raise ValueError(f"{name} is {int(given)}, but must be {right}: {why}.")


def unsupported(**arguments: object) -> None:
    """Refuses any of these that is set."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"hybrid-ep does not support DeepEP's {name}.")
