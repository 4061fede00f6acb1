"""Models one rank's bytes, memory and time, for hybrid-ep and for a plain all-to-all.

Routing is uniform, without replacement. Times are predictions, not measurements.
docs/cost-model.md gives the assumptions.
"""

from __future__ import annotations

import argparse
import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

VALUE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
PROB_BYTES = 4
ROUTE_BYTES = 2  # in routing metadata
TRANSPORTS = ("nccl", "gin")


def _load_steps() -> Any:
    """By its path, since importing the package would need torch."""
    path = Path(__file__).resolve().parents[1] / "hybrid_ep/_core/steps.py"
    spec = importlib.util.spec_from_file_location("steps", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


steps = _load_steps()


@dataclass(frozen=True)
class Job:
    ranks: int
    ranks_per_node: int = 8
    tokens: int = 4096
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8
    dtype: str = "bf16"
    max_tokens: int | None = None  # of the buffer; by default, the batch fills it

    @property
    def node_size(self) -> int:
        return min(self.ranks, self.ranks_per_node)

    @property
    def nodes(self) -> int:
        return self.ranks // self.node_size

    @property
    def row_bytes(self) -> int:
        return self.hidden * VALUE_BYTES[self.dtype]

    def visiting(self, parts: int) -> float:
        """How many of a rank's tokens have an expert in one of so many equal parts of the group."""
        elsewhere = math.comb(self.experts - self.experts // parts, self.top_k)
        return self.tokens * (1 - elsewhere / math.comb(self.experts, self.top_k))


@dataclass(frozen=True)
class Machine:
    nvlink: float = 372.0  # GB/s, each way
    network: float = 400.0  # Gbit/s for each rank, each way
    memory: float = 2989.0  # GB/s, read plus written
    call: float = 70.0  # us of the host, for one call from Python
    latency: float = 10.0  # us of the network, one way
    step: float = 4.0  # us to launch a kernel, and for the device to start it or to meet the node
    send: float = 10.0  # us of the host, for one group of NCCL's sends and receives

    def seconds(self, traffic: Traffic) -> tuple[float, float, float]:
        return (
            traffic.nvlink / (self.nvlink * 1e9),
            traffic.network / (self.network * 1e9 / 8),
            traffic.local / (self.memory * 1e9),
        )


class Traffic(NamedTuple):
    """One rank's bytes in one operation."""

    nvlink: float  # each way
    network: float  # each way
    local: float  # read and written by passes that cross no link


class Cost(NamedTuple):
    """Of one layer's plan, dispatch and combine."""

    dispatch: Traffic
    combine: Traffic
    memory: int
    rounds: int  # between nodes
    seconds: float  # predicted
    metadata: int = 0  # bytes that the plan sends over the network
    handshakes: int = 0


def hybrid_ep(job: Job, machine: Machine, transport: str = "nccl", is_static: bool = False) -> Cost:
    row, peers, other_nodes = job.row_bytes, job.node_size - 1, job.nodes - 1
    # A rank reads from each peer what that peer's whole rail has for it.
    nvlink = peers * job.nodes * job.visiting(job.ranks) * row
    forwarded = job.nodes * job.visiting(job.nodes)
    own_rows = job.tokens * job.top_k / job.node_size  # those whose tokens this rank forwards
    staging = (job.tokens + forwarded) * row
    summing = nvlink + (own_rows + forwarded) * row
    # A pull or a push also writes or reads the experts' rows, while it uses NVLink.
    experts_rows = job.tokens * job.top_k * row
    max_tokens, slots = job.max_tokens or job.tokens, min(job.top_k, peers)
    on_nvlink, per_byte = nvlink / (machine.nvlink * 1e9), 1 / (machine.memory * 1e9)

    if not other_nodes:
        # A plan is four launches, and the others are two each.
        seconds = (3 * machine.call + 8 * machine.step) / 1e6
        for local in (staging, summing):
            seconds += max(on_nvlink, (local + experts_rows) * per_byte)
        memory = max_tokens * (1 + slots) * _pitch(row, 0)
        return Cost(Traffic(nvlink, 0, staging), Traffic(nvlink, 0, summing), memory, 0, seconds)

    # Four round buffers, and one more for each slot. A row has room for 8-byte probs.
    widest = _pitch(row, job.top_k * 8)
    buffer_rows = max(128, min(60_000_000 // widest, 8 * max_tokens))
    most_rounds = math.ceil(max_tokens / (buffer_rows // max(job.nodes, 4)))
    round_tokens = math.ceil(max_tokens / most_rounds)
    rounds = most_rounds if is_static else math.ceil(job.tokens / round_tokens)
    shares = [
        min(max(job.tokens - number * round_tokens, 0), round_tokens) / job.tokens
        for number in range(rounds)
    ]
    is_one_sided = transport == "gin"
    leaving = [other_nodes * job.visiting(job.nodes) * share for share in shares]
    if is_static and not is_one_sided:  # the host sizes the sends, and knows no counts
        leaving = [other_nodes * round_tokens] * rounds
    outward = [rows * _pitch(row, job.top_k * PROB_BYTES) for rows in leaving]
    inward = [rows * _pitch(row, 0) for rows in leaving]
    metadata = other_nodes * most_rounds * round_tokens * job.top_k * ROUTE_BYTES

    crossing = max(on_nvlink, experts_rows * per_byte)
    movers = {
        steps.Action.STAGE: staging * per_byte,
        steps.Action.PULL: crossing,
        steps.Action.PUSH_AND_SUM: crossing + summing * per_byte,
        steps.Action.SUM_NODES: staging * per_byte,
    }
    work = {action: [whole * share for share in shares] for action, whole in movers.items()}
    operations = [
        (steps.PLAN, [float(metadata)]),
        (steps.dispatch(rounds, is_one_sided), outward),
        (steps.combine(rounds, is_one_sided), inward),
    ]
    actions = [step.action for program, _ in operations for step in program.steps]
    return Cost(
        Traffic(nvlink, sum(outward), staging),
        Traffic(nvlink, sum(inward), summing + staging),
        (4 + slots) * buffer_rows * widest,
        rounds,
        sum(_time_steps(*operation, work, machine, is_one_sided) for operation in operations),
        metadata,
        actions.count(steps.Action.SEND_HANDSHAKE),
    )


def _time_steps(
    program: Any,
    round_bytes: Sequence[float],
    work: Mapping[Any, Sequence[float]],
    machine: Machine,
    is_one_sided: bool,
) -> float:
    """Follows one rank's host, stream and link through the library's own steps. All ranks keep
    pace, so what a rank waits for comes when what it has sent does."""
    action, latency, launch = steps.Action, machine.latency / 1e6, machine.step / 1e6
    host, stream, link = machine.call / 1e6, 0.0, 0.0
    handshake, arrivals = 0.0, [0.0] * program.rounds
    for step in program.steps:
        sends = step.action in (action.SEND_HANDSHAKE, action.START)
        host += launch + (machine.send / 1e6 if sends and not is_one_sided else 0)
        stream = max(stream, host)
        if step.action in (action.CHECK_HANDSHAKE, action.CLOSE):
            stream = max(stream, handshake)
        elif step.action is action.FINISH:
            stream = max(stream, arrivals[step.round])
        elif step.action in work:
            stream += work[step.action][step.round]
        stream += launch * (1 + step.meets)

        if step.action is action.START:
            link = max(link, stream) + round_bytes[step.round] / (machine.network * 1e9 / 8)
            arrivals[step.round] = link + latency
        elif step.action is action.SEND_HANDSHAKE:
            # Handshakes that are put have a queue of their own.
            handshake = (stream if is_one_sided else max(link, stream)) + latency
        if sends and not is_one_sided:  # NCCL starts a group only once the last has arrived
            link = max(link, stream) + latency
    return stream


def exposed_latencies(job: Job, machine: Machine, transport: str) -> int:
    """How many of the network's latencies lie on the critical path of a layer."""
    slower = replace(machine, latency=machine.latency + 1e-3)
    before, after = (hybrid_ep(job, each, transport).seconds for each in (machine, slower))
    return round((after - before) / 1e-9)


def all_to_all(job: Job, machine: Machine) -> Cost:
    row, routes = job.row_bytes, job.tokens * job.top_k
    near, far = (job.node_size - 1) / job.ranks, (job.ranks - job.node_size) / job.ranks
    # The permute, which reads each token once, and the sort by expert.
    local = (job.tokens + routes) * row + 2 * routes * row
    dispatch, combine = (
        Traffic(near * routes * size, far * routes * size, local)
        for size in (row + PROB_BYTES, row)
    )
    # The counts, the rows and probs out, and the rows back.
    seconds = 4 * (machine.call + machine.step + (machine.latency if far else 0)) / 1e6
    for traffic in (dispatch, combine):
        on_nvlink, on_network, passes = machine.seconds(traffic)
        seconds += passes + max(on_nvlink, on_network)
    return Cost(dispatch, combine, 2 * routes * row, 0, seconds)


def worst_case_staging(job: Job) -> int:
    """Room for every token of the group, which NVIDIA's Hybrid-EP keeps on each rank."""
    return job.ranks * job.tokens * job.row_bytes


def _pitch(row_bytes: int, probs_bytes: int) -> int:
    """A row, then its probs from the next multiple of 8, in whole 32-byte sectors."""
    return math.ceil((math.ceil(row_bytes / 8) * 8 + probs_bytes) / 32) * 32


def report(jobs: Sequence[Job], machine: Machine) -> str:
    """In Markdown, with a column for each job."""
    ours, plain = ([model(job, machine) for job in jobs] for model in (hybrid_ep, all_to_all))
    both = {"hybrid-ep": ours, "all-to-all": plain}
    exact, static = (
        {name: [hybrid_ep(job, machine, name, is_static) for job in jobs] for name in TRANSPORTS}
        for is_static in (False, True)
    )
    static = {f"static, {name}": costs for name, costs in static.items()}

    def megabytes(values: Sequence[float]) -> list[str]:
        return [f"{value / 1e6:,.{0 if value >= 1e7 or not value else 2}f}" for value in values]

    rows = {"Modelled, for one rank": [f"EP{job.ranks}" for job in jobs]}
    rows["Nodes"] = [str(job.nodes) for job in jobs]
    rows["Rounds of hybrid-ep"] = [str(cost.rounds) for cost in ours]
    for name, costs in both.items():
        rows[f"NVLink MB, {name}"] = megabytes([cost.dispatch.nvlink for cost in costs])
    for name, costs in {"hybrid-ep": ours, **static, "all-to-all": plain}.items():
        rows[f"Network MB, {name}"] = megabytes([cost.dispatch.network for cost in costs])
    rows["Network MB, a plan's metadata"] = megabytes([cost.metadata for cost in ours])
    for name, costs in both.items():
        rows[f"Memory MB, {name}"] = megabytes([cost.memory for cost in costs])
    rows["Memory MB, worst-case staging"] = megabytes([worst_case_staging(job) for job in jobs])
    for name, costs in exact.items():
        rows[f"Handshakes, {name}"] = [str(cost.handshakes) for cost in costs]
    for name in TRANSPORTS:
        counts = [exposed_latencies(job, machine, name) for job in jobs]
        rows[f"Exposed latencies, {name}"] = list(map(str, counts))
    for name, costs in {**exact, **static, "all-to-all": plain}.items():
        rows[f"Predicted µs, {name}"] = [f"{cost.seconds * 1e6:,.0f}" for cost in costs]

    left = max(map(len, rows))
    width = max(len(cell) for cells in rows.values() for cell in cells)
    table = [
        f"| {label:{left}} |" + "".join(f" {cell:>{width}} |" for cell in cells)
        for label, cells in rows.items()
    ]
    table.insert(1, f"|{'-' * (left + 2)}|" + f"{'-' * (width + 1)}:|" * len(jobs))
    job = jobs[0]
    room = f", in a buffer for {job.max_tokens} tokens" if job.max_tokens else ""
    return "\n".join(
        [
            f"{job.tokens} tokens x {job.hidden} {job.dtype}, top-{job.top_k} of {job.experts} "
            f"experts, {job.ranks_per_node} ranks a node{room}.",
            f"NVLink {machine.nvlink:g} GB/s, network {machine.network:g} Gbit/s, memory "
            f"{machine.memory:g} GB/s.",
            f"{machine.call:g} µs a call, {machine.step:g} µs a step, {machine.send:g} µs a send, "
            f"{machine.latency:g} µs of latency.",
            "Bytes are one dispatch's, each way. The rest is for a plan, a dispatch and a combine.",
            "Times are predictions, not measurements.",
            "",
            *table,
        ]
    )


def parse_options() -> tuple[list[Job], Machine]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--ranks", type=_count, nargs="+", default=[8, 16, 32, 64, 128, 256], help="group sizes")
    add("--ranks-per-node", type=_count, default=Job.ranks_per_node, help="joined by NVLink")
    add("--tokens", type=_count, default=Job.tokens, help="on each rank")
    add("--max-tokens", type=_count, help="of the buffer, if the batch does not fill it")
    add("--hidden", type=_count, default=Job.hidden, help="values a token")
    add("--experts", type=_count, default=Job.experts, help="in the whole group")
    add("--top-k", type=_count, default=Job.top_k, help="experts a token")
    add("--dtype", choices=VALUE_BYTES, default=Job.dtype, help="of the rows")
    add("--nvlink", type=_amount, default=Machine.nvlink, help="GB/s, each way")
    add("--network", type=_amount, default=Machine.network, help="Gbit/s for each rank, each way")
    add("--memory", type=_amount, default=Machine.memory, help="GB/s, read plus written")
    add("--call", type=_amount, default=Machine.call, help="us of the host, for a Python call")
    add("--latency", type=_amount, default=Machine.latency, help="us of the network, one way")
    add("--step", type=_amount, default=Machine.step, help="us for a kernel's launch, or a barrier")
    add("--send", type=_amount, default=Machine.send, help="us of the host, for NCCL's sends")
    options = parser.parse_args()
    if options.top_k > options.experts:
        parser.error(f"--top-k {options.top_k} is more than the {options.experts} experts")
    if options.max_tokens and options.tokens > options.max_tokens:
        parser.error(f"--tokens {options.tokens} is more than --max-tokens {options.max_tokens}")
    shape = (options.tokens, options.hidden, options.experts, options.top_k, options.dtype)
    jobs = [
        Job(ranks, options.ranks_per_node, *shape, options.max_tokens) for ranks in options.ranks
    ]
    for job in jobs:
        if job.ranks == 1:
            problem = "a rank that is alone uses no link"
        elif job.experts % job.ranks:
            problem = f"{job.experts} experts do not divide among {job.ranks} ranks"
        elif job.ranks % job.node_size:
            problem = f"{job.ranks} ranks are not whole nodes of {job.node_size}"
        elif max(job.nodes, job.node_size) > 128:
            problem = f"{job.nodes} nodes of {job.node_size} is past the limit of 128 for each"
        else:
            continue
        parser.error(f"{problem}; choose other sizes with --ranks")
    return jobs, Machine(**{field.name: getattr(options, field.name) for field in fields(Machine)})


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 2**24:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to {2**24:,}, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, not {text!r}")


if __name__ == "__main__":
    print(report(*parse_options()))
