"""Copying experts' weights to their replicas, and returning the gradients. Each is the other's
backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _arguments as arguments
from ._autograd import RECOMPUTE_MARK, needs_gradient, ordinary, waited
from ._core.tables import Tables
from ._core.torch_private import is_under_compiler
from ._plan import Plan, check_plan
from ._protocol.exchange import Exchange


def replicate(
    weights: Tensor | Sequence[Tensor], plan: Plan, *, out: Tensor | None = None
) -> Tensor:
    """Fetches the weights of the experts that this rank has borrowed. Collective; differentiable.

    Args:
        weights: `[local experts, ...]`, or one tensor for each local expert; of any type and size.
        plan: One that was made with `balance=True`.
        out: A contiguous tensor to fill and return. There is then no gradient.

    Returns:
        `[spare_experts, ...]`, in the order of the plan's last blocks. An unused slot is zeros.
    """
    parts, is_stacked = _check_experts("weights", weights, plan)
    exchange = plan._exchange
    if out is not None:
        arguments.check_replicas("out", out, parts, is_stacked, exchange.config)
        arguments.check_writable("out", [out], False)
    if is_under_compiler():
        from . import _compiled

        if out is None and plan._packed is not None:
            return _compiled.replicate(parts, is_stacked, plan)
        return _compiled.eagerly(_replicate, parts, is_stacked, plan, out)
    return _replicate(parts, is_stacked, plan, out)


def return_gradients(gradients: Tensor, plan: Plan, *, into: Tensor | Sequence[Tensor]) -> None:
    """The backward pass of `replicate`, for code that has its own. Collective; not differentiable.

    It adds each replica's gradient to its owner's, in place, and touches no other expert's.

    Args:
        gradients: `[spare_experts, ...]`. Those of unused slots are never read.
        plan: The one that the weights were fetched with.
        into: `[local experts, ...]`, or one contiguous tensor for each local expert.
    """
    parts, is_stacked = _check_experts("into", into, plan)
    config, gradients = plan._exchange.config, waited(gradients)
    arguments.check_replicas("gradients", gradients, parts, is_stacked, config)
    arguments.check_row_type("gradients", gradients.dtype, config.device)
    arguments.check_writable("into", parts, is_stacked)
    if is_under_compiler():
        from . import _compiled

        return _compiled.eagerly(_add_gradients, gradients, plan, parts, is_stacked)
    return _add_gradients(gradients, plan, parts, is_stacked)


def sum_gradients(exchange: Exchange, tables: Tables, gradients: Tensor) -> Tensor:
    """`[local experts, ...]`, with zeros for an expert that has no replica."""
    if gradients.is_complex():
        parts = sum_gradients(exchange, tables, torch.view_as_real(gradients.resolve_conj()))
        return torch.view_as_complex(parts)
    summable = gradients if gradients.dtype in exchange.config.row_types else gradients.float()
    total = summable.new_zeros((exchange.config.local_experts, *gradients.shape[1:]))
    exchange.return_gradients(tables, summable, [total], True)
    return total.to(gradients.dtype)


def _check_experts(name: str, experts: Any, plan: Plan) -> tuple[list[Tensor], bool]:
    """Returns them as a list, and whether that is one tensor of them all."""
    check_plan(plan)
    if not plan._request.is_balanced():
        raise ValueError("This plan has no replicas. Make it with plan(..., balance=True).")
    is_stacked = isinstance(experts, Tensor)
    if not (is_stacked or hasattr(experts, "__len__")):
        raise TypeError(
            f"{name} must be a tensor or a sequence of tensors, not {type(experts).__name__}."
        )
    parts = [waited(part) for part in ([experts] if is_stacked else experts)]
    arguments.check_experts(name, parts, is_stacked, plan._exchange.config)
    return parts, is_stacked


def _replicate(parts: list[Tensor], is_stacked: bool, plan: Plan, out: Tensor | None) -> Tensor:
    if out is None and any(needs_gradient(part, None) for part in parts):
        result: Tensor = _Replicate.apply(plan, is_stacked, *parts)
        return result
    plan._unmarked |= torch.is_grad_enabled()
    result = plan._exchange.replicate(plan._tables or plan._unpack(), parts, is_stacked, out)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def _add_gradients(gradients: Tensor, plan: Plan, parts: list[Tensor], is_stacked: bool) -> None:
    tables = plan._tables or plan._unpack()
    plan._exchange.return_gradients(tables, gradients, parts, is_stacked)
    torch.autograd.graph.increment_version(parts)


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, is_stacked: bool, *parts: Tensor) -> Tensor:
        ctx.plan, ctx.is_stacked = plan, is_stacked
        ctx.save_for_backward(RECOMPUTE_MARK)
        return plan._exchange.replicate(plan._tables or plan._unpack(), parts, is_stacked, None)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        total = _SumGradients.apply(ctx.plan, ordinary(gradients))
        return None, None, *([total] if ctx.is_stacked else total.unbind())


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, gradients: Tensor) -> Tensor:
        ctx.plan = plan
        return sum_gradients(plan._exchange, plan._tables or plan._unpack(), gradients)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        return None, _replicate([ordinary(weights)], True, ctx.plan, None)
