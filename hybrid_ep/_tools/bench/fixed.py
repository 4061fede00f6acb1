"""What a layer costs however few its tokens are: on the device, in launches, and on the host."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from ... import combine, dispatch
from .cluster import Cluster
from .compare import GRAPH, time_graph
from .contenders import Ours
from .report import Section
from .simulated import count_rounds
from .workload import Expected, Workload

# A buffer of these sizes takes eight rounds between two nodes. The rows that go through it are
# narrow, which costs the host the same and spares the link.
_EIGHT_ROUNDS_TOKENS = {"cuda": 8192, "cpu": 600}
_EIGHT_ROUNDS_ROW_BYTES = 14336
_NARROW_HIDDEN = 32


def time_fixed_costs(workload: Workload, cluster: Cluster) -> Section:
    """Collective. Smaller groups are the first ranks, with as many experts on each."""
    section, local_experts = Section(workload), workload.experts // cluster.ranks
    cases: list[tuple[int, Workload, dict[str, Any]]] = [
        (ranks, workload, {}) for ranks in sorted({1, min(2, cluster.ranks), cluster.ranks})
    ]
    if cluster.ranks > 1:
        size = 2 if cluster.ranks >= 4 else 1
        long = replace(
            workload, tokens=_EIGHT_ROUNDS_TOKENS[cluster.device.type], hidden=_NARROW_HIDDEN
        )
        hidden_size = _EIGHT_ROUNDS_ROW_BYTES // workload.dtype.itemsize
        cases += [
            (2 * size, workload, {"ranks_per_node": size}),
            (2 * size, long, {"ranks_per_node": size, "hidden_size": hidden_size}),
        ]
    for ranks, case, options in cases:
        experts = ranks * local_experts
        case = replace(case, experts=experts, top_k=min(case.top_k, experts))
        with cluster.first(ranks) as part:
            if part:
                _measure(section, case, part, options)
    section.notes.append(
        "The host's times are of a static plan, a dispatch and a combine with autograd. "
        f"Every group has {local_experts} experts a rank."
    )
    return section


@torch.enable_grad()
def _measure(
    section: Section, workload: Workload, cluster: Cluster, options: dict[str, Any]
) -> None:
    x, routing, probs = inputs = workload.inputs(cluster.rank, cluster.device)
    expected = Expected(workload, cluster.rank, cluster.ranks, cluster.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hybrid-ep will be slow")  # nodes are split on purpose
        ours = Ours(workload, cluster, **options)
    with ours.buffer as buffer:
        capacity = len(ours.plan_and_dispatch(inputs)[0])
        rows, row_probs, plan = ours.static_dispatch(inputs, capacity)
        cluster.require(ours.name, expected.problem(rows, row_probs, combine(rows, plan)))
        name = "alone" if cluster.ranks == 1 else f"EP{cluster.ranks}"
        if buffer.num_nodes > 1:
            rounds = count_rounds(plan)
            name += f", {buffer.num_nodes} nodes, {rounds} round{'s' * (rounds > 1)}"
            name += f", {cluster.transport}" * bool(cluster.transport)
        times = section.times[name] = {}
        if cluster.device.type == "cuda" and buffer.num_nodes == 1:
            times[GRAPH], launches = time_graph(ours, inputs, expected, cluster)
            section.figures[name] = {"launches": launches}
        x, probs, rows = (tensor.detach().requires_grad_() for tensor in (x, probs, rows))
        multiple = workload.pad_multiple
        times |= cluster.time_host(
            {
                "host: plan": lambda: buffer.plan(
                    routing, pad_multiple=multiple, capacity=capacity
                ),
                "host: dispatch": lambda: dispatch(x, plan, probs),
                "host: combine": lambda: combine(rows, plan),
            }
        )
        buffer.check()
