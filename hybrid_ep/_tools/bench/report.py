"""The benchmark's results, as a table and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from .workload import Workload


@dataclass
class Suspension:
    suspend_milliseconds: float
    resume_milliseconds: float
    share_freed: float | None  # of `nbytes`, by the driver's count

    def line(self) -> str:
        times = (self.suspend_milliseconds, self.resume_milliseconds)
        line = "  suspend: {:.1f} ms, resume: {:.1f} ms, together {:.1f} ms.".format(
            *times, sum(times)
        )
        if self.share_freed is None:
            return line
        return f"{line} The driver gets back {self.share_freed:.1%} of buffer.nbytes."


@dataclass
class Overlap:
    gemm_speed: float  # as a share of its speed alone
    our_time: float  # as a multiple of our time alone

    def line(self, setting: str) -> str:
        return (
            f"  Beside a GEMM, {setting}: it runs at {self.gemm_speed:.0%} of its speed, and we "
            f"take {self.our_time:.2f} times as long."
        )


@dataclass
class Section:
    workload: Workload
    times: dict[str, dict[str, float]] = field(default_factory=dict)  # contender, step: us
    forms: dict[str, float] = field(default_factory=dict)  # our other forms: us
    added: dict[str, float] = field(default_factory=dict)  # by our DeepEP layer, as a fraction
    skipped: dict[str, str] = field(default_factory=dict)  # contender: why
    of_copy: dict[str, float] = field(default_factory=dict)  # step: share of the copy's bandwidth
    overlaps: dict[str, Overlap] = field(default_factory=dict)  # by setting
    suspension: Suspension | None = None
    buffer_bytes: int = 0
    nodes: int = 1
    copy_microseconds: float | None = None
    copy_gigabytes_per_second: float | None = None

    def set_copy(self, nbytes: int, microseconds: float) -> None:
        self.copy_microseconds = microseconds
        self.copy_gigabytes_per_second = nbytes / microseconds / 1e3

    def lines(self) -> list[str]:
        lines = self._table() if self.times else []
        lines += [self.suspension.line()] if self.suspension else []
        lines += [overlap.line(setting) for setting, overlap in self.overlaps.items()]
        nodes = f" The ranks form {self.nodes} nodes." if self.nodes > 1 else ""
        return [
            self.workload.title(),
            *lines,
            f"  buffer.nbytes: {self.buffer_bytes / 1e6:,.1f} MB.{nodes}",
        ]

    def _table(self) -> list[str]:
        steps = list(next(iter(self.times.values())))
        slowest = max(max(times.values()) for times in self.times.values())
        widths = [max(len(step), len(f"{slowest:,.1f}"), 8) + 3 for step in steps]

        def row(name: str, cells: list[str]) -> str:
            return f"  {name:20}" + "".join(map(str.rjust, cells, widths))

        lines = [row("", steps)]
        for name, times in self.times.items():
            lines.append(row(name, [f"{times[step]:,.1f}" for step in steps]))
        if self.of_copy:
            lines.append(row("of a copy's speed", [f"{self.of_copy[step]:.0%}" for step in steps]))
        lines += [f"  {name:20}   ({reason})" for name, reason in self.skipped.items()]
        lines += [
            f"  {name}: {share:+.1%} on hybrid-ep's dispatch and combine."
            for name, share in self.added.items()
        ]
        lines += [f"  hybrid-ep, {form}: {time:,.1f} us." for form, time in self.forms.items()]
        if self.copy_microseconds is not None:
            lines.append(
                f"  A local copy of as many bytes: {self.copy_microseconds:,.1f} us, "
                f"{self.copy_gigabytes_per_second:,.0f} GB/s read plus written."
            )
        return lines

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["workload"]["dtype"] = str(self.workload.dtype)
        fields["microseconds"] = fields.pop("times")
        return {"title": self.workload.title(), **fields}


@dataclass
class Results:
    system: dict[str, Any]
    start_up_seconds: float | None = None
    sections: list[Section] = field(default_factory=list)

    def table(self) -> str:
        system = self.system
        lines = [
            f"hybrid-ep {system['hybrid_ep']}, torch {system['torch']}, {system['device']}, "
            f"{system['ranks']} rank{'s' * (system['ranks'] > 1)}. Results checked.",
            "Median microseconds, on the slowest rank. 'dispatch' includes planning.",
        ]
        if system["device"] == "CPU":
            lines.append("The CPU back end is for debugging: these times say nothing of a GPU.")
        if system["ranks_share_a_card"]:
            lines.append("Ranks share a card and take turns: these times say nothing of speed.")
        for section in self.sections:
            lines += ["", *section.lines()]
        if self.start_up_seconds is not None:
            lines += ["", f"Construction and first call: {self.start_up_seconds:.3f} s."]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return {
            **self.system,
            "start_up_seconds": self.start_up_seconds,
            "workloads": [section.to_json() for section in self.sections],
        }
