"""One workload, run by every contender that can."""

from __future__ import annotations

import time

from ..._core.errors import HybridEPError
from .cluster import Cluster
from .contenders import AllToAll, Contender, Ours, TransformerEngine, Unavailable
from .deep_ep import Compat, CompatWithIds, DeepEP
from .expected import Expected
from .forms import time_forms
from .report import Section
from .workload import Inputs, Workload

PEERS: tuple[type[Contender], ...] = (TransformerEngine, AllToAll, DeepEP)


def time_start_up(workload: Workload, cluster: Cluster) -> float:
    """Seconds to build a buffer, plan, dispatch and combine. To be called before any of those."""
    inputs = workload.inputs(cluster.rank, cluster.device)
    cluster.largest(0)
    cluster.synchronize()
    start = time.perf_counter()
    ours = Ours(workload, cluster)
    with ours.buffer:
        rows, _, plan = ours.plan_and_dispatch(inputs)
        ours.combine(rows, plan)
        ours.buffer.check()
        return cluster.largest(time.perf_counter() - start)


def compare(workload: Workload, cluster: Cluster) -> Section:
    section = Section(workload)
    inputs = workload.inputs(cluster.rank, cluster.device)
    expected = Expected(workload, cluster.rank, cluster.ranks, cluster.device)
    ours = Ours(workload, cluster)
    with ours.buffer:
        section.times[ours.name] = _check_and_time(ours, inputs, expected, cluster)
        section.nodes = ours.buffer._exchange.settings.nodes
        # Straight after ours, as the card drifts. Between nodes, transfers would hide its cost.
        for layer in (Compat, CompatWithIds) if section.nodes == 1 else ():
            times = _check_and_time(layer(workload, cluster), inputs, expected, cluster)
            section.times[layer.name] = times
            section.added[layer.name] = _both(times) / _both(section.times[ours.name]) - 1
        section.forms = time_forms(ours.buffer, workload, inputs, cluster)
        section.buffer_bytes = ours.buffer.nbytes
    for peer in PEERS:
        try:
            contender = peer(workload, cluster)
            section.times[peer.name] = _check_and_time(contender, inputs, expected, cluster)
        except Unavailable as reason:
            section.skipped[peer.name] = str(reason)
        except Exception as error:
            # Other people's code, of any version, must not cost the user the rest of the table.
            # Among several ranks it might have failed on one alone, so there it is fatal.
            if cluster.ranks > 1:
                raise
            section.skipped[peer.name] = f"failed: {error!r}"

    # As many bytes, read and written, as one rank's dispatch or combine.
    nbytes = inputs.x.nbytes * (workload.top_k + 1)
    section.set_copy(nbytes, cluster.time_copy(inputs.x, nbytes))
    return section


def _both(times: dict[str, float]) -> float:
    return times["dispatch"] + times["combine"]


def _check_and_time(
    contender: Contender, inputs: Inputs, expected: Expected, cluster: Cluster
) -> dict[str, float]:
    rows, probs, plan = contender.plan_and_dispatch(inputs)
    problem = expected.problem(rows, probs, contender.combine(rows, plan), contender.pads)
    if cluster.largest(problem is not None):
        raise HybridEPError(f"{contender.name}: {problem or 'another rank got wrong results'}.")
    return {
        "dispatch": cluster.time(lambda: contender.plan_and_dispatch(inputs)),
        "dispatch, plan reused": cluster.time(lambda: contender.dispatch(inputs, plan)),
        "combine": cluster.time(lambda: contender.combine(rows, plan)),
    }
