"""What balancing costs a group, and what it saves the group's slowest rank."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from ... import Buffer, Plan, replicate, return_gradients
from ..._core.layout import ceil_div
from .cluster import Cluster, capture
from .contenders import Ours
from .report import Section
from .simulated import SimulatedGroup, configure
from .workload import Workload

_PLANS_IN_A_GRAPH = 10


def time_balancing(workload: Workload, cluster: Cluster) -> Section:
    """Collective. A plan with and without balancing, and the replicas' way there and back."""
    section, routing = Section(workload), workload.inputs(cluster.rank, cluster.device).routing
    with Ours(workload, cluster, spare_experts=workload.spare_experts).buffer as buffer:
        for name, balance in (("unbalanced", False), ("balanced", True)):
            make = partial(
                buffer.plan,
                routing,
                pad_multiple=workload.pad_multiple,
                balance=balance,
                min_replica_rows=workload.min_replica_rows,
            )
            plan = make()
            rows = cluster.gather(int(plan.tokens_per_expert.sum()))
            section.figures[name] = {"imbalance": max(rows) / fmean(rows)}
            static = partial(make, capacity=plan.num_rows)
            section.times[name] = {"static plan": _time_on_the_device(static, cluster)}
        _time_replicas(section, buffer, plan, cluster)
        buffer.check()
        section.buffer_bytes, section.nodes = buffer.nbytes, buffer.num_nodes
    return section


def _time_on_the_device(plan: partial[Plan], cluster: Cluster) -> float:
    if cluster.device.type == "cpu":
        return cluster.time(plan)
    graph, _, _ = capture(lambda: [plan() for _ in range(_PLANS_IN_A_GRAPH)])
    return cluster.time(graph.replay) / _PLANS_IN_A_GRAPH


def _time_replicas(section: Section, buffer: Buffer, plan: Plan, cluster: Cluster) -> None:
    """An expert's values are all its number, and a replica's gradient is all ones."""
    workload, own = section.workload, buffer.num_experts // cluster.ranks
    numbers = (plan.expert_ids % 128 + 1).where(plan.expert_ids >= 0, 0).to(workload.dtype)
    whole = numbers[:, None].repeat(1, 3 * workload.hidden * workload.inner)
    weights, slots = whole[:own], torch.empty_like(whole[own:])
    steps: dict[str, Callable[[], object]] = {
        "replicate": partial(replicate, weights, plan, out=slots),
        "return_gradients": partial(return_gradients, slots, plan, into=weights),
    }
    steps["replicate"]()
    is_right = torch.equal(slots, whole[own:])
    slots.fill_(1)
    steps["return_gradients"]()
    ids = plan.expert_ids.tolist()
    borrowed = [expert for theirs in cluster.gather(ids[own:]) for expert in theirs if expert >= 0]
    added = numbers.new_tensor([borrowed.count(expert) for expert in ids[:own]])
    is_right &= bool((weights == (numbers[:own] + added)[:, None]).all())
    cluster.require(Ours.name, None if is_right else "its replicas or their gradients are wrong")

    times = {name: cluster.time(step) for name, step in steps.items()}
    times["a copy of the slots"] = copy = cluster.time(partial(slots.copy_, whole[own:]))
    section.times["balanced"] |= times
    # In experts read or written. A replica passes through a window, so it is copied twice.
    all_slots, replicas = cluster.ranks * len(slots), len(borrowed)
    moved = {
        "replicate": len(set(borrowed)) + 2 * replicas + all_slots,
        "return_gradients": 3 * replicas + 2 * len(set(borrowed)),
    }
    section.of_copy = {name: copy * moved[name] / (2 * all_slots) / times[name] for name in steps}
    section.notes.append(
        f"Replicas in the group: {replicas}, each of {weights[0].nbytes / 1e6:,.1f} MB. The share "
        "of a copy's speed counts the bytes read and written, the window's too."
    )


class _Layer:
    """A simulated group's layer of SwiGLU experts. The spare slots lie behind a rank's own."""

    def __init__(
        self, workload: Workload, group: SimulatedGroup, weights: list[list[Tensor]], least: int
    ) -> None:
        """`least` is `Request.min_replica_rows`."""
        self._group, self._workload, self._least = group, workload, least
        self._own = workload.experts // len(weights)
        inputs = [workload.inputs(rank, weights[0][0].device) for rank in range(len(weights))]
        xs, self._routings, probs = zip(*inputs, strict=True)
        self._plans = plans = group.plan(self._routings, workload.pad_multiple, least)
        self._payloads = group.dispatch(plans, xs, probs)
        blocks = len(plans[0].counts.expert_offsets)
        self._weights = [[each[:blocks] for each in theirs] for theirs in weights]
        for which in range(2 * (least >= 0)):
            for rank in 2 * [*range(len(weights))]:
                group.replicate(rank, plans[rank], self._weights[rank][which], self._own)
        rows = [self._experts(n, p.rows, *self._weights[n]) for n, p in enumerate(self._payloads)]
        self.ys = group.combine(plans, rows)
        self.rows = [int(tables.counts.tokens_per_expert.sum()) for tables in plans]

    @torch.enable_grad()
    def step(self, rank: int) -> None:
        """Forward and backward, which fetches the weights again. Other ranks' data may be stale."""
        group, tables, payload = self._group, self._plans[rank], self._payloads[rank]
        weights, y = self._weights[rank], torch.empty_like(payload.x)

        def move_replicas(tensors: list[Tensor], returns: bool) -> None:
            for each in tensors if self._least >= 0 else ():
                group.replicate(rank, tables, each, self._own, returns)

        group.plan_rank(rank, self._routings[rank], self._workload.pad_multiple, self._least)
        group.dispatch_rank(rank, tables, payload)
        move_replicas(weights, False)
        leaves = [each.detach().requires_grad_() for each in (payload.rows, *weights)]
        rows = self._experts(rank, *leaves)
        group.combine_rank(rank, tables, rows.detach(), y)
        group.dispatch_rank(rank, tables, payload._replace(rows=(grad := torch.empty_like(rows))))
        move_replicas(weights, False)
        rows_grad, *weights_grads = torch.autograd.grad(rows, leaves, grad)
        move_replicas([each.contiguous() for each in weights_grads], True)
        group.combine_rank(rank, tables, rows_grad, y)

    def _experts(self, rank: int, rows: Tensor, up: Tensor, down: Tensor) -> Tensor:
        offsets = self._plans[rank].counts.expert_offsets
        gate, value = functional.grouped_mm(rows, up, offs=offsets).chunk(2, 1)
        return functional.grouped_mm(functional.silu(gate) * value, down, offs=offsets)


def time_balanced_shares(workload: Workload, cluster: Cluster) -> Section:
    """Each rank's share of a layer in turn, with and without balancing."""
    assert workload.share_of
    section, ranks = Section(workload), range(workload.share_of)
    blocks = workload.experts // len(ranks) + workload.spare_experts
    shapes = (workload.hidden, 2 * workload.inner), (workload.inner, workload.hidden)
    draw = partial(torch.randn, blocks, dtype=workload.dtype, device=cluster.device)
    weights = [[draw(*shape).div_(shape[0] ** 0.5) for shape in shapes] for _ in ranks]
    # Ranks that take turns cannot share a window between passes, so it has room for one pass.
    slots = min(workload.top_k, len(ranks) - 1)
    tokens = ceil_div(workload.spare_experts * 3 * workload.inner, max(1, slots))
    with closing(SimulatedGroup(configure(workload, cluster.device, tokens))) as group:
        right = None
        for name, least in (("unbalanced", -1), ("balanced", workload.min_replica_rows)):
            layer = _Layer(workload, group, weights, least)
            y = torch.cat(layer.ys).float()
            right = y if right is None else right
            is_right = (y - right).norm() <= 4 * torch.finfo(workload.dtype).eps * right.norm()
            cluster.require(Ours.name, None if is_right else "balancing changes its results")
            times = [cluster.time(partial(layer.step, rank)) for rank in ranks]
            section.times[name] = {"slowest rank": max(times), "mean": fmean(times)}
            section.figures[name] = {
                "imbalance": max(layer.rows) / fmean(layer.rows),
                "of unbalanced": max(times) / section.times["unbalanced"]["slowest rank"],
            }
    section.notes.append(
        "Each rank runs forward and backward in turn, with its peers' windows in local memory. So "
        "neither tokens nor weights cross a link."
    )
    return section
