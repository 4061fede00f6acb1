"""The doctor's options, its checks in order, and what to do when one fails."""

from __future__ import annotations

import argparse
import platform
import time
import warnings
from collections.abc import Iterator

import torch

from ..._buffer import Buffer
from ..._core.errors import HybridEPError, PeerTimeout, disagreement
from ..._version import __version__, describe_build
from ..bench.cluster import Cluster
from .links import measure_links
from .stress import Stress, WrongResult

HELP = "check a machine or a cluster: versions, nodes, a self-test and the links"

_MOST_TOKENS_OF_A_GROUP = 2**16  # every rank works out the whole group's routing
_ADVICE: list[tuple[type[Exception], str]] = [
    (
        WrongResult,
        "Do not train here. Run it again with --ranks-per-node 1, which shares no memory: if that "
        "passes, suspect NVLink or peer access, and otherwise the network or a card. Check "
        "`nvidia-smi -q -d ECC` and `dmesg` for Xid errors, and report it with this output.",
    ),
    (PeerTimeout, "Read the named ranks' own output, and run it again with NCCL_DEBUG=INFO."),
    (torch.OutOfMemoryError, "Free the cards: it needs up to about 16 GB on each."),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=30, help="of the self-test (30)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: CUDA if there is one")
    parser.add_argument("--ranks-per-node", type=int, help="default: all that can share memory")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a peer (60)")


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= arguments.seconds < float("inf"):
        raise ValueError(f"--seconds must be 0 or more, and finite, not {arguments.seconds}.")
    cluster = Cluster(arguments.device)
    try:
        with cluster:
            for topic, finding in _examine(arguments, cluster):
                if cluster.rank == 0:
                    print(f"{topic + ':':11}{finding}", flush=True)
    except RuntimeError as error:
        # The other errors say what to do themselves.
        advice = next((text for kind, text in _ADVICE if isinstance(error, kind)), "")
        print(f"FAILED on rank {cluster.rank}: {error}\n{advice}".strip(), flush=True)
        return 1
    return 0


def _examine(arguments: argparse.Namespace, cluster: Cluster) -> Iterator[tuple[str, str]]:
    on_gpu = cluster.device.type == "cuda"
    yield "Versions", (versions := _versions(on_gpu))
    yield "Build", describe_build()
    yield "Device", cluster.describe()["device"]
    if not on_gpu:
        yield "Note", "This tests the CPU back end, and says nothing of any GPU."
    if cluster.describe()["ranks_share_a_card"]:
        yield "Note", "Ranks share a card, so no link between cards is tested or measured."

    tokens = min(2048, _MOST_TOKENS_OF_A_GROUP // cluster.ranks) if on_gpu else 256
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "hybrid-ep will be slow")  # it is said below
        buffer = Buffer(
            cluster.group,
            hidden_size=4096 if on_gpu else 512,
            num_experts=4 * cluster.ranks,
            top_k=4,
            max_tokens=max(1, tokens),
            device=cluster.device,
            ranks_per_node=arguments.ranks_per_node,
            timeout=arguments.timeout,
        )
    with buffer:
        _require_same(buffer, versions)
        yield "Nodes", _describe_nodes(buffer)
        # First, as the self-test slows the buffer down on purpose.
        links = list(measure_links(buffer))
        stress, deadline = Stress(buffer, arguments.seed), time.monotonic() + arguments.seconds
        while not stress.burst(stop=time.monotonic() > deadline):
            pass
        yield "Self-test", f"{stress.operations:,} operations with random delays, all right"
        for link in links:
            yield "Link", link
    yield "Verdict", "healthy"


def _versions(on_gpu: bool) -> str:
    versions = (
        f"hybrid-ep {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    if on_gpu:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions += f", CUDA {torch.version.cuda}, NCCL {nccl}"
    return versions


def _require_same(buffer: Buffer, versions: str) -> None:
    if found := disagreement(buffer._exchange.rendezvous.gather(versions, "the doctor")):
        raise HybridEPError(f"versions differ: {found}. Install the same everywhere.")


def _describe_nodes(buffer: Buffer) -> str:
    settings, nodes = buffer._exchange.settings, buffer._nodes
    if settings.ranks == 1:
        return "one rank. Run it under torchrun to test the links between ranks."
    means = f", by {'fabric handles' if nodes.fabric else 'descriptors'}" * (nodes.size > 1)
    limit = f" At most {settings.ranks_per_node} were asked for." * bool(settings.ranks_per_node)
    slow = " This will be slow." * nodes.is_slow
    return f"{settings.nodes} x {nodes.size} ranks{means}. {nodes.finding}{limit}{slow}"
