"""`dispatch` and `combine` under autograd. Each is the other's backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _arguments as arguments
from ._core.signature import Operation
from ._plan import Plan

# Non-reentrant checkpointing recomputes when a saved tensor is first needed, and stops after the
# last one. A rank whose experts got no rows may have saved nothing, and would then skip a dispatch
# that its peers repeat. Saving this makes every rank repeat it, before its backward pass. A
# dispatch with no gradient can save nothing, so then its combine does.
with torch.inference_mode(False):
    _RECOMPUTE_MARK = torch.empty(0, device="cpu")


def dispatch(
    operation: Operation, x: Tensor, plan: Plan, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if _needs_gradient(x, probs):
        result: tuple[Tensor, Tensor | None] = _apply(_Dispatch)(x, probs, plan, operation)
        return result
    plan._unmarked |= torch.is_grad_enabled()
    return plan._exchange.dispatch(operation, plan._unpacked(), x, probs)


def dispatch_quantized(
    x: Tensor, plan: Plan, probs: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if torch.is_grad_enabled():
        plan._unmarked = True
        x, probs, scales = _detached(x), _detached(probs), _detached(scales)
    return plan._exchange.dispatch_quantized(plan._unpacked(), x, probs, scales)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None) -> Tensor:
    if _needs_gradient(rows, weights):
        result: Tensor = _apply(_Combine)(rows, weights, plan)
        return result
    return plan._exchange.combine(Operation.COMBINE, plan._unpacked(), rows, weights, None)[0]


def _apply(function: Any) -> Any:
    """`Function.apply` costs a tenth of the call, and serves only functorch, which it refuses."""
    if torch._C._are_functorch_transforms_active():
        return function.apply
    return super(torch.autograd.Function, function).apply


def _needs_gradient(matrix: Tensor, scalars: Tensor | None) -> bool:
    # Forward-mode gradients go the same way, to be refused there rather than lost here.
    return torch.autograd.forward_ad._current_level >= 0 or (
        torch.is_grad_enabled()
        and (matrix.requires_grad or (scalars is not None and scalars.requires_grad))
    )


def _detached(tensor: Any) -> Any:
    """Cheaper than `no_grad`."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def _ordinary(gradient: Tensor) -> Tensor:
    """Autograd may hand over lazy zeros, or a collective's result that is yet to be waited for."""
    if arguments.is_ordinary(gradient):
        return gradient
    copy = gradient.clone().to_dense()
    if not arguments.is_ordinary(copy):
        raise TypeError(f"A gradient must be an ordinary tensor, not a {type(gradient).__name__}.")
    return copy


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, probs: Tensor | None, plan: Plan, operation: Operation
    ) -> tuple[Tensor, Tensor | None]:
        rows, row_probs = plan._exchange.dispatch(operation, plan._unpacked(), x, probs)
        x_needs, probs_need = ctx.needs_input_grad[:2]
        if not x_needs:
            ctx.mark_non_differentiable(rows)
        elif row_probs is not None and not probs_need:
            ctx.mark_non_differentiable(row_probs)
        ctx.plan, ctx.width, ctx.dtype = plan, x.shape[1], x.dtype
        ctx.probs_dtype = None if probs is None else probs.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(_RECOMPUTE_MARK)
        return rows, row_probs

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, rows_grad: Tensor | None, row_probs_grad: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, None, None]:
        _ = ctx.saved_tensors
        exchange, tables = ctx.plan._exchange, ctx.plan._unpacked()
        x_needs, probs_need = ctx.needs_input_grad[:2]
        # What travels depends only on what needs a gradient, which ranks agree on, and not on
        # which outputs this rank happened to use.
        device = exchange.settings.device
        if rows_grad is None:
            row = torch.zeros(ctx.width if x_needs else 0, dtype=ctx.dtype, device=device)
            rows_grad = row.expand(tables.num_rows, -1)
        if row_probs_grad is not None:
            row_probs_grad = _ordinary(row_probs_grad)
        elif probs_need:
            row_probs_grad = torch.zeros(tables.num_rows, dtype=ctx.probs_dtype, device=device)
        x_grad, probs_grad = exchange.combine(
            Operation.DISPATCH_BACKWARD, tables, _ordinary(rows_grad), None, row_probs_grad
        )
        return x_grad if x_needs else None, probs_grad, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
        ctx.plan = plan
        if weights is not None:
            ctx.save_for_backward(weights, rows if ctx.needs_input_grad[1] else None)
        elif plan._unmarked:
            ctx.save_for_backward(_RECOMPUTE_MARK)
        return plan._exchange.combine(Operation.COMBINE, plan._unpacked(), rows, weights, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        exchange, tables = ctx.plan._exchange, ctx.plan._unpacked()
        y_grad = _ordinary(y_grad)
        if len(saved := ctx.saved_tensors) == 2:
            rows_grad, weights_grad = exchange.dispatch_weighted(tables, y_grad, *saved)
        else:
            rows_grad, weights_grad = exchange.dispatch(
                Operation.COMBINE_BACKWARD, tables, y_grad, None
            )
        return rows_grad if ctx.needs_input_grad[0] else None, weights_grad, None
