"""A benchmark's results as a table, a JSON file and a plot."""

import json
import os
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conf.errors import UserError
from datastore.files import write_atomically

FORMAT = 1


def report_path(name: str, inputs: list[Path]) -> Path:
    """Checked before the run, so that its results have somewhere to go."""
    path = Path(name).expanduser().resolve()
    if path.is_dir() or path.suffix == ".png" or path in inputs:
        raise UserError(f"out={name} must name a JSON file that is not an input")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UserError(f"out={name}: {path.parent} is not a folder that can be written")
    return path


def publish(report: dict[str, Any], out: Path) -> None:
    write_atomically(out, json.dumps({"format": FORMAT, **report}, indent=2).encode())
    contestants = report["contestants"]
    Console(width=max(Console().width, 110)).print(_table(contestants))
    _plot(report, out.with_suffix(".png"))
    plain = contestants["plain"]
    print(f"Replies that loop: {plain['looping']} of {plain['requests']}.")
    print(f"Wrote {out} and {out.with_suffix('.png')}")
    for name, row in contestants.items():
        if row["ours"] and row["same_text"] != row["requests"]:
            raise UserError(f"the text of {name!r} differed from plain decoding's, which is a bug")
    print(f"The text was identical to plain decoding's in all {plain['requests']} replies.")


def _table(contestants: dict[str, dict[str, Any]]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for title in (
        "tokens/pass",
        "rows/pass",
        "tokens/s",
        "x plain (95%)",
        "first token",
        "same text",
    ):
        table.add_column(title, justify="right")
    for name, row in contestants.items():
        low, high = row["speed_up_interval"]
        table.add_row(
            Text(name),
            *(
                f"{row[key]:.2f}" if row[key] else ""
                for key in ("tokens_per_pass", "rows_per_pass")
            ),
            f"{row['tokens_per_second']:.1f}",
            f"{row['speed_up']:.2f} ({low:.2f}-{high:.2f})",
            f"{row['first_token_seconds']:.2f} s",
            f"{row['same_text']}/{row['requests']}",
        )
    return table


def _plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    speed, gate = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    rows = report["contestants"]
    bars = speed.barh(
        [name.replace("$", r"\$") for name in rows],
        [row["tokens_per_second"] for row in rows.values()],
        color=["tab:blue" if name == "learned" else "silver" for name in rows],
    )
    speed.bar_label(bars, [f"{row['speed_up']:.2f}x" for row in rows.values()], padding=3)
    speed.invert_yaxis()
    speed.margins(x=0.15)
    speed.set(title="Decoding unseen requests", xlabel="tokens per second")

    candidates = report["status"]["trainer"].get("candidates", [])
    points = [(gated["step"], gated["candidate_tokens_per_pass"]) for gated in candidates]
    gate.plot(
        [x for x, _ in points], [y for _, y in points], "o-", color="silver", label="candidate"
    )
    won = [point for point, gated in zip(points, candidates, strict=True) if gated["version"]]
    gate.plot([x for x, _ in won], [y for _, y in won], "o", color="tab:blue", label="promoted")
    gate.set(title="The head alone, on held-out traces", xlabel="training step")
    gate.set_ylabel("tokens per pass")
    gate.legend(loc="lower right")
    figure.savefig(path, dpi=120)
