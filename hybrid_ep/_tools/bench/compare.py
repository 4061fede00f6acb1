"""One workload, run by every contender that can."""

import time

from torch import Tensor

from .cluster import Cluster, capture
from .contenders import AllToAll, Capturable, Contender, Ours, TransformerEngine, Unavailable
from .deep_ep import Compat, CompatWithIds, DeepEP
from .forms import time_forms
from .report import Section
from .workload import Expected, Inputs, Workload

PEERS: tuple[type[Contender], ...] = (TransformerEngine, AllToAll, DeepEP)
GRAPH = "static, in a graph"
_LAYERS = 10  # in a graph, whose own launch would otherwise be much of a small layer's time
_COPY_BYTES = {"cuda": 2**30, "cpu": 2**24}


def time_start_up(workload: Workload, cluster: Cluster) -> float:
    """Seconds to build a buffer, plan, dispatch and combine. To be called before any of those."""
    inputs = workload.inputs(cluster.rank, cluster.device)
    cluster.synchronize()
    cluster.gather(None)
    start = time.perf_counter()
    ours = Ours(workload, cluster)
    with ours.buffer:
        rows, _, plan = ours.plan_and_dispatch(inputs)
        ours.combine(rows, plan)
        ours.buffer.check()
        return cluster.largest(time.perf_counter() - start)


def compare(
    workload: Workload, cluster: Cluster, *, extras: bool = True, graph: bool = False
) -> Section:
    """`extras` are our DeepEP layer and our other forms. `graph` adds a column on a GPU."""
    section = Section(workload)
    inputs = workload.inputs(cluster.rank, cluster.device)
    expected = Expected(workload, cluster.rank, cluster.ranks, cluster.device)

    def measure(contender: Contender) -> None:
        times = _check_and_time(contender, inputs, expected, cluster)
        if graph and cluster.device.type == "cuda" and isinstance(contender, Capturable):
            times[GRAPH] = time_graph(contender, inputs, expected, cluster)[0]
        section.times[contender.name] = times

    ours = Ours(workload, cluster)
    with ours.buffer:
        measure(ours)
        section.nodes = ours.buffer.num_nodes
        if section.nodes > 1:
            section.notes.append(f'Between nodes, transport="{ours.buffer.transport}".')
        # Straight after ours, as the GPU drifts. Between nodes, transfers would hide its cost.
        for layer in (Compat, CompatWithIds) if extras and section.nodes == 1 else ():
            measure(layer(workload, cluster))
            section.added[layer.name] = _over_ours(section, layer.name) - 1
        if extras:
            section.forms = time_forms(ours.buffer, workload, inputs, cluster)
        section.buffer_bytes = ours.buffer.nbytes
    for peer in PEERS:
        try:
            measure(peer(workload, cluster))
        except Unavailable as reason:
            section.skipped[peer.name] = str(reason)
        except Exception as error:
            # Other people's code, of any version, must not cost the user the rest of the table.
            # Among several ranks it might have failed on one alone, so there it is fatal.
            if cluster.ranks > 1:
                raise
            section.skipped[peer.name] = f"failed: {error!r}"
    _add_speeds(section, inputs.x, expected, cluster)
    return section


def time_graph(
    contender: Contender, inputs: Inputs, expected: Expected, cluster: Cluster
) -> tuple[float, int]:
    """The time of a static plan, a dispatch and a combine inside a graph, and its launches."""
    assert isinstance(contender, Capturable)
    num_rows = len(contender.plan_and_dispatch(inputs)[0])

    def run(layers: int) -> tuple[Tensor, Tensor | None, Tensor]:
        for _ in range(layers):
            rows, probs, plan = contender.static_dispatch(inputs, num_rows)
            y = contender.combine(rows, plan)
        return rows, probs, y

    run(1)  # Hybrid-EP compiles its kernels at their first call
    graph, results, launches = capture(lambda: run(_LAYERS))
    cluster.require(contender.name, expected.problem(*results))
    return cluster.time(graph.replay) / _LAYERS, launches // _LAYERS


def _check_and_time(
    contender: Contender, inputs: Inputs, expected: Expected, cluster: Cluster
) -> dict[str, float]:
    rows, probs, plan = contender.plan_and_dispatch(inputs)
    y = contender.combine(rows, plan)
    cluster.require(contender.name, expected.problem(rows, probs, y, contender.pads))
    return {
        "dispatch": cluster.time(lambda: contender.plan_and_dispatch(inputs)),
        "dispatch, plan reused": cluster.time(lambda: contender.dispatch(inputs, plan)),
        "combine": cluster.time(lambda: contender.combine(rows, plan)),
    }


def _over_ours(section: Section, name: str) -> float:
    theirs, ours = section.times[name], section.times[Ours.name]
    return (theirs["dispatch"] + theirs["combine"]) / (ours["dispatch"] + ours["combine"])


def _add_speeds(section: Section, x: Tensor, expected: Expected, cluster: Cluster) -> None:
    """GB/s, the ratio to ours, and the time that a plain copy takes for our bytes."""
    workload, rows = section.workload, expected.routes.sum(0)
    if cluster.ranks == 1:
        nbytes = (workload.tokens + int(rows)) * workload.row_bytes
        section.notes.append("GB/s counts the bytes read and written.")
        section.set_copy(nbytes, cluster.time_copy(x, nbytes))
    else:
        nbytes = int(expected.tokens.sum()) * workload.row_bytes // cluster.ranks
        section.notes.append("GB/s counts the tokens that a rank receives, each once, its own too.")
        section.imbalance = float(rows.max() / rows.float().mean().clamp(min=1e-9))
    for name, times in section.times.items():
        figures = {f"{step} GB/s": nbytes / times[step] / 1e3 for step in ("dispatch", "combine")}
        figures["over ours"] = _over_ours(section, name)
        if GRAPH in times:
            figures["graph over ours"] = times[GRAPH] / section.times[Ours.name][GRAPH]
        section.figures[name] = figures
    if cluster.ranks > 1 and section.nodes == 1:
        _add_floor(section, x, expected, cluster)


def _add_floor(section: Section, x: Tensor, expected: Expected, cluster: Cluster) -> None:
    """What our movers read and write on one GPU, at the speed of a large copy there."""
    workload, nbytes = section.workload, _COPY_BYTES[cluster.device.type]
    with cluster.first(1) as alone:
        microseconds = alone.time_copy(x, nbytes) if alone else 0
    section.set_copy(nbytes, microseconds := cluster.largest(microseconds))
    tokens, rows = cluster.ranks * workload.tokens, int(expected.routes.sum())
    received = int(expected.tokens.sum())
    remote = received - int(expected.tokens.trace())
    # Dispatch stages every token and pulls those received. Combine fills slots and sums them.
    moved = {"dispatch": 2 * tokens + received + rows, "combine": rows + 2 * remote + tokens}
    per_row = microseconds * workload.row_bytes / nbytes * cluster.ranks_on_gpu / cluster.ranks
    section.floor = {step: count * per_row for step, count in moved.items()}
