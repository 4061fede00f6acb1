"""Our other forms of the same work, which have no peer here: FP8, and a static plan in a graph."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import Buffer, Plan, combine, dispatch, dispatch_quantized
from ..._core.layout import BLOCK_VALUES, round_up
from .cluster import Cluster, capture
from .passes import _backward
from .simulated import statistics_off
from .workload import Inputs, Workload

_DECODING_TOKENS = 256
_RECIPES = (True, "blockwise", "mxfp8")


def time_forms(
    buffer: Buffer, workload: Workload, inputs: Inputs, cluster: Cluster
) -> dict[str, float]:
    """Each is checked against the plain form, which has been checked itself."""
    x, routing, probs = inputs

    def new_plan(**options: Any) -> Plan:
        return buffer.plan(routing, pad_multiple=workload.pad_multiple, **options)

    plan = new_plan()
    rows, _ = dispatch(x, plan)
    values, scales, _ = dispatch_quantized(x, plan)
    scales = scales.repeat_interleave(BLOCK_VALUES, 1)[:, : workload.hidden]
    right = _near(values.float() * scales, rows)
    for recipe in _RECIPES:
        right &= _near(dispatch(x, plan, fp8=recipe)[0], rows)
    cluster.require("hybrid-ep", None if right else "its FP8 rows are wrong")
    del values, scales
    times = {
        "dispatch_quantized": cluster.time(lambda: dispatch_quantized(x, new_plan(), probs)),
        "dispatch_quantized, plan reused": cluster.time(lambda: dispatch_quantized(x, plan, probs)),
    }
    for recipe in _RECIPES:
        call = partial(dispatch, x, plan, probs, fp8=recipe)
        times[f"dispatch with fp8={recipe}, plan reused"] = cluster.time(call)
    times |= _time_weighted_backward(inputs, plan, cluster)
    if cluster.device.type != "cuda":
        return times

    times |= _time_statistics(buffer, lambda: dispatch(x, plan, probs), cluster)
    times |= _time_host(x, probs, rows, plan, cluster)

    # Neither drops a row.
    options = {"capacity": plan.num_rows}
    if workload.tokens <= _DECODING_TOKENS:
        options = {
            "expert_capacity": round_up(cluster.ranks * workload.tokens, workload.pad_multiple)
        }

    def layer() -> Tensor:
        static = new_plan(**options)
        return combine(dispatch(x, static, probs)[0], static)

    graph, y, _ = capture(layer)
    right = torch.equal(y, combine(rows, plan))
    cluster.require("hybrid-ep", None if right else "its graph's tokens are wrong")
    times["static plan, dispatch and combine in one graph"] = cluster.time(graph.replay)
    return times


def _time_weighted_backward(inputs: Inputs, plan: Plan, cluster: Cluster) -> dict[str, float]:
    """Without weights, a combine's backward pass is a dispatch."""
    rows, weights = dispatch(inputs.x, plan, inputs.probs)
    assert weights is not None
    rows, weights = rows.requires_grad_(), weights.requires_grad_()

    def backward(recipe: bool | str) -> Callable[[], Any]:
        with torch.enable_grad():
            y = combine(rows, plan, weights, fp8_backward=recipe)
        return lambda: _backward(y, inputs.x)[:2]

    plain = backward(False)
    times = {"a weighted combine's backward pass": cluster.time(plain)}
    for recipe in _RECIPES:
        right = all(map(_near, (call := backward(recipe))(), plain()))
        cluster.require("hybrid-ep", None if right else "its FP8 gradients are wrong")
        times[f"the same with fp8_backward={recipe}"] = cluster.time(call)
    return times


def _time_statistics(
    buffer: Buffer, call: Callable[[], object], cluster: Cluster
) -> dict[str, float]:
    """In turns, as the difference is smaller than the GPU's drift."""
    times = []
    for _ in range(3):
        with statistics_off(buffer):
            times.append(cluster.time(call))
        times.append(cluster.time(call))
    return {
        "dispatch, plan reused, with the movers' statistics": statistics.median(times[1::2]),
        "the same without": statistics.median(times[::2]),
    }


@torch.enable_grad()
def _time_host(
    x: Tensor, probs: Tensor, rows: Tensor, plan: Plan, cluster: Cluster
) -> dict[str, float]:
    x, probs, rows = (tensor.detach().requires_grad_() for tensor in (x, probs, rows))
    return cluster.time_host(
        {
            "the host's time in a dispatch with autograd": lambda: dispatch(x, plan, probs),
            "and in a combine": lambda: combine(rows, plan),
        }
    )


def _near(found: Tensor, rows: Tensor) -> bool:
    """Within a step of e4m3, for values of about 1."""
    return torch.allclose(found.float(), rows.float(), rtol=2**-3, atol=1e-4)
