"""Draws the README's chart from the benchmark's results, and fills in the manual's tables.

hybrid-ep bench --ranks 8 --json docs/h100.json
python scripts/chart.py docs/h100.json docs/h100.svg --page docs/performance.md
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hybrid_ep._tools.bench.compare import GRAPH
from hybrid_ep._tools.bench.report import cells

OURS = "hybrid-ep"
LABELS = {
    OURS: OURS,
    "DeepEP Hybrid-EP": "NVIDIA's Hybrid-EP",
    "Transformer Engine": "Transformer Engine (local only)",
    "all-to-all": "all-to-all",
}
COLOURS = {True: ("#0b62a4", "#7db3dc"), False: ("#666666", "#bbbbbb")}  # by whether it is ours
MOST_WORKLOADS = 3
MARKED_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

Json = dict[str, Any]
Bars = dict[str, list[float]]  # by label, the parts of each bar


def describe_ranks(results: Json, section: Json) -> str:
    if results["ranks"] == 1 or section["table"] == "alone":
        return "One rank alone"
    if not results["ranks_share_a_card"]:
        return f"{results['ranks']} ranks"
    sharing = "under MPS" if results["mps"] else "in turns"
    return f"{results['ranks']} ranks on one GPU {sharing}, so no NVLink"


def list_panels(results: Json) -> dict[str, Bars]:
    """In the order of the run, which starts with the group."""
    panels = {}
    compared = [s for s in results["workloads"] if "combine" in s["microseconds"].get(OURS, ())]
    for section in compared[:MOST_WORKLOADS]:
        title = f"{describe_ranks(results, section)}\n{section['title']}"
        found = section["microseconds"]
        times = {label: found[name] for name, label in LABELS.items() if name in found}
        if "dispatch" in times[OURS]:
            panels[title] = {label: [us["dispatch"], us["combine"]] for label, us in times.items()}
        if graphs := {label: [us[GRAPH]] for label, us in times.items() if GRAPH in us}:
            panels["The same with a static plan, in a CUDA graph"] = graphs
    return panels


def draw(axes: Axes, title: str, bars: Bars) -> None:
    for label, parts in bars.items():
        for index, part in enumerate(parts):
            colour = COLOURS[label == OURS][index]
            last = axes.barh(label, part, left=sum(parts[:index]), color=colour)
        axes.bar_label(last, [" + ".join(f"{part:,.0f}" for part in parts)], padding=4)
    axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.28 * max(map(sum, bars.values()))))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def write_table(results: Json, name: str) -> str:
    """The sections of one of the benchmark's tables, as one table in Markdown."""
    sections = [section for section in results["workloads"] if section["table"] == name]
    if not sections:
        raise ValueError(f"the page needs the table '{name}'")
    rows = []
    for section in sections:
        header, *body = cells(section)
        rows += [{"": f"**{section['title']}**"}] * (len(sections) > 1)
        rows += [dict(zip(header, row, strict=True)) for row in body]
    columns = max((list(row) for row in rows), key=len)
    lines = [columns, ["---", *["--:"] * (len(columns) - 1)]]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    first = sections[0]
    notes = [f"{first['title']}."] * (len(sections) == 1) + first["notes"]
    forms = "".join(f"| {form} | {time:,.1f} |\n" for form, time in first["forms"].items())
    more = f"| Our other forms of the first workload | |\n| --- | --: |\n{forms}\n" * bool(forms)
    return f"\n{table}\n{' '.join(notes)}\n\n{more}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws a chart of `hybrid-ep bench --json`.")
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an SVG or PNG file")
    parser.add_argument("--page", type=Path, help="a Markdown file whose marked tables to rewrite")
    options = parser.parse_args()
    try:
        results = json.loads(options.results.read_bytes())
        if not (panels := list_panels(results)):
            parser.error(f"{options.results} has no workload with peers")
        if options.page:
            page = options.page.read_text()
            page = MARKED_TABLE.sub(lambda m: m[1] + write_table(results, m[2]) + m[3], page)
            options.page.write_text(page)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.results} is not the JSON of `hybrid-ep bench`: {error!r}")

    heights = [len(bars) for bars in panels.values()]
    figure = Figure((7.5, 0.5 + 0.27 * sum(heights) + 0.55 * len(panels)), layout="constrained")
    figure.suptitle(f"Dispatch + combine in microseconds, in one run: {results['device']}")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, bars) in zip(column, panels.items(), strict=True):
        draw(axes, title, bars)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(options.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
