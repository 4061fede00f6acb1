"""What `torch.compile` sees of a call.

An exact plan's sizes come from the device, so its calls break the graph and run eagerly. A static
plan's are operators, with the plan as a packed tensor and a list of integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import _autograd, _operators
from ._core.signature import Operation
from ._core.tables import Counts, Request
from ._plan import Plan, make_plan
from ._protocol.exchange import Exchange

_Result = TypeVar("_Result")


def plan(exchange: Exchange, routing: Tensor, request: Request) -> Plan:
    if not request.is_static:
        return _eagerly(make_plan, exchange, routing, request)
    length = exchange.backend.planner.packed_length(request, exchange.layouts.first)
    sizes = [length, exchange.settings.local_experts]
    packed, *counts = _operators.plan(routing, sizes, exchange.number, list(request))
    return Plan(exchange, request, Counts(*counts), None, packed)


def dispatch(
    operation: Operation, x: Tensor, plan: Plan, probs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if plan._packed is None:
        return _eagerly(_autograd.dispatch, operation, x, plan, probs)
    rows, row_probs = _operators.dispatch(x, probs, operation.value, *_name(plan))
    if not x.requires_grad:
        rows = rows.detach()
    if probs is None:
        return rows, None
    return rows, row_probs if probs.requires_grad else row_probs.detach()


def dispatch_quantized(
    x: Tensor, plan: Plan, probs: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if plan._packed is None:
        return _eagerly(_autograd.dispatch_quantized, x, plan, probs, scales)
    inputs = [None if tensor is None else tensor.detach() for tensor in (x, probs, scales)]
    rows, row_scales, row_probs = _operators.dispatch_quantized(*inputs, *_name(plan))
    return rows, row_scales, None if probs is None else row_probs


def combine(rows: Tensor, plan: Plan, weights: Tensor | None) -> Tensor:
    if plan._packed is None:
        return _eagerly(_autograd.combine, rows, plan, weights)
    y: Tensor = _operators.combine(rows, weights, None, Operation.COMBINE.value, *_name(plan))[0]
    return y


def _name(plan: Plan) -> tuple[Tensor | None, int, list[int]]:
    return plan._packed, plan._exchange.number, list(plan._request)


def _eagerly(function: Callable[..., _Result], *arguments: Any) -> _Result:
    result: _Result = _call(function, *arguments)
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)
