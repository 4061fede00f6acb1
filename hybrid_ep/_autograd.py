"""`dispatch` and `combine` under autograd. Each is the other's backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._arguments import is_ordinary
from ._core.dtypes import Recipe
from ._core.signature import Operation
from ._core.torch_private import direct_apply, forward_ad_level, is_functorch_active
from ._plan import Plan
from ._protocol.exchange import Exchange

if TYPE_CHECKING:
    from ._compiled import Operators

# Non-reentrant checkpointing recomputes when a saved tensor is first needed, and stops after the
# last one. A rank whose experts got no rows may have saved nothing, and would then skip a dispatch
# that its peers repeat. Saving this makes every rank repeat it, before its backward pass. A
# dispatch with no gradient can save nothing, so then its combine does.
with torch.inference_mode(False):
    RECOMPUTE_MARK = torch.empty(0, device="cpu")


def dispatch(
    operation: Operation, x: Tensor, plan: Plan, probs: Tensor | None, recipe: Recipe
) -> tuple[Tensor, Tensor | None]:
    if needs_gradient(x, probs):
        apply = _Dispatch.apply if is_functorch_active() else _APPLY_DISPATCH
        result: tuple[Tensor, Tensor | None] = apply(x, probs, plan, operation, recipe)
        return result
    plan._unmarked |= torch.is_grad_enabled()
    return plan._exchange.dispatch(operation, plan._tables or plan._unpack(), x, probs, recipe)


def dispatch_quantized(
    x: Tensor, plan: Plan, probs: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if torch.is_grad_enabled():
        plan._unmarked = True
        x, probs, scales = _detached(x), _detached(probs), _detached(scales)
    return plan._exchange.dispatch_quantized(plan._tables or plan._unpack(), x, probs, scales)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None, recipe: Recipe) -> Tensor:
    if needs_gradient(rows, weights):
        apply = _Combine.apply if is_functorch_active() else _APPLY_COMBINE
        result: Tensor = apply(rows, weights, plan, recipe)
        return result
    tables = plan._tables or plan._unpack()
    return plan._exchange.combine(Operation.COMBINE, tables, rows, weights, None, recipe)[0]


def combine_with_probs(rows: Tensor, plan: Plan, row_probs: Tensor) -> tuple[Tensor, Tensor]:
    tables, rows, row_probs = plan._tables or plan._unpack(), _detached(rows), _detached(row_probs)
    y, probs = plan._exchange.combine(Operation.DISPATCH_BACKWARD, tables, rows, None, row_probs)
    assert probs is not None
    return y, probs


# The gradient rules, for eager calls and compiled ones alike. What travels depends only on which
# inputs need gradients, on which ranks agree, and not on which outputs a rank happened to use.


def dispatch_gradients(
    exchange: Exchange | Operators | _Differentiable,
    tables: Any,
    needs: tuple[bool, ...],
    rows_grad: Tensor,
    row_probs_grad: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    x_needs, probs_need = needs[:2]
    x_grad, probs_grad = exchange.combine(
        Operation.DISPATCH_BACKWARD,
        tables,
        rows_grad if x_needs else rows_grad[:, :0],
        None,
        row_probs_grad if probs_need else None,
    )
    return x_grad if x_needs else None, probs_grad


def combine_gradients(
    exchange: Exchange | Operators | _Differentiable,
    tables: Any,
    needs: tuple[bool, ...],
    y_grad: Tensor,
    weights: Tensor | None,
    rows: Tensor | None,
    recipe: Recipe,
) -> tuple[Tensor | None, Tensor | None]:
    """`rows` is needed, and given, only for the weights' gradient."""
    if weights is None:
        rows_grad, weights_grad = exchange.dispatch(
            Operation.COMBINE_BACKWARD, tables, y_grad, None, recipe
        )
    else:
        rows_grad, weights_grad = exchange.dispatch_weighted(tables, y_grad, weights, rows, recipe)
    return rows_grad if needs[0] else None, weights_grad


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, probs: Tensor | None, plan: Plan, operation: Operation, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        exchange, tables = plan._exchange, plan._tables or plan._unpack()
        rows, row_probs = exchange.dispatch(operation, tables, x, probs, recipe)
        x_needs, probs_need = ctx.needs_input_grad[:2]
        if not x_needs:
            ctx.mark_non_differentiable(rows)
        elif row_probs is not None and not probs_need:
            ctx.mark_non_differentiable(row_probs)
        ctx.call = plan, x.shape[1], x.dtype, None if probs is None else probs.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(RECOMPUTE_MARK)
        return rows, row_probs

    @staticmethod
    def backward(
        ctx: Any, rows_grad: Tensor | None, row_probs_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        (plan, hidden, dtype, probs_dtype), needs = ctx.call, ctx.needs_input_grad
        num_rows, device = plan._num_rows, plan._exchange.config.device
        if rows_grad is None:
            row = torch.zeros(hidden if needs[0] else 0, dtype=dtype, device=device)
            rows_grad = row.expand(num_rows, -1)
        if row_probs_grad is not None:
            row_probs_grad = ordinary(row_probs_grad)
        elif needs[1]:
            row_probs_grad = torch.zeros(num_rows, dtype=probs_dtype, device=device)
        grads = dispatch_gradients(*_for_backward(plan), needs, ordinary(rows_grad), row_probs_grad)
        return *grads, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, plan: Plan, recipe: Recipe
    ) -> Tensor:
        ctx.plan, ctx.recipe = plan, recipe
        if weights is not None:
            ctx.save_for_backward(weights, rows if ctx.needs_input_grad[1] else None)
        elif plan._unmarked:
            ctx.save_for_backward(None, None, RECOMPUTE_MARK)
        tables = plan._tables or plan._unpack()
        return plan._exchange.combine(Operation.COMBINE, tables, rows, weights, None, recipe)[0]

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, needs, (weights, rows) = ctx.plan, ctx.needs_input_grad, (None, None)
        if saved := ctx.saved_tensors:
            weights, rows = saved[:2]
        y_grad = ordinary(y_grad)
        grads = combine_gradients(*_for_backward(plan), needs, y_grad, weights, rows, ctx.recipe)
        return *grads, None, None


class _DispatchBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, row_probs: Tensor | None, plan: Plan
    ) -> tuple[Tensor, Tensor | None]:
        ctx.plan, tables = plan, plan._tables or plan._unpack()
        return plan._exchange.combine(Operation.DISPATCH_BACKWARD, tables, rows, None, row_probs)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor, probs_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        probs_grad = None if probs_grad is None else ordinary(probs_grad)
        y_grad = ordinary(y_grad)
        return *dispatch(
            Operation.COMBINE_BACKWARD, y_grad, ctx.plan, probs_grad, Recipe.NONE
        ), None


class _Differentiable:
    """`Exchange`'s calls for a backward pass with `create_graph=True`, which autograd follows."""

    def dispatch(
        self, operation: Operation, plan: Plan, x: Tensor, probs: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        return dispatch(operation, x, plan, probs, recipe)

    def dispatch_weighted(
        self, plan: Plan, x: Tensor, weights: Tensor, saved_rows: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        # Padding and unused rows may hold NaN. They are the rows that get a prob of zero.
        ones = x.new_ones((plan._request.tokens, plan._request.columns))
        rows, is_real = dispatch(Operation.COMBINE_BACKWARD, x, plan, ones, recipe)
        assert is_real is not None
        wide = torch.promote_types(x.dtype, torch.float32)

        def real(matrix: Tensor) -> Tensor:
            return matrix.to(wide).where(is_real[:, None] > 0, 0)

        dots = None if saved_rows is None else (real(rows) * real(saved_rows)).sum(1).to(weights)
        return (real(rows) * real(weights[:, None])).to(x.dtype), dots

    def combine(
        self, operation: Operation, plan: Plan, rows: Tensor, _: None, row_probs: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        result: tuple[Tensor, Tensor | None] = _DispatchBackward.apply(rows, row_probs, plan)
        return result


def _for_backward(plan: Plan) -> tuple[Exchange | _Differentiable, Any]:
    return (_Differentiable(), plan) if torch.is_grad_enabled() else (plan._exchange, plan._tables)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Any) -> Any:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def waited(tensor: Any) -> Any:
    """The tensor behind a functional collective's result, with no copy. Anything else as it is."""
    if type(tensor) is Tensor or tensor is None or torch.compiler.is_compiling():
        return tensor
    return _Wait.apply(tensor) if hasattr(tensor, "trigger_wait") else tensor


_APPLY_DISPATCH, _APPLY_COMBINE = direct_apply(_Dispatch), direct_apply(_Combine)


def needs_gradient(matrix: Tensor, scalars: Tensor | None) -> bool:
    # Forward-mode gradients go the same way, to be refused there rather than lost here.
    return (
        torch.is_grad_enabled()
        and (matrix.requires_grad or (scalars is not None and scalars.requires_grad))
    ) or forward_ad_level() >= 0


def _detached(tensor: Any) -> Any:
    """Cheaper than `no_grad`."""
    return tensor.detach() if tensor is not None and tensor.requires_grad else tensor


def ordinary(gradient: Tensor) -> Tensor:
    """Autograd may hand over lazy zeros, or a collective's result that is yet to be waited for."""
    if is_ordinary(gradient):
        return gradient
    copy = gradient.clone().to_dense()
    if not is_ordinary(copy):
        raise TypeError(f"A gradient must be an ordinary tensor, not a {type(gradient).__name__}.")
    return copy
