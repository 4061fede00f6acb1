"""The benchmark's options, and the workloads that they select."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch

from .._layout import round_up
from . import report
from .cluster import Cluster
from .compare import compare, time_start_up
from .share import time_share
from .suspension import time_suspension
from .workload import Workload

HELP = "check and time dispatch and combine beside their peers, alone or under torchrun"

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SHAPE_OPTIONS = ("tokens", "hidden", "experts", "top_k", "num_sms")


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
        workloads = _workloads(arguments, cluster)
        results = report.Results(cluster.describe())
        if not (arguments.share_of or arguments.suspend):
            results.start_up_seconds = time_start_up(workloads[0], cluster)
        for workload in workloads:
            if cluster.rank == 0:
                print(f"running {workload.title()}", file=sys.stderr, flush=True)
            measure = time_share if workload.share_of else compare
            if arguments.suspend:
                measure = time_suspension
            results.sections.append(measure(workload, cluster))
        if cluster.rank != 0:
            return
    document = json.dumps(results.to_json(), indent=2)
    print(document if arguments.json == "-" else results.table())
    if arguments.json not in (None, "-"):
        Path(arguments.json).write_text(document + "\n")


def _workloads(arguments: argparse.Namespace, cluster: Cluster) -> list[Workload]:
    ranks, on_gpu = cluster.ranks, cluster.device.type == "cuda"
    if arguments.share_of and ranks > 1:
        raise ValueError("--share-of plays a whole group in one process; run it without torchrun.")
    if arguments.share_of and arguments.suspend:
        raise ValueError("--suspend needs real ranks, so it does not go with --share-of.")
    tokens, hidden = (4096, 7168) if on_gpu else (256, 512)
    experts = 8 * arguments.share_of if arguments.share_of else round_up(32, ranks)
    usual = Workload(tokens, hidden, experts, 8, _TYPES[arguments.dtype], arguments.pad_multiple)
    chosen = {name: value for name in _SHAPE_OPTIONS if (value := getattr(arguments, name))}
    if chosen or arguments.share_of or arguments.suspend or not on_gpu:
        workload = replace(usual, share_of=arguments.share_of, **chosen)
        workload.check(arguments.share_of or ranks)
        return [workload]
    workloads = [
        usual,
        replace(usual, num_sms=16),
        replace(usual, tokens=8192, hidden=2048, experts=round_up(16, ranks), top_k=2),
        replace(usual, tokens=128),
    ]
    if ranks == 1:
        workloads += [replace(usual, experts=64, num_sms=sms, share_of=8) for sms in (None, 16)]
    return workloads


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
