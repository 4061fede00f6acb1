"""Every pass of one workload, forward and backward, as a share of the GPU's copy bandwidth."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import combine, dispatch
from .cluster import Cluster
from .contenders import Ours
from .report import Section
from .workload import Expected, Inputs, Workload

_CHECKED = slice(1024)  # of the weighted passes' rows, whose reference is in fp32


def time_passes(workload: Workload, cluster: Cluster) -> Section:
    """For a rank that is alone."""
    x, routing, probs = inputs = workload.inputs(0, cluster.device)
    with Ours(workload, cluster).buffer as buffer:
        plan = buffer.plan(routing, pad_multiple=workload.pad_multiple)
        with torch.enable_grad():
            rows, row_probs = dispatch(x.requires_grad_(), plan, probs.requires_grad_())
            y, weighted = combine(rows, plan), combine(rows, plan, row_probs)
        assert row_probs is not None
        problem = Expected(workload, 0, 1, cluster.device).problem(rows, row_probs, y)
        cluster.require(Ours.name, problem or _other_problem(inputs, rows, row_probs, y, weighted))

        # Bytes read and written. Padding is written, but never read.
        real = int(routing.sum()) * workload.row_bytes
        out, back = x.nbytes + rows.nbytes, real + x.nbytes
        passes: dict[str, tuple[int, Callable[[], object]]] = {
            "dispatch, plan reused": (out, lambda: dispatch(x, plan, probs)),
            "dispatch back": (back, lambda: _backward(rows, rows, row_probs)),
            "combine": (back, lambda: combine(rows, plan)),
            "combine back": (out, lambda: _backward(y, x)),
            "weighted": (back, lambda: combine(rows, plan, row_probs)),
            "weighted back": (out + real, lambda: _backward(weighted, x)),
        }
        times = {name: cluster.time(call) for name, (_, call) in passes.items()}
        section = Section(workload, {Ours.name: times}, buffer_bytes=buffer.nbytes)
    section.set_copy(back, copy := cluster.time_copy(x, back))
    copied = back / copy
    section.of_copy = {name: nbytes / times[name] / copied for name, (nbytes, _) in passes.items()}
    return section


def _backward(result: Tensor, *gradients: Tensor) -> Any:
    """In this thread: autograd's hand-over to its own would be timed as if it were the kernel."""
    node: Any = result.grad_fn
    return node.apply(*gradients)


def _other_problem(
    inputs: Inputs, rows: Tensor, row_probs: Tensor, y: Tensor, weighted: Tensor
) -> str | None:
    """Given a right dispatch and combine, each of which is the other's backward pass."""
    x_grad, probs_grad = _backward(rows, rows, row_probs)[:2]
    plain = ((x_grad, y), (probs_grad, inputs.probs), (_backward(y, inputs.x)[0], rows))
    if not all(torch.equal(found, right) for found, right in plain):
        return "its gradients are wrong"
    rows_grad, weights_grad = _backward(weighted, inputs.x)[:2]
    some = rows[_CHECKED].float()
    for found, right in (
        (weighted, inputs.x[_CHECKED].float() * inputs.probs[_CHECKED].sum(1, keepdim=True)),
        (rows_grad, some * row_probs[_CHECKED, None]),
        (weights_grad, some.square().sum(1)),
    ):
        if not torch.allclose(found[_CHECKED].float(), right, rtol=2**-7, atol=1e-6):
            return "its weighted combine, or a gradient of it, is wrong"
    return None
