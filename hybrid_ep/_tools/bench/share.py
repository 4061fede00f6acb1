"""One rank's share of a larger group's work, phase by phase, on one device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from ..._arguments import integer
from ..._core.config import Settings
from ..._core.errors import HybridEPError
from ..._core.limits import MAX_EXPERTS, MAX_NODE_SIZE, MAX_PAD_MULTIPLE
from .cluster import Cluster
from .contenders import Ours
from .expected import Expected
from .report import Section
from .simulated import SimulatedGroup
from .workload import Workload


def time_share(workload: Workload, cluster: Cluster) -> Section:
    ranks = integer("--share-of", workload.share_of, 2, MAX_NODE_SIZE)
    pad_multiple = integer("--pad-multiple", workload.pad_multiple, 1, MAX_PAD_MULTIPLE)
    settings = Settings(
        rank=0,
        ranks=ranks,
        hidden_size=workload.hidden,
        num_experts=integer("--experts", workload.experts, 1, MAX_EXPERTS),
        top_k=workload.top_k,
        max_tokens=workload.tokens,
        dtype=workload.dtype,
        device=cluster.device,
        num_sms=workload.num_sms,
    )
    inputs = [workload.inputs(rank, cluster.device) for rank in range(ranks)]
    xs, routings, probs = zip(*inputs, strict=True)
    with closing(SimulatedGroup(settings)) as group:
        plans = group.plan(routings, pad_multiple)
        cargoes = group.dispatch(plans, xs, probs)
        y = group.combine(plans, [cargo.rows for cargo in cargoes])[0]
        tables, cargo, rows = plans[0], cargoes[0], cargoes[0].rows
        del cargoes
        expected = Expected(workload, 0, ranks, cluster.device)
        if problem := expected.problem(rows, cargo.row_probs, y, padded=True):
            raise HybridEPError(f"{Ours.name}: {problem}.")

        def time(move: Callable[..., None], *arguments: object) -> float:
            def call() -> None:
                with group.rank(0, tables):
                    move(tables, *arguments)

            return cluster.time(call)

        def plan() -> None:
            group.complete(0, group.publish(0, routings[0], pad_multiple))

        movers = group.backends[0].movers
        times = {
            "plan": cluster.time(plan),
            "stage": time(movers.stage, cargo),
            "stage, zero-copy": time(movers.stage, replace(cargo, in_place=True)),
            "pull": time(movers.pull, cargo),
            "push": time(movers.push, rows, None, None),
            "sum of slots": time(movers.sum_slots, rows, None, None, y, None),
        }
        return Section(workload, times={Ours.name: times}, buffer_bytes=group.nbytes)
