"""A static plan's operations as torch operators, with their shapes and gradients.

Each ends with the plan: its packed tables, its buffer's number, and its request. An operator cannot
return None, so an empty tensor stands for it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch.library import custom_op

from ._core.layout import BLOCK_VALUES
from ._core.signature import Operation
from ._core.tables import Request, Tables
from ._protocol.exchange import Exchange, find_exchange


@custom_op("hybrid_ep::plan", mutates_args=())
def plan(
    routing: Tensor, sizes: list[int], buffer: int, request: list[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`sizes` are the results'. They are arguments because they are part of a cached graph."""
    _, (real, padded, offsets, overflowed), packed = find_exchange(buffer).static_plan(
        routing, Request(*request)
    )
    assert overflowed is not None
    return packed, real, padded, offsets, overflowed


@custom_op("hybrid_ep::dispatch", mutates_args=())
def dispatch(
    x: Tensor, probs: Tensor | None, operation: int, packed: Tensor, buffer: int, request: list[int]
) -> tuple[Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, x)
    rows, row_probs = exchange.dispatch(Operation(operation), tables, x, probs)
    return rows, _or_empty(row_probs, x)


@custom_op("hybrid_ep::dispatch_weighted", mutates_args=())
def _dispatch_weighted(
    x: Tensor,
    weights: Tensor,
    saved: Tensor | None,
    packed: Tensor,
    buffer: int,
    request: list[int],
) -> tuple[Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, x)
    rows, dots = exchange.dispatch_weighted(tables, x, weights, saved)
    return rows, _or_empty(dots, x)


@custom_op("hybrid_ep::dispatch_quantized", mutates_args=())
def dispatch_quantized(
    x: Tensor,
    probs: Tensor | None,
    scales: Tensor | None,
    packed: Tensor,
    buffer: int,
    request: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, x)
    rows, row_scales, row_probs = exchange.dispatch_quantized(tables, x, probs, scales)
    return rows, row_scales, _or_empty(row_probs, x)


@custom_op("hybrid_ep::combine", mutates_args=())
def combine(
    rows: Tensor,
    weights: Tensor | None,
    row_probs: Tensor | None,
    operation: int,
    packed: Tensor,
    buffer: int,
    request: list[int],
) -> tuple[Tensor, Tensor]:
    exchange, tables = _open(packed, buffer, request, rows)
    y, probs = exchange.combine(Operation(operation), tables, rows, weights, row_probs)
    return y, _or_empty(probs, rows)


def _open(packed: Tensor, buffer: int, request: list[int], x: Tensor) -> tuple[Exchange, Tables]:
    exchange = find_exchange(buffer)
    if exchange.input and exchange.input.holds(x):
        raise ValueError(
            "A compiled graph cannot take an input tensor: nothing would notice if its backward "
            "pass read it after it was overwritten. Pass an ordinary tensor."
        )
    return exchange, exchange.unpack(packed, Request(*request))


def _or_empty(result: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if result is None else result


def _each_row(scalars: Tensor | None, x: Tensor, request: list[int]) -> Tensor:
    return x.new_empty(0) if scalars is None else scalars.new_empty(Request(*request).rows)


def _rows(x: Tensor, request: list[int]) -> Tensor:
    return x.new_empty((Request(*request).rows, x.shape[1]))


@plan.register_fake
def _(routing: Tensor, sizes: list[int], *_: Any) -> tuple[Tensor, ...]:
    length, experts = sizes
    shapes: tuple[list[int], ...] = ([length], [experts], [experts], [experts], [])
    types = (torch.int32, torch.int64, torch.int64, torch.int32, torch.bool)
    return tuple(routing.new_empty(s, dtype=t) for s, t in zip(shapes, types, strict=True))


@dispatch.register_fake
def _(x: Tensor, probs: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _rows(x, rest[-1]), _each_row(probs, x, rest[-1])


@_dispatch_weighted.register_fake
def _(x: Tensor, weights: Tensor, saved: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    return _rows(x, rest[-1]), _each_row(None if saved is None else weights, x, rest[-1])


@dispatch_quantized.register_fake
def _(x: Tensor, probs: Tensor | None, scales: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    rows, row_probs = _rows(x, rest[-1]), _each_row(probs, x, rest[-1])
    if scales is not None:
        return rows, _rows(scales, rest[-1]), row_probs
    blocks = (x.shape[1] + BLOCK_VALUES - 1) // BLOCK_VALUES
    row_scales = x.new_empty((rows.shape[0], blocks), dtype=torch.float32)
    return torch.empty_like(rows, dtype=torch.float8_e4m3fn), row_scales, row_probs


@combine.register_fake
def _(rows: Tensor, _: Any, row_probs: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = Request(*rest[-1]).routing_shape
    probs = rows.new_empty(0) if row_probs is None else row_probs.new_empty(shape)
    return rows.new_empty((shape[0], rows.shape[1])), probs


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, _, _, packed, *ctx.plan = inputs
    ctx.save_for_backward(packed)


def _dispatch_backward(ctx: Any, rows_grad: Tensor, row_probs_grad: Tensor) -> tuple[Any, ...]:
    x_needs, probs_need = ctx.needs_input_grad[:2]
    x_grad, probs_grad = combine(
        rows_grad if x_needs else rows_grad[:, :0],
        None,
        row_probs_grad if probs_need else None,
        Operation.DISPATCH_BACKWARD.value,
        *ctx.saved_tensors,
        *ctx.plan,
    )
    return x_grad if x_needs else None, probs_grad if probs_need else None, *[None] * 4


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    rows, weights, _, _, packed, *ctx.plan = inputs
    ctx.save_for_backward(packed, weights, rows if ctx.needs_input_grad[1] else None)


def _combine_backward(ctx: Any, y_grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    packed, weights, rows = ctx.saved_tensors
    rows_need, weights_need = ctx.needs_input_grad[:2]
    if weights is None:
        grads = dispatch(y_grad, None, Operation.COMBINE_BACKWARD.value, packed, *ctx.plan)
    else:
        grads = _dispatch_weighted(y_grad, weights, rows, packed, *ctx.plan)
    return grads[0] if rows_need else None, grads[1] if weights_need else None, *[None] * 5


dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
combine.register_autograd(_combine_backward, setup_context=_save_combine)

# Ranks may compile different graphs, and must still make the same calls in the same order. So the
# compiler may neither move one past another nor drop one whose result is unused.
for _operator in (plan, dispatch, _dispatch_weighted, dispatch_quantized, combine):
    effects._register_effectful_op(_operator._opoverload, effects._EffectType.ORDERED)
