"""The doctor's options, its checks in order, and what to do when one fails."""

import argparse
import importlib.metadata
import json
import platform
import socket
import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import Buffer, HybridEPError, PeerTimeout, dispatch
from ..._core.config import TRANSPORTS
from ..._core.errors import name_ranks
from ..._version import __version__, describe_build, has_extension
from ..bench.cluster import Cluster
from .network import describe_network, nccl_log
from .stress import Stress, WrongResult

HELP = "check a machine or a cluster: versions, nodes, a self-test and the links"

_MOST_TOKENS_OF_A_GROUP = 2**16  # every rank works out the whole group's routing
_LINK_REPEATS = 10
_ADVICE: list[tuple[type[Exception], str]] = [
    (
        WrongResult,
        "Do not train here. Run it again with --ranks-per-node 1, which shares no memory: if that "
        "passes, suspect NVLink or peer access, and otherwise the network or a GPU. Check "
        "`nvidia-smi -q -d ECC` and `dmesg` for Xid errors, and report it with this output.",
    ),
    (PeerTimeout, "Read the named ranks' own output, and run it again with NCCL_DEBUG=INFO."),
    (torch.OutOfMemoryError, "Free the GPUs: it needs up to about 16 GB on each."),
]


class Link(NamedTuple):
    """In GB/s a rank."""

    kind: str
    median: float
    slowest: float
    slowest_rank: int
    slowest_host: str

    def __str__(self) -> str:
        return (
            f"{self.kind}: median {self.median:,.2f} GB/s a rank, staging included; the slowest is "
            f"rank {self.slowest_rank} on {self.slowest_host}, at {self.slowest:,.2f}"
        )


Findings = Iterator[tuple[str, str | Link]]  # each with its topic


def add_test_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=30, help="of the self-test (30)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: CUDA in a CUDA build")
    parser.add_argument("--ranks-per-node", type=int, help="default: all that can share memory")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a peer (60)")
    parser.add_argument(
        "--min-gbps", type=float, default=0, help="fail if a rank's link gives fewer GB/s"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_test_arguments(parser)
    parser.add_argument(
        "--transport", choices=TRANSPORTS["cuda"], help="to test; the other is only timed (nccl)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def check_arguments(arguments: argparse.Namespace) -> None:
    for name, value in ("--seconds", arguments.seconds), ("--min-gbps", arguments.min_gbps):
        if not 0 <= value < float("inf"):
            raise ValueError(f"{name} must be 0 or more, and finite, not {value}.")


def run(arguments: argparse.Namespace) -> int:
    check_arguments(arguments)
    cluster = Cluster(arguments.device, timeout=arguments.timeout)
    report: dict[str, Any] = {"healthy": False, "rank": cluster.rank, "host": socket.gethostname()}
    try:
        require_gpu(arguments.device, cluster)
        with nccl_log() as log, cluster:
            for topic, finding in _visit(arguments, cluster, log):
                line = record(report, topic, finding)
                if cluster.rank == 0 and not arguments.json:
                    print(line, flush=True)
        report["healthy"] = True
    except RuntimeError as error:
        report["error"] = explain(error)
        if not arguments.json:
            print(
                f"FAILED on rank {cluster.rank}, on {report['host']}: {report['error']}", flush=True
            )
    if arguments.json and (cluster.rank == 0 or not report["healthy"]):
        print(json.dumps(report), flush=True)
    return 0 if report["healthy"] else 1


def record(report: dict[str, Any], topic: str, finding: str | Link) -> str:
    """Adds a finding to the report, and returns its line for people."""
    value = finding._asdict() if isinstance(finding, Link) else finding
    if topic in ("Link", "Note", "Network"):
        report.setdefault(f"{topic.lower()}s", []).append(value)
    else:
        report[topic.lower()] = value
    return f"{topic + ':':11}{finding}"


def explain(error: RuntimeError) -> str:
    # The other errors say what to do themselves.
    advice = next((text for kind, text in _ADVICE if isinstance(error, kind)), "")
    return f"{error}\n{advice}".strip()


def require_gpu(asked: str | None, cluster: Cluster) -> None:
    if asked is None and cluster.device.type == "cpu" and (torch.version.cuda or has_extension()):
        raise HybridEPError(
            f"this is a CUDA build, but torch {torch.__version__} finds no GPU. Check "
            "`nvidia-smi`, CUDA_VISIBLE_DEVICES, and that torch is a CUDA build. To test the CPU "
            "back end, pass --device cpu."
        )


def _visit(arguments: argparse.Namespace, cluster: Cluster, log: Path | None) -> Findings:
    yield from describe_set_up(cluster)
    with build(arguments, cluster, arguments.transport) as buffer:
        yield from examine(arguments, cluster, buffer, log)
    if cluster.device.type == "cuda" and buffer.num_nodes > 1:
        (other,) = set(TRANSPORTS["cuda"]) - {buffer.transport}
        yield from _compare_transport(other, arguments, cluster, log)
    yield "Verdict", "healthy"


def describe_set_up(cluster: Cluster) -> Findings:
    yield "Versions", _versions(cluster)
    yield "Build", describe_build()
    yield "Device", cluster.describe()["device"]
    if cluster.device.type == "cpu":
        yield "Note", "This tests the CPU back end, and says nothing of any GPU."
    if cluster.ranks_on_gpu > 1:
        yield "Note", "Ranks share a GPU, so no link between GPUs is tested or measured."


def examine(
    arguments: argparse.Namespace, cluster: Cluster, buffer: Buffer, log: Path | None
) -> Findings:
    """Collective, and straight after `build`."""
    if found := buffer._exchange.config.members.disagreement(cluster.gather(_versions(cluster))):
        raise HybridEPError(f"versions differ: {found}. Install the same everywhere.")
    hosts = cluster.gather(socket.gethostname())
    yield "Hosts", _describe_hosts(hosts)
    yield "Nodes", _describe_nodes(buffer, arguments.ranks_per_node)
    if buffer.num_nodes > 1:
        yield "Network", describe_network(buffer, log)
    # First, as the self-test slows the buffer down on purpose.
    links = list(_measure_links(buffer, cluster, hosts))
    for link in links:
        yield "Link", link
    if slow := [str(link) for link in links if link.slowest < arguments.min_gbps]:
        raise HybridEPError(
            f"below --min-gbps {arguments.min_gbps:g}: {'. And '.join(slow)}. Between nodes, "
            "see whether NCCL has fallen back to sockets; within one, check "
            "`nvidia-smi nvlink -s` on that host."
        )
    stress, deadline = Stress(buffer, arguments.seed), time.monotonic() + arguments.seconds
    while not stress.burst(stop=time.monotonic() > deadline):
        pass
    yield "Self-test", f"{stress.operations:,} operations with random delays, all right"


def build(arguments: argparse.Namespace, cluster: Cluster, transport: str | None) -> Buffer:
    on_gpu = cluster.device.type == "cuda"
    tokens = min(2048, _MOST_TOKENS_OF_A_GROUP // cluster.ranks) if on_gpu else 256
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hybrid-ep will be slow")  # the nodes' line says it
        return Buffer(
            cluster.group,
            hidden_size=4096 if on_gpu else 512,
            num_experts=3 * cluster.ranks,
            spare_experts=1,
            top_k=4,
            max_tokens=max(1, tokens),
            device=cluster.device,
            ranks_per_node=arguments.ranks_per_node,
            timeout=arguments.timeout,
            transport=transport,
        )


def _compare_transport(
    name: str, arguments: argparse.Namespace, cluster: Cluster, log: Path | None
) -> Findings:
    """A job does not need it, so its failure is no verdict."""
    try:
        with build(arguments, cluster, name) as buffer:
            yield "Network", f"--transport {name} is to be had too: {describe_network(buffer, log)}"
            *_, link = _measure_links(buffer, cluster, cluster.gather(socket.gethostname()))
        yield "Link", link._replace(kind=f"{link.kind}, by {name}")
    except HybridEPError as error:
        yield "Network", f"--transport {name} is not to be had. {error}"


def _versions(cluster: Cluster) -> str:
    versions = (
        f"hybrid-ep {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    if cluster.device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions += f", CUDA {torch.version.cuda}, NCCL {nccl}"
    for package, name in (
        ("megatron-core", "Megatron"),
        ("transformer-engine", "Transformer Engine"),
    ):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        versions += f", {name} {found.version}" if found else f", no {name}"
    return versions


def _describe_hosts(hosts: list[str]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks.setdefault(host, []).append(rank)
    return "; ".join(f"{host} has {name_ranks(theirs)}" for host, theirs in ranks.items())


def _describe_nodes(buffer: Buffer, asked: int | None) -> str:
    nodes, size = buffer._nodes, buffer.ranks_per_node
    if buffer.num_nodes * size == 1:
        return "one rank. Run it under torchrun to test the links between ranks."
    means = f", by {'fabric handles' if nodes.fabric else 'descriptors'}" * (size > 1)
    limit = f" At most {asked} were asked for." * bool(asked)
    slow = " This will be slow." * nodes.is_slow
    return f"{buffer.num_nodes} x {size} ranks{means}. {nodes.finding}{limit}{slow}"


def _measure_links(buffer: Buffer, cluster: Cluster, hosts: list[str]) -> Iterator[Link]:
    """Collective. For each kind of link, every rank sends a full batch to one other at once."""
    rank, ranks, size = cluster.rank, cluster.ranks, buffer.ranks_per_node
    targets = {"within the device": rank} if ranks == 1 else {}
    if size > 1:
        targets["within a node"] = rank - rank % size + (rank + 1) % size
    if buffer.num_nodes > 1:
        targets["between nodes"] = (rank + size) % ranks
    x = torch.randn(buffer.max_tokens, buffer.hidden_size, dtype=buffer.dtype, device=buffer.device)
    for link, target in targets.items():
        expert = target * buffer.num_experts // ranks
        plan = buffer.plan(torch.full((len(x), 1), expert, device=x.device))
        dispatch(x, plan)
        buffer.reset_stats()
        for _ in range(_LINK_REPEATS):
            dispatch(x, plan)
        # Without the waiting, which would make every rank look as slow as the slowest.
        seconds = buffer.stats().transfer_seconds
        buffer.check()
        speeds = cluster.gather(_LINK_REPEATS * x.nbytes / 1e9 / max(seconds, 1e-9))
        slowest = speeds.index(min(speeds))
        yield Link(link, statistics.median(speeds), speeds[slowest], slowest, hosts[slowest])
