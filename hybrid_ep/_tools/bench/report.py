"""The benchmark's results, as a table and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .workload import Workload

TABLES = {
    "peers": "With peers",
    "fixed": "Fixed costs",
    "link": "On a real link, at one eighth of the scale",
    "gemms": "Beside GEMMs",
    "alone": "One rank alone",
}


@dataclass
class Suspension:
    suspend_milliseconds: float
    resume_milliseconds: float
    share_freed: float | None  # of `nbytes`, by the driver's count

    def line(self) -> str:
        times = (self.suspend_milliseconds, self.resume_milliseconds)
        line = "suspend: {:.1f} ms, resume: {:.1f} ms, together {:.1f} ms.".format(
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
            f"Beside a GEMM, {setting}: it runs at {self.gemm_speed:.0%} of its speed, and we "
            f"take {self.our_time:.2f} times as long."
        )


@dataclass
class Section:
    """A table. Its rows are contenders or settings, and its columns are steps."""

    workload: Workload
    times: dict[str, dict[str, float]] = field(default_factory=dict)  # row, step: us
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # row, column: not a time
    floor: dict[str, float] = field(default_factory=dict)  # step: us of our bytes at a copy's speed
    forms: dict[str, float] = field(default_factory=dict)  # our other forms: us
    added: dict[str, float] = field(default_factory=dict)  # by our DeepEP layer, as a fraction
    skipped: dict[str, str] = field(default_factory=dict)  # contender: why
    of_copy: dict[str, float] = field(default_factory=dict)  # step: share of the copy's bandwidth
    overlaps: dict[str, Overlap] = field(default_factory=dict)  # by setting
    notes: list[str] = field(default_factory=list)
    suspension: Suspension | None = None
    buffer_bytes: int = 0
    nodes: int = 1
    imbalance: float | None = None  # the busiest rank's rows over the mean
    copy_microseconds: float | None = None
    copy_gigabytes_per_second: float | None = None
    table: str | None = None  # the one of `--tables` that this is part of
    title: str = field(init=False)

    def __post_init__(self) -> None:
        self.title = self.workload.title()

    def set_copy(self, nbytes: int, microseconds: float) -> None:
        self.copy_microseconds = microseconds
        self.copy_gigabytes_per_second = nbytes / microseconds / 1e3

    def lines(self) -> list[str]:
        rows = cells(self.to_json()) if self.times else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "   ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])]).rstrip()
            for name, *values in rows
        ]
        lines += [f"{name}: {reason}." for name, reason in self.skipped.items()]
        lines += [
            f"{name}: {share:+.1%} on hybrid-ep's dispatch and combine."
            for name, share in self.added.items()
        ]
        lines += [f"hybrid-ep, {form}: {time:,.1f} us." for form, time in self.forms.items()]
        if self.copy_microseconds is not None:
            copy = f" of as many bytes: {self.copy_microseconds:,.1f} us," * (not self.floor) or ":"
            speed = f"{self.copy_gigabytes_per_second:,.0f} GB/s read plus written"
            lines.append(f"A local copy{copy} {speed}.")
        lines += [self.suspension.line()] if self.suspension else []
        lines += [overlap.line(setting) for setting, overlap in self.overlaps.items()]
        lines += self.notes
        if self.imbalance:
            lines.append(f"The busiest rank has {self.imbalance:.2f} times the mean of the rows.")
        if self.buffer_bytes:
            nodes = f" The ranks form {self.nodes} nodes." if self.nodes > 1 else ""
            lines.append(f"buffer.nbytes: {self.buffer_bytes / 1e6:,.1f} MB.{nodes}")
        heading = f"{TABLES[self.table]}: " if self.table else ""
        return [heading + self.title, *(f"  {line}" for line in lines)]

    def to_json(self) -> dict[str, Any]:
        recording = self.workload.recording
        fields = asdict(self)
        fields["workload"] |= {
            "dtype": str(self.workload.dtype),
            "recording": recording and recording.name,
        }
        fields["microseconds"] = fields.pop("times")
        return {"title": self.title, **fields}


def cells(section: dict[str, Any]) -> list[list[str]]:
    """The text of a section's table, from its JSON. The first row is the header."""
    rows = {
        name: {step: f"{time:,.1f}" for step, time in times.items()}
        for name, times in section["microseconds"].items()
    }
    for name, figures in section["figures"].items():
        rows[name] |= {column: _format(figure) for column, figure in figures.items()}
    if floor := section["floor"]:
        rows["our bytes at a copy's speed"] = {step: f"{floor[step]:,.1f}" for step in floor}
    if shares := section["of_copy"]:
        rows["of a copy's speed"] = {step: f"{shares[step]:.0%}" for step in shares}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    body = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return [["", *columns], *body]


def _format(figure: float) -> str:
    return f"{figure:,.0f}" if isinstance(figure, int) or figure >= 10 else f"{figure:.2f}"


@dataclass
class Results:
    system: dict[str, Any]
    start_up_seconds: float | None = None
    sections: list[Section] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # table: why

    def table(self) -> str:
        system = self.system
        lines = [
            f"hybrid-ep {system['hybrid_ep']}, torch {system['torch']}, {system['device']}, "
            f"{system['ranks']} rank{'s' * (system['ranks'] > 1)}. Results checked.",
            "Median microseconds, on the slowest rank. 'dispatch' includes planning.",
        ]
        if system["device"] == "CPU":
            lines.append("The CPU back end is for debugging: these times say nothing of a GPU.")
        if system["mps"]:
            lines.append(
                "Ranks share a GPU, all at once under MPS: these times show launches, barriers, "
                "the host and the bytes moved, and nothing of NVLink."
            )
        elif system["ranks_share_a_card"]:
            lines.append("Ranks share a GPU and take turns: these times say nothing of speed.")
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
            "failed": self.failed,
        }
