"""What `torch.compile` sees of a call.

An exact plan's sizes come from the device, so its calls break the graph and run eagerly. A static
plan's are torch operators. Each ends with the plan: its packed tables, its buffer's number, and its
request. An operator cannot return None, so an empty tensor stands for it.
"""

from collections.abc import Callable
from typing import Any, Sequence, TypeVar  # noqa: UP035 - the one that torch 2.6 knows in a schema

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.library import custom_op
from torch.utils.checkpoint import CheckpointPolicy

from . import _autograd
from ._core import torch_private
from ._core.dtypes import Recipe
from ._core.layout import BLOCK_VALUES
from ._core.signature import Operation
from ._core.tables import Counts, Request, Tables
from ._plan import Plan, make_plan
from ._protocol.exchange import Exchange, find_exchange
from ._replicas import sum_gradients

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Packed = tuple[Tensor | None, int, list[int]]


def plan(buffer: object, exchange: Exchange, routing: Tensor, request: Request) -> Plan:
    if request.static_rows < 0:
        return eagerly(make_plan, buffer, exchange, routing, request)
    length = exchange.backend.packed_length(request, exchange.static_layouts[request.reservation])
    sizes = [length, request.count_blocks(exchange.config)]
    packed, real, padded, offsets, overflowed, ids = _plan(
        routing, sizes, _number(exchange), list(request)
    )
    counts = Counts(real, padded, offsets, overflowed, ids if request.is_balanced() else None)
    return Plan(buffer, exchange, request, counts, None, packed)


def dispatch(
    operation: Operation, x: Tensor, plan: Plan, probs: Tensor | None, recipe: Recipe
) -> tuple[Tensor, Tensor | None]:
    if plan._packed is None:
        return eagerly(_autograd.dispatch, operation, x, plan, probs, recipe)
    rows, row_probs = _OPERATORS.dispatch(operation, _pack(plan), x, probs, recipe)
    if not x.requires_grad:
        rows = rows.detach()
    if probs is not None and row_probs is not None and not probs.requires_grad:
        row_probs = row_probs.detach()
    return rows, row_probs


def dispatch_quantized(
    x: Tensor, plan: Plan, probs: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if plan._packed is None:
        return eagerly(_autograd.dispatch_quantized, x, plan, probs, scales)
    inputs = [None if tensor is None else tensor.detach() for tensor in (x, probs, scales)]
    rows, row_scales, row_probs = _dispatch_quantized(*inputs, *_pack(plan))
    return rows, row_scales, None if probs is None else row_probs


def combine(rows: Tensor, plan: Plan, weights: Tensor | None, recipe: Recipe) -> Tensor:
    if plan._packed is None:
        return eagerly(_autograd.combine, rows, plan, weights, recipe)
    return _OPERATORS.combine(Operation.COMBINE, _pack(plan), rows, weights, None, recipe)[0]


def combine_with_probs(rows: Tensor, plan: Plan, row_probs: Tensor) -> tuple[Tensor, Tensor]:
    if plan._packed is None:
        return eagerly(_autograd.combine_with_probs, rows, plan, row_probs)
    operation, recipe = Operation.DISPATCH_BACKWARD.value, Recipe.NONE.value
    y, probs = _combine(rows.detach(), None, row_probs.detach(), operation, recipe, *_pack(plan))
    return y, probs


def replicate(parts: list[Tensor], is_stacked: bool, plan: Plan) -> Tensor:
    config = plan._exchange.config
    sizes = [config.local_experts, config.spare_experts]
    result: Tensor = _replicate(parts, is_stacked, sizes, *_pack(plan))
    return result


def _pack(plan: Plan) -> _Packed:
    return plan._packed, _number(plan._exchange), list(plan._request)


def _number(exchange: Exchange) -> int:
    """The buffer's number as an input of the graph, so that one graph serves every buffer.

    The compiler makes a constant of an integer attribute, but a symbol of an empty tensor's length.
    Inductor records a CUDA graph for each value of its integer inputs, and so for each buffer. It
    would not if the number were a tensor's contents, and would replay another buffer's kernels.
    """
    return exchange.number if _needs_constants() else exchange.number_as_size.shape[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_constants() -> bool:
    return torch_private.cuda_graphs_need_fixed_sizes()


def _never_compiled(function: _Function) -> _Function:
    disabled: _Function = torch.compiler.disable(function)
    return disabled


@_never_compiled
def eagerly(function: Callable[..., _Result], *arguments: Any) -> _Result:
    return function(*arguments)


class Operators:
    """The operators behind `Exchange`'s signatures, so that the gradient rules serve both."""

    def dispatch(
        self, operation: Operation, plan: _Packed, x: Tensor, probs: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        rows, row_probs = _dispatch(x, probs, operation.value, recipe.value, *plan)
        return rows, None if probs is None else row_probs

    def dispatch_weighted(
        self, plan: _Packed, x: Tensor, weights: Tensor, saved_rows: Tensor | None, recipe: Recipe
    ) -> tuple[Tensor, Tensor | None]:
        rows, dots = _dispatch_weighted(x, weights, saved_rows, recipe.value, *plan)
        return rows, None if saved_rows is None else dots

    def combine(
        self,
        operation: Operation,
        plan: _Packed,
        rows: Tensor,
        weights: Tensor | None,
        row_probs: Tensor | None,
        recipe: Recipe = Recipe.NONE,
    ) -> tuple[Tensor, Tensor | None]:
        y, probs = _combine(rows, weights, row_probs, operation.value, recipe.value, *plan)
        return y, None if row_probs is None else probs


_OPERATORS = Operators()


@custom_op("hybrid_ep::plan", mutates_args=())
def _plan(
    routing: Tensor, sizes: Sequence[int], buffer: int, request: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`sizes` are the results'. They are arguments because they are part of a cached graph."""
    exchange = find_exchange(buffer)
    tables = exchange.plan(routing, Request(*request))
    packed, (real, padded, offsets, overflowed, ids) = exchange.backend.pack(tables), tables.counts
    assert overflowed is not None
    return packed, real, padded, offsets, overflowed, _or_empty(ids, real)


@custom_op("hybrid_ep::dispatch", mutates_args=())
def _dispatch(
    x: Tensor,
    probs: Tensor | None,
    operation: int,
    recipe: int,
    packed: Tensor,
    buffer: int,
    request: Sequence[int],
) -> tuple[Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, x)
    rows, row_probs = exchange.dispatch(Operation(operation), tables, x, probs, Recipe(recipe))
    return rows, _or_empty(row_probs, x)


@custom_op("hybrid_ep::dispatch_weighted", mutates_args=())
def _dispatch_weighted(
    x: Tensor,
    weights: Tensor,
    saved: Tensor | None,
    recipe: int,
    packed: Tensor,
    buffer: int,
    request: Sequence[int],
) -> tuple[Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, x)
    rows, dots = exchange.dispatch_weighted(tables, x, weights, saved, Recipe(recipe))
    return rows, _or_empty(dots, x)


@custom_op("hybrid_ep::dispatch_quantized", mutates_args=())
def _dispatch_quantized(
    x: Tensor,
    probs: Tensor | None,
    scales: Tensor | None,
    packed: Tensor,
    buffer: int,
    request: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, x)
    rows, row_scales, row_probs = exchange.dispatch_quantized(tables, x, probs, scales)
    return rows, row_scales, _or_empty(row_probs, x)


@custom_op("hybrid_ep::combine", mutates_args=())
def _combine(
    rows: Tensor,
    weights: Tensor | None,
    row_probs: Tensor | None,
    operation: int,
    recipe: int,
    packed: Tensor,
    buffer: int,
    request: Sequence[int],
) -> tuple[Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, rows)
    y, probs = exchange.combine(
        Operation(operation), tables, rows, weights, row_probs, Recipe(recipe)
    )
    return y, _or_empty(probs, rows)


@custom_op("hybrid_ep::replicate", mutates_args=())
def _replicate(
    parts: Sequence[Tensor],
    is_stacked: bool,
    sizes: Sequence[int],
    packed: Tensor,
    buffer: int,
    request: Sequence[int],
) -> Tensor:
    """`sizes` are the local experts and the spare slots."""
    exchange, tables = _open(packed, buffer, request, parts[0])
    return exchange.replicate(tables, parts, is_stacked, None)


@custom_op("hybrid_ep::sum_gradients", mutates_args=())
def _sum_gradients(
    gradients: Tensor, experts: int, packed: Tensor, buffer: int, request: Sequence[int]
) -> Tensor:
    return sum_gradients(*_open(packed, buffer, request, gradients), gradients)


def _open(
    packed: Tensor, buffer: int, request: Sequence[int], x: Tensor
) -> tuple[Exchange, Tables]:
    exchange = find_exchange(buffer)
    if exchange.input and exchange.input.holds(x):
        raise ValueError(
            "A compiled graph cannot take an input tensor: nothing would notice if its backward "
            "pass read it after it was overwritten. Pass an ordinary tensor."
        )
    return exchange, exchange.unpack(packed, Request(*request))


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if result is None else result


def _each_row(scalars: Tensor | None, x: Tensor, request: Sequence[int]) -> Tensor:
    return x.new_empty(0) if scalars is None else scalars.new_empty(Request(*request).static_rows)


def _rows(x: Tensor, request: Sequence[int]) -> Tensor:
    return x.new_empty((Request(*request).static_rows, x.shape[1]))


@_plan.register_fake
def _(routing: Tensor, sizes: Sequence[int], *rest: Any) -> tuple[Tensor, ...]:
    length, blocks = sizes
    ids = blocks if Request(*rest[-1]).is_balanced() else 0
    shapes: tuple[list[int], ...] = ([length], [blocks], [blocks], [blocks], [], [ids])
    types = (torch.int32, torch.int64, torch.int64, torch.int32, torch.bool, torch.int64)
    return tuple(routing.new_empty(s, dtype=t) for s, t in zip(shapes, types, strict=True))


@_dispatch.register_fake
def _(x: Tensor, probs: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _rows(x, rest[-1]), _each_row(probs, x, rest[-1])


@_dispatch_weighted.register_fake
def _(x: Tensor, weights: Tensor, saved: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _rows(x, rest[-1]), _each_row(None if saved is None else weights, x, rest[-1])


@_dispatch_quantized.register_fake
def _(x: Tensor, probs: Tensor | None, scales: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    rows, row_probs = _rows(x, rest[-1]), _each_row(probs, x, rest[-1])
    if scales is not None:
        return rows, _rows(scales, rest[-1]), row_probs
    blocks = (x.shape[1] + BLOCK_VALUES - 1) // BLOCK_VALUES
    row_scales = x.new_empty((rows.shape[0], blocks), dtype=torch.float32)
    return torch.empty_like(rows, dtype=torch.float8_e4m3fn), row_scales, row_probs


@_combine.register_fake
def _(rows: Tensor, _: Any, row_probs: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    request = Request(*rest[-1])
    shape = request.tokens, request.columns
    probs = rows.new_empty(0) if row_probs is None else row_probs.new_empty(shape)
    return rows.new_empty((shape[0], rows.shape[1])), probs


@_replicate.register_fake
def _(parts: Sequence[Tensor], is_stacked: bool, sizes: Sequence[int], *_: Any) -> Tensor:
    return parts[0].new_empty((sizes[1], *parts[0].shape[is_stacked:]))


@_sum_gradients.register_fake
def _(gradients: Tensor, experts: int, *_: Any) -> Tensor:
    return gradients.new_empty((experts, *gradients.shape[1:]))


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, _, _, _, packed, *ctx.plan = inputs
    ctx.save_for_backward(packed)


def _dispatch_backward(ctx: Any, rows_grad: Tensor, row_probs_grad: Tensor) -> tuple[Any, ...]:
    plan, needs = (*ctx.saved_tensors, *ctx.plan), ctx.needs_input_grad
    grads = _autograd.dispatch_gradients(_OPERATORS, plan, needs, rows_grad, row_probs_grad)
    return *grads, *[None] * 5


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    rows, weights, _, _, ctx.recipe, packed, *ctx.plan = inputs
    ctx.save_for_backward(packed, weights, rows if ctx.needs_input_grad[1] else None)


def _combine_backward(ctx: Any, y_grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    packed, weights, rows = ctx.saved_tensors
    plan, needs = (packed, *ctx.plan), ctx.needs_input_grad
    recipe = Recipe(ctx.recipe)
    grads = _autograd.combine_gradients(_OPERATORS, plan, needs, y_grad, weights, rows, recipe)
    return *grads, *[None] * 6


def _save_replicate(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.is_stacked, (ctx.experts, _), packed, *ctx.plan = inputs
    ctx.save_for_backward(packed)


def _replicate_backward(ctx: Any, gradients: Tensor) -> tuple[Any, ...]:
    total = _sum_gradients(gradients, ctx.experts, *ctx.saved_tensors, *ctx.plan)
    return [total] if ctx.is_stacked else list(total.unbind()), *[None] * 5


_replicate.register_autograd(_replicate_backward, setup_context=_save_replicate)
_dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
_combine.register_autograd(_combine_backward, setup_context=_save_combine)


def _forbid_recomputation(mode: Any, operator: Any, *call: Any) -> Any:
    """Traces a call, and marks its results to be saved, whatever a checkpoint around it asks for.

    The compiler orders the forward pass's calls and the backward pass's, but has no place among the
    latter for a repeat of a forward one. Ranks would each repeat it where their own graph needs it.
    """
    results = mode.__torch_dispatch__(operator, *call)
    if (tracing := get_proxy_mode()) is not None:
        # The call's node takes the token that orders it, and then the operator.
        latest = reversed(tracing.tracer.graph.nodes)
        ordered = next(node for node in latest if operator in node.args[1:2])
        for node in (ordered, *ordered.users):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if torch_private.activation_memory_budget() == 0:
            ordered.meta["memory_budget"] = 1e-9  # at exactly zero, the marks are not read
    return results


# Ranks may compile different graphs, and must still make the same calls in the same order.
for _operator in (
    *(_plan, _dispatch, _dispatch_weighted, _dispatch_quantized),
    *(_combine, _replicate, _sum_gradients),
):
    torch_private.keep_in_order(_operator)
    torch_private.register_tracing_rule(_operator, _forbid_recomputation)
torch_private.show_ordered_calls_to_policies()
