"""Checks on the public functions' arguments. All are local, and come before anything is sent."""

import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._core.config import Config
from ._core.dtypes import ELEMENT_TYPES, FLOAT_TYPES, PROBS_TYPES, Recipe, row_types
from ._core.layout import Layout
from ._core.limits import (
    MAX_CAPACITY,
    MAX_MIN_REPLICA_ROWS,
    MAX_PAD_MULTIPLE,
    MAX_ROUTES,
    MAX_ROUTING_ELEMENTS,
    MAX_SCALES,
)
from ._core.payload import are_experts_dense
from ._core.tables import Request
from ._core.torch_private import is_lazy_zero, without_dispatch_modes

_ROUTING_TYPES = (torch.bool, torch.int16, torch.int32, torch.int64)
_AS_A_MAP = "If it is a map, pass it as a boolean map: routing.bool()."


def integer(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    # Converting a size that the compiler holds as a symbol would fix its value.
    number = value if type(value) is int else operator.index(value)
    if number < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {number}.")
    if highest is not None and number > highest:
        raise ValueError(f"{name} is {number:,}, past the limit of {highest:,}.")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def recipe(name: str, value: Any) -> Recipe:
    if isinstance(value, bool):
        return Recipe.FP32_SCALES if value else Recipe.NONE
    if isinstance(value, str) and value in ("blockwise", "mxfp8"):
        return Recipe.BLOCKWISE if value == "blockwise" else Recipe.MXFP8
    raise TypeError(f'{name} must be True or False, or "blockwise" or "mxfp8", not {value!r}.')


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if not 0 < float(value) < float("inf"):
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return float(value)


def check_group(group: Any) -> None:
    if group is None:
        return
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in the group; only its members build the buffer.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or None, not {type(group).__name__}.")


def resolve_device(device: Any) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device {device!r} is not valid: {error}") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device must be a CUDA device or the CPU, not {resolved}.")
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (resolved.index or 0) >= found:
        raise ValueError(f"device is {resolved}, but torch finds {found} CUDA devices.")
    if resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return resolved


def check_row_type(name: str, dtype: Any, device: torch.device) -> None:
    if dtype not in row_types(device):
        raise _wrong_type(name, dtype, row_types(device))


def balancing(balance: Any, min_replica_rows: Any, config: Config) -> int:
    """`Request.min_replica_rows`."""
    least = integer("min_replica_rows", min_replica_rows, 0)
    if not flag("balance", balance):
        return -1
    if not config.spare_experts:
        raise ValueError("balance=True needs slots for replicas: Buffer(..., spare_experts=2).")
    return least if least <= MAX_MIN_REPLICA_ROWS else MAX_ROUTES + 1


def plan_request(
    routing: Any,
    pad_multiple: Any,
    capacity: Any,
    expert_capacity: Any,
    zero_unused: Any,
    min_replica_rows: int,
    config: Config,
    static_layouts: list[Layout],
) -> Request:
    _check_routing(routing, config)
    tokens, columns = routing.shape
    is_map = routing.dtype is torch.bool
    pad_multiple = integer("pad_multiple", pad_multiple, 1, MAX_PAD_MULTIPLE)
    zero_unused = flag("zero_unused", zero_unused)
    reservation = len(static_layouts) - 1
    sizes = static_layouts[reservation].sizes
    if capacity is None and expert_capacity is None:
        return Request(
            tokens, columns, int(is_map), pad_multiple, min_replica_rows=min_replica_rows
        )
    if capacity is not None and expert_capacity is not None:
        raise ValueError("Give capacity or expert_capacity, not both.")
    if capacity is None and min_replica_rows >= 0:
        raise ValueError("balance=True evens out ranks, so it takes capacity, not expert_capacity.")
    if capacity is None:
        experts = config.local_experts
        each = row_count("expert_capacity", expert_capacity, pad_multiple, MAX_CAPACITY // experts)
        rows = each * experts
    else:
        each, rows = -1, row_count("capacity", capacity, pad_multiple)
    if tokens > sizes.max_tokens or (columns > sizes.top_k and not is_map):
        raise ValueError(
            f"A static plan keeps to the buffer's max_tokens={sizes.max_tokens} and "
            f"top_k={sizes.top_k}, but the routing is [{tokens}, {columns}]. Build the buffer with "
            "room for it, or call reserve() on every rank."
            + (f" {_AS_A_MAP}" if columns == config.num_experts and not is_map else "")
        )
    static = rows, each, int(zero_unused), reservation
    return Request(tokens, columns, int(is_map), pad_multiple, *static, min_replica_rows)


def check_not_a_map(routing: Tensor, config: Config, top_k: int) -> None:
    """An integer map has the shape of ids. Only so suspect a shape makes the host wait to look.
    With two experts, a map's rows are ordinary ids too, and nothing can tell them apart."""
    columns = routing.shape[1]
    if columns == config.num_experts > max(top_k, 2) and routing.dtype is not torch.bool:
        with without_dispatch_modes():
            extremes = [int(value) for value in routing.aminmax()] if len(routing) else []
        if extremes in ([0, 1], [1, 1]):
            raise ValueError(
                f"routing is {routing.dtype}, so it is read as expert ids. But it has a column for "
                f"each of the {columns} experts, more than top_k={top_k}, and only zeros and ones. "
                f"{_AS_A_MAP} If these are ids, build the buffer with top_k={columns}."
            )


def row_count(name: str, value: Any, pad_multiple: int, highest: int = MAX_CAPACITY) -> int:
    capacity = integer(name, value, 0, highest)
    if capacity % pad_multiple:
        raise ValueError(f"{name}={capacity} must be a multiple of pad_multiple={pad_multiple}.")
    return capacity


def _check_routing(routing: Any, config: Config) -> None:
    _check_tensor("routing", routing, config, _ROUTING_TYPES)
    if routing.dim() != 2:
        raise ValueError(
            f"routing must be [tokens, k] ids or a [tokens, num_experts] boolean map, but its "
            f"shape is {list(routing.shape)}."
        )
    if routing.dtype is torch.bool and routing.shape[1] != config.num_experts:
        raise ValueError(
            f"A boolean routing needs a column for each of the {config.num_experts} experts, "
            f"but has {routing.shape[1]}."
        )
    if routing.numel() > MAX_ROUTING_ELEMENTS:
        raise ValueError(
            f"routing has {routing.numel():,} elements, past the limit of {MAX_ROUTING_ELEMENTS:,}."
        )


def check_matrix(
    name: str, matrix: Any, length: int, unit: str, config: Config, *, any_type: bool = False
) -> None:
    _check_tensor(name, matrix, config, None if any_type else config.row_types)
    shape = matrix.shape
    if len(shape) != 2 or shape[0] != length:
        raise ValueError(
            f"{name} must be [{length}, hidden], as the plan has {length} {unit}, but its shape "
            f"is {list(shape)}."
        )
    if shape[1] * matrix.itemsize > config.row_bytes:
        raise ValueError(
            f"{name} has rows of {shape[1]} x {matrix.dtype}, wider than the buffer's "
            f"{config.hidden_size} x {config.dtype}. Build it with a larger hidden_size or "
            "dtype."
        )


def check_scales(scales: Any, tokens: int, config: Config) -> None:
    _check_tensor("scales", scales, config, None)
    if scales.dim() != 2 or scales.shape[0] != tokens:
        raise ValueError(
            f"scales must be [{tokens}, any width], as the plan has {tokens} tokens, but its shape "
            f"is {list(scales.shape)}."
        )
    if scales.shape[1] > MAX_SCALES:
        raise ValueError(f"{scales.shape[1]:,} scales a token is past the limit of {MAX_SCALES:,}.")


def check_probs(probs: Any, routing_shape: tuple[int, int], config: Config) -> None:
    _check_tensor("probs", probs, config, PROBS_TYPES)
    if probs.shape != routing_shape:
        raise ValueError(
            f"probs must have the routing's shape, {list(routing_shape)}, not {list(probs.shape)}."
        )


def check_row_scalars(name: str, scalars: Any, num_rows: int, config: Config) -> None:
    _check_tensor(name, scalars, config, FLOAT_TYPES)
    if scalars.shape != (num_rows,):
        raise ValueError(
            f"{name} must be [{num_rows}], one for each of the plan's rows, but its shape is "
            f"{list(scalars.shape)}."
        )


def check_experts(name: str, parts: Sequence[Any], is_stacked: bool, config: Config) -> None:
    """`parts` are a tensor for each local expert, or one of them all."""
    for part in parts:
        _check_tensor(name, part, config, ELEMENT_TYPES)
        if part.is_quantized:
            raise TypeError(f"{name} is quantised by torch. Pass its int_repr() and its scales.")
        if (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype):
            raise ValueError(
                f"The experts in {name} must be alike, but one is {_described(parts[0])} and "
                f"another {_described(part)}."
            )
    count = len(parts) if not is_stacked else parts[0].shape[0] if parts[0].dim() else 0
    if count != config.local_experts:
        raise ValueError(
            f"{name} must have an entry for each of the {config.local_experts} local experts, but "
            f"has {count}."
        )


def check_replicas(
    name: str, replicas: Any, parts: Sequence[Tensor], is_stacked: bool, config: Config
) -> None:
    _check_tensor(name, replicas, config, (parts[0].dtype,))
    shape = (config.spare_experts, *parts[0].shape[is_stacked:])
    if replicas.shape != shape:
        raise ValueError(
            f"{name} must be {list(shape)}, an expert for each spare slot, but its shape is "
            f"{list(replicas.shape)}."
        )


def check_writable(name: str, parts: Sequence[Tensor], is_stacked: bool) -> None:
    for part in parts:
        if not are_experts_dense(part, is_stacked) or part.is_conj():
            raise ValueError(f"{name} is written in place, so it must be contiguous.")
        if part.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} is written in place, which autograd would not follow. Detach it, or call "
                "under torch.no_grad()."
            )


def _described(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} of {tensor.dtype}"


def _wrong_type(name: str, dtype: Any, allowed: Collection[torch.dtype]) -> TypeError:
    return TypeError(f"{name} must be one of {', '.join(map(str, allowed))}, not {dtype!r}.")


def _check_tensor(
    name: str, tensor: Any, config: Config, allowed: Collection[torch.dtype] | None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if allowed is None:
        if tensor.is_quantized or tensor.is_complex():
            raise TypeError(
                f"{name} must have a float, integer or boolean type, not {tensor.dtype}."
            )
    elif tensor.dtype not in allowed:
        raise _wrong_type(name, tensor.dtype, allowed)
    if tensor.device != config.device:
        raise ValueError(f"{name} is on {tensor.device}, but the buffer is on {config.device}.")
    # A compiled graph's operators are given real tensors, whatever stands in for them here.
    if not (torch.compiler.is_compiling() or is_ordinary(tensor)):
        raise TypeError(f"{name} must be an ordinary dense tensor, not a wrapped or sparse one.")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its values lie in its own memory, where the kernels read them. Those of a wrapper
    such as DTensor do not, and nor do those of autograd's lazy zeros and negations."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_nested or is_lazy_zero(tensor) or tensor.is_neg())
    )
