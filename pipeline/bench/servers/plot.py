"""A benchmark's plot: each contestant's speed, and how the drafters learned."""

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pipeline.bench.servers.figures import CellFigures, Report

COLUMNS = 2


def plot(report: Report, path: Path) -> None:
    panels = len(report["cells"]) + 1
    rows = math.ceil(panels / COLUMNS)
    figure = Figure(figsize=(11, 3.2 * rows), layout="constrained")
    for panel, cell in enumerate(report["cells"], 1):
        _plot_speed_ups(figure.add_subplot(rows, COLUMNS, panel), cell)
    candidates = report["status"]["trainer"].get("candidates", [])
    _plot_candidates(figure.add_subplot(rows, COLUMNS, panels), candidates)
    figure.savefig(path, dpi=120)


def _plot_speed_ups(axes: Axes, cell: CellFigures) -> None:
    names = list(cell["contestants"])
    gains = [figures["speed_up"] for figures in cell["contestants"].values()]
    below = [abs(gain["low"] - gain["ratio"]) for gain in gains]
    above = [abs(gain["high"] - gain["ratio"]) for gain in gains]
    bars = axes.barh(
        [name.replace("$", r"\$") for name in names],  # matplotlib would read TeX
        [gain["ratio"] for gain in gains],
        xerr=[below, above],
        color=["tab:blue" if name == "learned" else "silver" for name in names],
    )
    axes.bar_label(bars, [f"{gain['ratio']:.2f}x" for gain in gains], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_title(f"{cell['clients']} at a time, temperature {cell['temperature']:g}")
    axes.set_xlabel("decoding speed on unseen requests, against plain")


def _plot_candidates(axes: Axes, candidates: list[dict[str, Any]]) -> None:
    """Plot the gate's score for each candidate drafter, and mark those that it promoted."""
    promoted = [candidate for candidate in candidates if candidate["version"]]
    for label, style, colour, shown in (
        ("candidate", "o", "silver", candidates),
        ("promoted", "o", "tab:blue", promoted),
    ):
        steps = [candidate["step"] for candidate in shown]
        scores = [candidate["candidate_speed_up"] for candidate in shown]
        axes.plot(steps, scores, style, color=colour, label=label)
    axes.set(title="The gate's estimate, on held-out traces", xlabel="training step")
    axes.set_ylabel("speed against plain")
    axes.legend(loc="lower right")
