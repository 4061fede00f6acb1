"""Models one rank's bytes, memory and time, for hybrid-ep and for a plain all-to-all.

Routing is uniform, without replacement. Times are predictions, not measurements.
docs/cost-model.md gives the assumptions.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

VALUE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
PROB_BYTES = 4


@dataclass(frozen=True)
class Job:
    ranks: int
    ranks_per_node: int = 8
    tokens: int = 4096
    hidden: int = 7168
    experts: int = 256
    top_k: int = 8
    dtype: str = "bf16"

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
    call: float = 70.0  # us of the host, for one all-to-all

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
    dispatch: Traffic
    combine: Traffic
    memory: int
    rounds: int  # between nodes
    seconds: float  # predicted, for both operations


def hybrid_ep(job: Job, machine: Machine) -> Cost:
    row, peers, other_nodes = job.row_bytes, job.node_size - 1, job.nodes - 1
    # A rank reads from each peer what that peer's whole rail has for it.
    nvlink = peers * job.nodes * job.visiting(job.ranks) * row
    leaving = other_nodes * job.visiting(job.nodes)
    forwarded = job.nodes * job.visiting(job.nodes)
    own_rows = job.tokens * job.top_k / job.node_size  # those whose tokens this rank forwards
    staging = (job.tokens + forwarded) * row
    summing = nvlink + (own_rows + forwarded) * row + (staging if other_nodes else 0)
    dispatch = Traffic(nvlink, leaving * _pitch(row, job.top_k * PROB_BYTES), staging)
    combine = Traffic(nvlink, leaving * _pitch(row, 0), summing)

    slots = min(job.top_k, peers)
    memory, rounds = job.tokens * (1 + slots) * _pitch(row, 0), 0
    if other_nodes:
        # Four round buffers, and one more for each slot. A row has room for 8-byte probs.
        pitch = _pitch(row, job.top_k * 8)
        buffer_rows = max(128, min(60_000_000 // pitch, 8 * job.tokens))
        memory = (4 + slots) * buffer_rows * pitch
        rounds = math.ceil(job.tokens / (buffer_rows // max(job.nodes, 4)))

    # A pull or a push also writes or reads the experts' rows, while it uses NVLink.
    experts_rows = job.tokens * job.top_k * row / (machine.memory * 1e9)
    call, seconds = machine.call / 1e6, 0.0
    for traffic in (dispatch, combine):
        on_nvlink, on_network, local = machine.seconds(traffic)
        kernels = local + max(on_nvlink, experts_rows)
        if other_nodes:
            stages = (call, on_network / rounds, kernels / rounds)
            seconds += 2 * call + sum(stages) + (rounds - 1) * max(stages)
        else:
            seconds += kernels
    return Cost(dispatch, combine, memory, rounds, seconds)


def all_to_all(job: Job, machine: Machine) -> Cost:
    row, routes = job.row_bytes, job.tokens * job.top_k
    near, far = (job.node_size - 1) / job.ranks, (job.ranks - job.node_size) / job.ranks
    # The permute, which reads each token once, and the sort by expert.
    local = (job.tokens + routes) * row + 2 * routes * row
    dispatch, combine = (
        Traffic(near * routes * size, far * routes * size, local)
        for size in (row + PROB_BYTES, row)
    )
    seconds = 3 * machine.call / 1e6  # rows and probs out, and rows back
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

    def megabytes(values: Sequence[float]) -> list[str]:
        return [f"{value / 1e6:,.{0 if value >= 1e7 or not value else 2}f}" for value in values]

    rows = {"Modelled, for one rank": [f"EP{job.ranks}" for job in jobs]}
    rows["Nodes"] = [str(job.nodes) for job in jobs]
    rows["Rounds of hybrid-ep"] = [str(cost.rounds) for cost in ours]
    for name, costs in both.items():
        rows[f"NVLink MB, {name}"] = megabytes([cost.dispatch.nvlink for cost in costs])
    for name, costs in both.items():
        rows[f"Network MB, {name}"] = megabytes([cost.dispatch.network for cost in costs])
    for name, costs in both.items():
        rows[f"Memory MB, {name}"] = megabytes([cost.memory for cost in costs])
    rows["Memory MB, worst-case staging"] = megabytes([worst_case_staging(job) for job in jobs])
    for name, costs in both.items():
        rows[f"Predicted µs, {name}"] = [f"{cost.seconds * 1e6:,.0f}" for cost in costs]

    left = max(map(len, rows))
    width = max(len(cell) for cells in rows.values() for cell in cells)
    table = [
        f"| {label:{left}} |" + "".join(f" {cell:>{width}} |" for cell in cells)
        for label, cells in rows.items()
    ]
    table.insert(1, f"|{'-' * (left + 2)}|" + f"{'-' * (width + 1)}:|" * len(jobs))
    job = jobs[0]
    return "\n".join(
        [
            f"{job.tokens} tokens x {job.hidden} {job.dtype}, top-{job.top_k} of {job.experts} "
            f"experts, {job.ranks_per_node} ranks a node.",
            f"NVLink {machine.nvlink:g} GB/s, network {machine.network:g} Gbit/s, memory "
            f"{machine.memory:g} GB/s, {machine.call:g} µs a call.",
            "Bytes are one dispatch's, each way. Times are for dispatch plus combine: predictions, "
            "not measurements.",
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
    add("--hidden", type=_count, default=Job.hidden, help="values a token")
    add("--experts", type=_count, default=Job.experts, help="in the whole group")
    add("--top-k", type=_count, default=Job.top_k, help="experts a token")
    add("--dtype", choices=VALUE_BYTES, default=Job.dtype, help="of the rows")
    add("--nvlink", type=_amount, default=Machine.nvlink, help="GB/s, each way")
    add("--network", type=_amount, default=Machine.network, help="Gbit/s for each rank, each way")
    add("--memory", type=_amount, default=Machine.memory, help="GB/s, read plus written")
    add("--call", type=_amount, default=Machine.call, help="us of the host for one all-to-all")
    options = parser.parse_args()
    if options.top_k > options.experts:
        parser.error(f"--top-k {options.top_k} is more than the {options.experts} experts")
    shape = (options.tokens, options.hidden, options.experts, options.top_k, options.dtype)
    jobs = [Job(ranks, options.ranks_per_node, *shape) for ranks in options.ranks]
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
    return jobs, Machine(options.nvlink, options.network, options.memory, options.call)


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
