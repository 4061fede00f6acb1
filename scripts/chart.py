"""Draws the README's chart from the benchmark's results.

hybrid-ep bench --json docs/h100.json && python scripts/chart.py docs/h100.json docs/h100.svg
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "hybrid-ep"
PEERS = {
    "Transformer Engine": "Transformer Engine (local only)",
    "DeepEP Hybrid-EP": "NVIDIA's Hybrid-EP",
    "all-to-all": "all-to-all",
}
# Hybrid-EP's dispatch and combine on an H100, from another run. docs/performance.md has its method.
ELSEWHERE = {
    "4096 x 7168, 32 experts, top-8": (382, 316),
    "4096 x 7168, 32 experts, top-8, within 16 SMs": (715, 758),
    "8192 x 2048, 16 experts, top-2": (243, 200),
}
COLOURS = {True: ("#0b62a4", "#7db3dc"), False: ("#666666", "#bbbbbb")}  # by whether it is ours


def bars_of(workload: dict[str, Any], on_h100: bool) -> dict[str, tuple[float, float]]:
    """Dispatch and combine, by label."""
    times, bars = workload["microseconds"], {}
    for name, label in {OURS: OURS, **PEERS}.items():
        if name in times:
            bars[label] = (times[name]["dispatch"], times[name]["combine"])
        elif name == "DeepEP Hybrid-EP" and on_h100 and workload["title"] in ELSEWHERE:
            bars[f"{label} (another run)"] = ELSEWHERE[workload["title"]]
    return bars


def draw(axes: Axes, title: str, bars: dict[str, tuple[float, float]]) -> None:
    for label, (dispatch, combine) in bars.items():
        dark, light = COLOURS[label == OURS]
        axes.barh(label, dispatch, color=dark)
        second = axes.barh(label, combine, left=dispatch, color=light)
        axes.bar_label(second, [f"{dispatch:,.0f} + {combine:,.0f}"], padding=4)
    axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.22 * max(map(sum, bars.values()))))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws a chart of `hybrid-ep bench --json`.")
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an SVG or PNG file")
    options = parser.parse_args()
    try:
        results = json.loads(options.results.read_bytes())
        on_h100 = "H100" in results["device"] and results["ranks"] == 1
        compared = [
            w for w in results["workloads"] if "all-to-all" in w["microseconds"] | w["skipped"]
        ]
        panels = {workload["title"]: bars_of(workload, on_h100) for workload in compared[:3]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.results} is not the JSON of `hybrid-ep bench`: {error!r}")
    if not panels:
        parser.error(f"{options.results} has no workload with peers")

    heights = [len(bars) for bars in panels.values()]
    figure = Figure((7.5, 0.5 + 0.27 * sum(heights) + 0.4 * len(panels)), layout="constrained")
    ranks = f"{results['ranks']} rank{'s' * (results['ranks'] > 1)}"
    figure.suptitle(f"Dispatch + combine in microseconds: {ranks}, {results['device']}")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, bars) in zip(column, panels.items(), strict=True):
        draw(axes, title, bars)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(options.chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
