"""The benchmark's options, and the workloads that they select."""

import argparse
import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ... import HybridEPError
from ..._core.config import TRANSPORTS
from ..._core.layout import round_up
from .balance import time_balanced_shares, time_balancing
from .cluster import Cluster, choose_device
from .compare import compare, time_start_up
from .fixed import time_fixed_costs
from .launch import launch
from .overlap import time_beside_gemms, time_overlap
from .passes import time_passes
from .report import TABLES, Results, Section
from .share import time_scale_model, time_share
from .suspension import time_suspension
from .workload import Recording, Workload

HELP = "check and time dispatch and combine beside their peers, alone or on several ranks"

REPEATS = 50
_GROUP_TABLES = ("peers", "fixed")  # the others need one process, with a GPU to itself
_FEW_SMS = 16
_LOCAL_EXPERTS = 8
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


class Job(NamedTuple):
    measure: Callable[[Workload, Cluster], Section]
    workload: Workload
    table: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=_positive,
        help="start this many ranks: one on each GPU, or all at once under MPS if GPUs are too few",
    )
    parser.add_argument(
        "--tables",
        type=_table_names,
        metavar="NAMES",
        help=f"some of {','.join(TABLES)} (with --ranks, all)",
    )
    routing = parser.add_argument_group("routing, in place of uniform")
    either = routing.add_mutually_exclusive_group()
    either.add_argument(
        "--routing",
        type=Path,
        metavar="FILE",
        help="expert ids of [[layers,] ranks,] tokens, top-k, in a .npz, .npy or .pt file",
    )
    either.add_argument(
        "--skew",
        type=_exponent,
        default=0,
        help="draw the n-th most popular expert in proportion to 1 / n**SKEW (0)",
    )
    routing.add_argument("--layer", type=int, help="of the routing file (0)")
    shape = parser.add_argument_group("one workload in place of the standard set, or of --tables")
    shape.add_argument("--tokens", type=_positive, help="tokens a rank (4096)")
    shape.add_argument("--hidden", type=_positive, help="values a token (7168)")
    shape.add_argument(
        "--experts", type=_positive, help="in the whole group (32; tables: 8 a rank)"
    )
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
    balance = parser.add_argument_group("balancing, in place of the standard set")
    balance.add_argument(
        "--spare-experts",
        type=_positive,
        metavar="SLOTS",
        help="with ranks, time plans and replicas; with --share-of, each rank's whole layer",
    )
    balance.add_argument("--inner", type=_positive, help="of a SwiGLU expert (2048)")
    balance.add_argument("--min-replica-rows", type=_positive, metavar="ROWS", help="(none)")
    parser.add_argument(
        "--survey",
        action="store_true",
        help="on one GPU: every pass at other models' shapes, and overlap with a GEMM",
    )
    parser.add_argument("--transport", choices=TRANSPORTS["cuda"], help="between nodes (nccl)")
    parser.add_argument("--dtype", choices=_TYPES, default="bf16")
    parser.add_argument("--pad-multiple", type=_positive, default=32)
    parser.add_argument(
        "--repeats", type=_positive, default=REPEATS, help=f"samples for a figure ({REPEATS})"
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="default: CUDA if there is one")
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write JSON to FILE; without FILE, print it in place of the table",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.json not in (None, "-") and not Path(arguments.json).parent.is_dir():
        raise ValueError(f"--json {arguments.json}: there is no such folder.")
    if arguments.ranks and "WORLD_SIZE" in os.environ:
        raise ValueError("--ranks starts its own ranks; run it without torchrun.")
    device = choose_device(arguments.device)
    ranks = arguments.ranks or int(os.environ.get("WORLD_SIZE", "1"))
    jobs = _jobs(arguments, ranks, device == "cuda")
    if arguments.ranks:
        results = _launch(jobs, ranks, device, arguments.repeats, arguments.transport)
    else:
        with Cluster(device, arguments.repeats) as cluster:
            results = _measure(jobs, arguments.transport, cluster)
        if cluster.rank != 0:
            return 0
    document = json.dumps(results.to_json(), indent=2)
    print(document if arguments.json == "-" else results.table())
    if arguments.json not in (None, "-"):
        Path(arguments.json).write_text(document + "\n")
    for table, reason in results.failed.items():
        print(f"hybrid-ep bench: the table '{table}' is missing, as {reason}.", file=sys.stderr)
    return int(bool(results.failed))


def measure_group(cluster: Cluster, transport: str) -> Results:
    """Collective. The tables with peers and of balancing or, for a rank alone, the standard set."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    runs = [["--tables=peers"], ["--spare-experts=2", "--skew=1"]] if cluster.ranks > 1 else [[]]
    on_gpu = cluster.device.type == "cuda"
    jobs = [job for run in runs for job in _jobs(parser.parse_args(run), cluster.ranks, on_gpu)]
    return _measure(jobs, transport, cluster)


def _launch(
    jobs: list[Job], ranks: int, device: str, repeats: int, transport: str | None
) -> Results:
    """Each table gets new processes, so that one that fails does not lose the others."""
    parts, failed = [], {}
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for table in dict.fromkeys(job.table for job in jobs):
            work = partial(_measure, [job for job in jobs if job.table == table], transport)
            size = ranks if table in (None, *_GROUP_TABLES) else 1
            try:
                parts.append(launch(work, size, device, repeats))
            except HybridEPError as error:
                failed[table or "workload"] = str(error)
            except KeyboardInterrupt:
                failed[table or "workload"] = "the run was interrupted there"
                break
    finally:
        signal.signal(signal.SIGTERM, handler)
    if not parts:
        raise HybridEPError(f"nothing was measured, as {next(iter(failed.values()))}.")
    return replace(parts[0], sections=[s for part in parts for s in part.sections], failed=failed)


@torch.no_grad()
def _measure(jobs: list[Job], transport: str | None, cluster: Cluster) -> Results:
    cluster.transport = transport
    results = Results(cluster.describe())
    for measure, workload, table in jobs:
        workload = replace(workload, num_sms=cluster.limit_sms(workload.num_sms))
        if cluster.rank == 0:
            print(f"running {f'{table}: ' * bool(table)}{workload.title()}", file=sys.stderr)
        if not results.sections and (measure is compare or table in ("peers", "alone")):
            results.start_up_seconds = time_start_up(workload, cluster)
        results.sections.append(section := measure(workload, cluster))
        section.table = table
    return results


def _jobs(arguments: argparse.Namespace, ranks: int, on_gpu: bool) -> list[Job]:
    if arguments.share_of and ranks > 1:
        raise ValueError("--share-of plays a whole group in one process; run it as one rank.")
    if arguments.share_of and arguments.suspend:
        raise ValueError("--suspend needs real ranks, so it does not go with --share-of.")
    if arguments.survey and (ranks > 1 or arguments.share_of or arguments.suspend):
        raise ValueError("--survey is for one rank, with no --share-of or --suspend.")
    if arguments.tables and (arguments.survey or arguments.suspend):
        raise ValueError("--tables does not go with --survey or --suspend.")
    if arguments.layer is not None and not arguments.routing:
        raise ValueError("--layer picks a layer of --routing FILE, which is not given.")
    _check_balancing(arguments, ranks)
    chosen = {name: value for name in _SHAPE_OPTIONS if (value := getattr(arguments, name))}
    tokens, hidden = (4096, 7168) if on_gpu else (256, 512)
    dtype, experts = _TYPES[arguments.dtype], round_up(32, ranks)
    usual = Workload(tokens, hidden, experts, 8, dtype, arguments.pad_multiple, skew=arguments.skew)
    if arguments.routing:
        recording = Recording.load(arguments.routing, arguments.layer or 0)
        usual = replace(usual, recording=recording, top_k=recording.ids.shape[2])

    def shaped(workload: Workload, group: int, experts: int) -> Workload:
        """The command line's sizes come first, then the recording's."""
        if workload.recording:
            experts = round_up(int(workload.recording.ids.max()) + 1, group)
        workload = replace(replace(workload, experts=experts), **chosen)
        workload.check(group)
        return workload

    is_one = chosen or arguments.share_of or arguments.suspend or arguments.spare_experts
    if arguments.tables or (arguments.ranks and not (is_one or arguments.survey)):
        return _tables(arguments, ranks, usual, shaped)
    share_of = arguments.share_of
    experts = _LOCAL_EXPERTS * share_of if share_of else experts
    workload = shaped(replace(usual, share_of=share_of), share_of or ranks, experts)
    if arguments.spare_experts:
        workload = replace(
            workload,
            spare_experts=arguments.spare_experts,
            min_replica_rows=arguments.min_replica_rows or 0,
            inner=arguments.inner or (2048 if on_gpu else 64),
        )
        return [Job(time_balanced_shares if share_of else time_balancing, workload)]
    if is_one or usual.recording or not on_gpu:
        if arguments.survey:
            return [Job(time_passes, workload)]
        if arguments.suspend:
            return [Job(time_suspension, workload)]
        return [Job(time_share if share_of else compare, workload)]
    return _survey(usual) if arguments.survey else _standard(usual, ranks)


def _check_balancing(arguments: argparse.Namespace, ranks: int) -> None:
    if not arguments.spare_experts:
        if arguments.inner or arguments.min_replica_rows:
            raise ValueError("--inner and --min-replica-rows go with --spare-experts.")
    elif arguments.tables or arguments.survey or arguments.suspend:
        raise ValueError("--spare-experts does not go with --tables, --survey or --suspend.")
    elif ranks == 1 and not arguments.share_of:
        raise ValueError("--spare-experts needs a group: give --ranks or --share-of.")
    elif arguments.share_of and torch.__version__ < "2.10":
        raise ValueError("A balanced layer needs the grouped GEMM of torch 2.10 or later.")


def _tables(
    arguments: argparse.Namespace,
    ranks: int,
    usual: Workload,
    shaped: Callable[[Workload, int, int], Workload],
) -> list[Job]:
    names = arguments.tables or [name for name in TABLES if name != "peers" or ranks > 1]
    if "peers" in names and ranks == 1:
        raise ValueError("The table 'peers' needs two ranks or more: give --ranks.")
    if ranks > 1 and not arguments.ranks and set(names) - set(_GROUP_TABLES):
        raise ValueError("Under torchrun, --tables can be peers and fixed. For all, give --ranks.")
    plain, jobs = partial(compare, extras=False), []
    if set(_GROUP_TABLES) & set(names):
        group = shaped(usual, ranks, _LOCAL_EXPERTS * ranks)
        small = replace(group, tokens=min(128, group.tokens))
        few = replace(group, tokens=8, num_sms=group.num_sms or _FEW_SMS, skew=0, recording=None)
        jobs += [Job(plain, group, "peers"), Job(partial(plain, graph=True), small, "peers")]
        jobs.append(Job(time_fixed_costs, few, "fixed"))
    if {"link", "gemms"} & set(names):
        size = arguments.share_of or (ranks if ranks > 1 else 8)
        share = shaped(replace(usual, share_of=size), size, _LOCAL_EXPERTS * size)
        jobs.append(Job(time_scale_model, replace(share, num_sms=None), "link"))
        share = replace(share, num_sms=share.num_sms or _FEW_SMS)
        jobs.append(Job(time_beside_gemms, share, "gemms"))
    if "alone" in names:
        jobs.append(Job(compare, alone := shaped(usual, 1, 32), "alone"))
        if alone.num_sms is None:
            jobs.append(Job(plain, replace(alone, num_sms=_FEW_SMS), "alone"))
        if alone == replace(usual, experts=32) and not usual.recording:
            jobs.append(Job(plain, _narrow(alone, 1), "alone"))
    return [job for job in jobs if job.table in names]


def _narrow(usual: Workload, ranks: int) -> Workload:
    """8192 x 2048 on a GPU."""
    tokens, hidden = 2 * usual.tokens, round_up(usual.hidden * 2 // 7, 16)
    return replace(usual, tokens=tokens, hidden=hidden, experts=round_up(16, ranks), top_k=2)


def _standard(usual: Workload, ranks: int) -> list[Job]:
    few = replace(usual, num_sms=_FEW_SMS)
    workloads = (usual, few, _narrow(usual, ranks), replace(usual, tokens=128))
    jobs = [Job(compare, workload) for workload in workloads]
    if ranks == 1:
        jobs += [Job(time_share, replace(one, experts=64, share_of=8)) for one in (usual, few)]
    return jobs


def _survey(usual: Workload) -> list[Job]:
    shapes = [Workload(*row, usual.dtype, usual.pad_multiple) for row in _SURVEYED]
    pairs = [(replace(shape, skew=usual.skew), replace(shape, skewed=True)) for shape in shapes]
    return [
        *(Job(time_passes, workload) for pair in pairs for workload in pair),
        Job(time_passes, replace(usual, tokens=10 * usual.tokens)),
        Job(time_overlap, replace(usual, num_sms=_FEW_SMS)),
    ]


def _table_names(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in TABLES]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(TABLES)}")
    return text.split(",")


def _exponent(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a finite number, 0 or more, not {text!r}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
