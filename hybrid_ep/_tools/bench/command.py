"""The benchmark's options, and the workloads that they select."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from ..._core.layout import round_up
from . import report
from .cluster import Cluster
from .compare import compare, time_start_up
from .overlap import time_overlap
from .passes import time_passes
from .share import time_share
from .suspension import time_suspension
from .workload import Workload

HELP = "check and time dispatch and combine beside their peers, alone or under torchrun"

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SHAPE_OPTIONS = ("tokens", "hidden", "experts", "top_k", "num_sms")
# Tokens, hidden, experts and top-k. Each moves 200 MB or more.
_SURVEYED = (
    (4096, 7168, 32, 8),
    (4096, 7168, 256, 8),
    (8192, 4096, 8, 2),
    (8192, 2880, 128, 4),
    (16384, 2048, 16, 2),
    (8192, 2048, 128, 8),
    (4096, 4096, 1024, 16),
)

Job = tuple[Callable[[Workload, Cluster], report.Section], Workload]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape = parser.add_argument_group("one workload, in place of the standard set")
    shape.add_argument("--tokens", type=_positive, help="tokens a rank (4096)")
    shape.add_argument("--hidden", type=_positive, help="values a token (7168)")
    shape.add_argument("--experts", type=_positive, help="experts in the whole group (32)")
    shape.add_argument("--top-k", type=_positive, help="experts a token (8)")
    shape.add_argument("--num-sms", type=_positive, help="SMs for our kernels (all)")
    shape.add_argument(
        "--share-of",
        type=_positive,
        metavar="RANKS",
        help="time one rank's share of a group of this size, its peers' windows in local memory",
    )
    shape.add_argument(
        "--suspend", action="store_true", help="time suspend and resume, and nothing else"
    )
    parser.add_argument(
        "--survey",
        action="store_true",
        help="on one card: every pass at other models' shapes, and overlap with a GEMM",
    )
    parser.add_argument("--dtype", choices=_TYPES, default="bf16")
    parser.add_argument("--pad-multiple", type=_positive, default=32)
    parser.add_argument("--repeats", type=_positive, default=50, help="timed calls a figure (50)")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: CUDA if there is one")
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON to FILE; without FILE, print it in place of the table",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.json not in (None, "-") and not Path(arguments.json).parent.is_dir():
        raise ValueError(f"--json {arguments.json}: there is no such folder.")
    with Cluster(arguments.device, arguments.repeats) as cluster, torch.no_grad():
        jobs = _jobs(arguments, cluster)
        results = report.Results(cluster.describe())
        if jobs[0][0] is compare:
            results.start_up_seconds = time_start_up(jobs[0][1], cluster)
        for measure, workload in jobs:
            if cluster.rank == 0:
                print(f"running {workload.title()}", file=sys.stderr, flush=True)
            results.sections.append(measure(workload, cluster))
        if cluster.rank != 0:
            return
    document = json.dumps(results.to_json(), indent=2)
    print(document if arguments.json == "-" else results.table())
    if arguments.json not in (None, "-"):
        Path(arguments.json).write_text(document + "\n")


def _jobs(arguments: argparse.Namespace, cluster: Cluster) -> list[Job]:
    ranks, on_gpu = cluster.ranks, cluster.device.type == "cuda"
    if arguments.share_of and ranks > 1:
        raise ValueError("--share-of plays a whole group in one process; run it without torchrun.")
    if arguments.share_of and arguments.suspend:
        raise ValueError("--suspend needs real ranks, so it does not go with --share-of.")
    if arguments.survey and (ranks > 1 or arguments.share_of or arguments.suspend):
        raise ValueError("--survey is for one rank, with no --share-of or --suspend.")
    tokens, hidden = (4096, 7168) if on_gpu else (256, 512)
    experts = 8 * arguments.share_of if arguments.share_of else round_up(32, ranks)
    usual = Workload(tokens, hidden, experts, 8, _TYPES[arguments.dtype], arguments.pad_multiple)
    chosen = {name: value for name in _SHAPE_OPTIONS if (value := getattr(arguments, name))}
    if chosen or arguments.share_of or arguments.suspend or not on_gpu:
        workload = replace(usual, share_of=arguments.share_of, **chosen)
        workload.check(arguments.share_of or ranks)
        if arguments.survey:
            return [(time_passes, workload)]
        if arguments.suspend:
            return [(time_suspension, workload)]
        return [(time_share if workload.share_of else compare, workload)]
    return _survey(usual) if arguments.survey else _standard(usual, ranks)


def _standard(usual: Workload, ranks: int) -> list[Job]:
    narrow = replace(usual, tokens=8192, hidden=2048, experts=round_up(16, ranks), top_k=2)
    workloads = (usual, replace(usual, num_sms=16), narrow, replace(usual, tokens=128))
    jobs: list[Job] = [(compare, workload) for workload in workloads]
    if ranks == 1:
        share = replace(usual, experts=64, share_of=8)
        jobs += [(time_share, replace(share, num_sms=sms)) for sms in (None, 16)]
    return jobs


def _survey(usual: Workload) -> list[Job]:
    shapes = [Workload(*row, usual.dtype, usual.pad_multiple) for row in _SURVEYED]
    workloads = [replace(shape, skewed=skewed) for shape in shapes for skewed in (False, True)]
    return [
        *((time_passes, workload) for workload in workloads),
        (time_passes, replace(usual, tokens=10 * usual.tokens)),
        (time_overlap, replace(usual, num_sms=16)),
    ]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
