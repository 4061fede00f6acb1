"""What the job's log gets: a line at start-up, and every so many steps a summary of all reports."""

import functools
import inspect
import socket
import struct
import sys
import weakref
from collections import Counter
from statistics import fmean
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import hybrid_ep

from . import _options
from ._buffers import every_buffer, unwrapped

MEGATRON_LM = "megatron.training.training"
BRIDGE = "megatron.bridge.training.train"
_WATCHED = weakref.WeakSet[ModuleType]()
_CAUSES = (None, "routing", "machine")
_WORST = 3  # of the groups, the ranks and the hosts


class Line(NamedTuple):
    """What one rank adds to the summary. Times are seconds a step."""

    group: int = -1  # its first job rank, or -1 on a rank with no MoE layer
    cause: int = 0  # in `_CAUSES`
    dropped: int = 0
    wait: float = 0
    transfer: float = 0
    lateness: float = 0  # 0 unless it is a slow rank
    imbalance: float = 1
    host: bytes = b""
    routing_imbalance: float = 1  # before balancing
    could_balance: bool = False  # it has no spare experts, but has peers in its node


_LINE = struct.Struct("3q4d64pd?")


def announce(buffer: hybrid_ep.Buffer, num_sms: int | None, min_replica_rows: int | None) -> None:
    """`num_sms` is what the buffer was asked for."""
    sms = "no SMs (CPU)"
    if buffer.device.type == "cuda":
        available = torch.cuda.get_device_properties(buffer.device).multi_processor_count
        default = available // 3 if buffer.num_nodes * buffer.ranks_per_node > 1 else available
        sms = f"at most {min(num_sms or default, available)} SMs"
    balance = ""
    if min_replica_rows is not None:
        balance = (
            f" A rank has {buffer.spare_experts} spare expert(s), each for at least "
            f"{min_replica_rows:,} rows."
        )
    print(
        f"hybrid-ep {hybrid_ep.__version__} moves the tokens: {buffer.num_nodes} node(s) x "
        f"{buffer.ranks_per_node} rank(s), transport {buffer.transport}, {sms}, "
        f"{buffer.nbytes / 1e6:,.1f} MB a rank.{balance}",
        flush=True,
    )


def watch_training_loops() -> None:
    """Those that have been imported. Importing Megatron-Bridge for a job without it is costly."""
    if not _options.current.report_every:
        return
    for name in (MEGATRON_LM, BRIDGE):
        training = sys.modules.get(name)
        if training and hasattr(training, "train_step") and training not in _WATCHED:
            _WATCHED.add(training)
            vars(training)["train_step"] = _ReportingStep(training)


class _ReportingStep:
    def __init__(self, training: ModuleType) -> None:
        functools.update_wrapper(self, training.train_step)
        self._training, self._train_step = training, training.train_step
        # Ranks must agree on the count. A restart brings a new group, and so begins it again.
        self._steps = weakref.WeakKeyDictionary[Any, int]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._train_step(*args, **kwargs)
        job = dist.group.WORLD
        self._steps[job] = steps = self._steps.get(job, 0) + 1
        if 0 < _options.current.report_every <= steps:
            self._steps[job] = 0
            if lines := _gather(_own_line(steps)):
                given = inspect.signature(self._train_step).bind(*args, **kwargs).arguments
                self._log(lines, steps, given | kwargs)
        return result

    def _log(self, lines: dict[int, Line], steps: int, arguments: dict[str, Any]) -> None:
        print(describe(lines, steps), flush=True)
        if state := arguments.get("global_state"):  # Megatron-Bridge's
            iteration = state.train_state.step
            tensorboard, wandb = state.tensorboard_logger, state.wandb_logger
        else:
            iteration, training = arguments.get("iteration"), self._training
            tensorboard, wandb = training.get_tensorboard_writer(), training.get_wandb_writer()
        step = None if iteration is None else iteration + 1
        numbers = {f"hybrid-ep/{name}": value for name, value in measure(lines).items()}
        if tensorboard:
            for name, value in numbers.items():
                tensorboard.add_scalar(name, value, step)
        if wandb:
            wandb.log(numbers, step)


def _own_line(steps: int) -> Line:
    """Collective. A rank with several buffers is described by the one whose group waits most."""
    lines, dropped = [(-1.0, Line())], 0
    for group, buffer in every_buffer():
        report = buffer.report()
        buffer.reset_stats()
        own, longest = report.stats[group.rank()], max(s.wait_seconds for s in report.stats)
        dropped += own.rows_dropped
        line = Line(
            group=dist.get_global_rank(unwrapped(group), 0),
            cause=_CAUSES.index(report.cause),
            wait=own.wait_seconds / steps,
            transfer=own.transfer_seconds / steps,
            lateness=(longest - own.wait_seconds) / steps * (group.rank() in report.slow_ranks),
            imbalance=report.imbalance,
            routing_imbalance=report.routing_imbalance,
            could_balance=not buffer.spare_experts and buffer.ranks_per_node > 1,
        )
        lines.append((longest, line))
    return max(lines)[1]._replace(dropped=dropped, host=socket.gethostname().encode())


def _gather(own: Line) -> dict[int, Line]:
    """Collective. The lines by job rank, on the last rank alone, which has Megatron's writers."""
    device = torch.cuda.current_device() if "nccl" in dist.get_backend() else "cpu"
    part = torch.tensor(list(_LINE.pack(*own)), dtype=torch.uint8, device=device)
    whole = part.new_empty(dist.get_world_size() * len(part))
    dist.all_gather_into_tensor(whole, part)
    if dist.get_rank() < dist.get_world_size() - 1:
        return {}
    lines = (Line(*fields) for fields in _LINE.iter_unpack(bytes(whole.tolist())))
    return {rank: line for rank, line in enumerate(lines) if line.group >= 0}


def measure(lines: dict[int, Line]) -> dict[str, float]:
    ranks = lines.values()
    causes = Counter(_CAUSES[line.cause] for line in {each.group: each for each in ranks}.values())
    return {
        "wait_ms_mean": 1e3 * fmean(line.wait for line in ranks),
        "wait_ms_max": 1e3 * max(line.wait for line in ranks),
        "transfer_ms_mean": 1e3 * fmean(line.transfer for line in ranks),
        "imbalance_mean": fmean(line.imbalance for line in ranks),
        "imbalance_max": max(line.imbalance for line in ranks),
        "routing_imbalance_mean": fmean(line.routing_imbalance for line in ranks),
        "routing_imbalance_max": max(line.routing_imbalance for line in ranks),
        "rows_dropped": sum(line.dropped for line in ranks),
        "slow_ranks": sum(line.lateness > 0 for line in ranks),
        "groups": causes.total(),
        "groups_waiting_for_routing": causes["routing"],
        "groups_waiting_for_machines": causes["machine"],
    }


def describe(lines: dict[int, Line], steps: int) -> str:
    before = ""
    if any(line.routing_imbalance > line.imbalance for line in lines.values()):
        before = ", from {routing_imbalance_mean:.2f} before balancing"
    text = (
        "hybrid-ep over {steps} steps, in {groups} group(s): in a step, a rank waited "
        "{wait_ms_mean:,.1f} ms (at most {wait_ms_max:,.1f}) and moved rows for "
        "{transfer_ms_mean:,.1f} ms. Imbalance {imbalance_mean:.2f} (at most "
        "{imbalance_max:.2f})" + before + ". {rows_dropped:,} rows dropped."
    ).format(steps=steps, **measure(lines))
    waiting: dict[int, list[Line]] = {}
    for line in lines.values():
        if line.cause:
            waiting.setdefault(line.group, []).append(line)
    groups = {
        f"that of job rank {first} ({_CAUSES[own[0].cause]}, imbalance {own[0].imbalance:.2f})": (
            fmean(line.wait for line in own)
        )
        for first, own in waiting.items()
    }
    slow = {rank: line for rank, line in lines.items() if line.lateness}
    ranks = {f"job rank {rank} on {_host(line)}": line.lateness for rank, line in slow.items()}
    # A host is not to blame for the rows that the router sends it.
    hosts: dict[str, float] = {}
    for line in slow.values():
        if _CAUSES[line.cause] == "machine":
            hosts[_host(line)] = hosts.get(_host(line), 0) + line.lateness
    lists = {"Groups that wait": groups, "Slow ranks": ranks, "Slow hosts": hosts}
    found = [f"  {title}: {_worst(seconds)}." for title, seconds in lists.items() if seconds]
    if any(line.could_balance and _CAUSES[line.cause] == "routing" for line in lines.values()):
        found.append(
            f"  Ranks wait for hot experts. Try --spare-experts {_options.USUAL_SPARE_EXPERTS}, "
            "which copies them to idle ranks."
        )
    return "\n".join([text, *(found or ["  No rank keeps the others waiting."])])


def _host(line: Line) -> str:
    return line.host.decode(errors="replace")


def _worst(seconds: dict[str, float]) -> str:
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    worst = [f"{name}, {1e3 * seconds[name]:,.1f} ms" for name in names[:_WORST]]
    return "; ".join(worst + [f"and {len(names) - _WORST:,} more"] * (len(names) > _WORST))
