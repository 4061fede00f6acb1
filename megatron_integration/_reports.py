"""Every so many training steps, one summary of all the job's reports, for its log and writers."""

import functools
import socket
import struct
import weakref
from collections import Counter
from statistics import fmean
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ._buffers import every_buffer, unwrapped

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


_LINE = struct.Struct("3q4d64p")


def report_every(steps: int, training: ModuleType) -> None:
    """`training` is Megatron's module with `train_step`. 0 is never."""
    if not isinstance(training.train_step, _ReportingStep):
        vars(training)["train_step"] = _ReportingStep(training)
    training.train_step.every = steps


class _ReportingStep:
    def __init__(self, training: ModuleType) -> None:
        functools.update_wrapper(self, training.train_step)
        self.every = 0
        self._training, self._train_step = training, training.train_step
        # Ranks must agree on the count. A restart brings a new group, and so begins it again.
        self._steps = weakref.WeakKeyDictionary[Any, int]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._train_step(*args, **kwargs)
        job = dist.group.WORLD
        self._steps[job] = steps = self._steps.get(job, 0) + 1
        if self.every and steps >= self.every:
            self._steps[job] = 0
            if lines := _gather(_own_line(steps)):
                self._log(lines, steps, kwargs.get("iteration"))
        return result

    def _log(self, lines: dict[int, Line], steps: int, iteration: int | None) -> None:
        print(describe(lines, steps), flush=True)
        step = None if iteration is None else iteration + 1
        numbers = {f"hybrid-ep/{name}": value for name, value in measure(lines).items()}
        if tensorboard := self._training.get_tensorboard_writer():
            for name, value in numbers.items():
                tensorboard.add_scalar(name, value, step)
        if wandb := self._training.get_wandb_writer():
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
        "rows_dropped": sum(line.dropped for line in ranks),
        "slow_ranks": sum(line.lateness > 0 for line in ranks),
        "groups": causes.total(),
        "groups_waiting_for_routing": causes["routing"],
        "groups_waiting_for_machines": causes["machine"],
    }


def describe(lines: dict[int, Line], steps: int) -> str:
    text = (
        "hybrid-ep over {steps} steps, in {groups} group(s): in a step, a rank waited "
        "{wait_ms_mean:,.1f} ms (at most {wait_ms_max:,.1f}) and moved rows for "
        "{transfer_ms_mean:,.1f} ms. Imbalance {imbalance_mean:.2f} (at most "
        "{imbalance_max:.2f}). {rows_dropped:,} rows dropped."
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
    return "\n".join([text, *(found or ["  No rank keeps the others waiting."])])


def _host(line: Line) -> str:
    return line.host.decode(errors="replace")


def _worst(seconds: dict[str, float]) -> str:
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    worst = [f"{name}, {1e3 * seconds[name]:,.1f} ms" for name in names[:_WORST]]
    return "; ".join(worst + [f"and {len(names) - _WORST:,} more"] * (len(names) > _WORST))
