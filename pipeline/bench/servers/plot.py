"""A benchmark's picture: each contestant's speed, and how the head learned."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def plot(report: dict[str, Any], path: Path) -> None:
    panels = len(report["cells"]) + 1
    rows = -(-panels // 2)
    figure = Figure(figsize=(11, 3.2 * rows), layout="constrained")
    *speeds, gate = (figure.add_subplot(rows, 2, i + 1) for i in range(panels))
    for axes, cell in zip(speeds, report["cells"], strict=True):
        _speeds(axes, cell)
    _gate(gate, report["status"]["trainer"].get("candidates", []))
    figure.savefig(path, dpi=120)


def _speeds(axes: Axes, cell: dict[str, Any]) -> None:
    gains = {name: row["speed_up"] for name, row in cell["contestants"].items()}
    bars = axes.barh(
        [name.replace("$", r"\$") for name in gains],
        [gain["ratio"] for gain in gains.values()],
        xerr=[
            [abs(gain[end] - gain["ratio"]) for gain in gains.values()] for end in ("low", "high")
        ],
        color=["tab:blue" if name == "learned" else "silver" for name in gains],
    )
    axes.bar_label(bars, [f"{gain['ratio']:.2f}x" for gain in gains.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_title(f"{cell['clients']} at a time, temperature {cell['temperature']:g}")
    axes.set_xlabel("decoding speed on unseen requests, against plain")


def _gate(axes: Axes, candidates: list[dict[str, Any]]) -> None:
    for label, style, colour, shown in (
        ("candidate", "o-", "silver", candidates),
        ("promoted", "o", "tab:blue", [gated for gated in candidates if gated["version"]]),
    ):
        scores = [gated["candidate_tokens_per_pass"] for gated in shown]
        axes.plot([gated["step"] for gated in shown], scores, style, color=colour, label=label)
    axes.set(title="The head alone, on held-out traces", xlabel="training step")
    axes.set_ylabel("tokens per pass")
    axes.legend(loc="lower right")
