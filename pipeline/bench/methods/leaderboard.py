"""The ranking of methods as a table and a JSON file, and the config that it points to."""

import json
import shlex
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from conf.schema import Config
from datastore.files import write_atomically
from pipeline.bench.servers.report import FORMAT, spread

HEADINGS = ("method", "tokens a pass", "rows", "estimate", "x plain", "x auto", "MB", "training")


def winner(rows: dict[str, dict[str, Any]]) -> str:
    """The default, unless another has beaten it beyond the noise."""
    better = [name for name, row in rows.items() if row.get("against_auto", {}).get("low", 0) > 1]
    return max(better, key=lambda name: rows[name]["against_auto"]["ratio"], default="auto")


def publish_leaderboard(
    config: Config, presets: dict[str, Config], rows: dict[str, Any], backend: str, out: Path
) -> None:
    def speed(name: str) -> tuple[bool, float]:
        return (timed := "speed_up" in rows[name]), (
            rows[name]["speed_up"]["ratio"] if timed else rows[name]["estimate"]
        )

    rows = {name: rows[name] for name in sorted(rows, key=speed, reverse=True)}
    draft = presets[best := winner(rows)].draft
    settings = [f"model={config.model}", f"method={best}"]
    settings += [f"draft.model={draft.model}"] * bool(draft.model)
    settings += [f"draft.corpus={','.join(config.draft.corpus) or 'REPLIES'}"] * draft.needs_corpus
    report = {"format": FORMAT, "backend": backend, "use": settings, "methods": rows}
    write_atomically(out, json.dumps(report, indent=2).encode())
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD)
    for name, row in rows.items():
        timed = "speed_up" in row
        table.add_row(
            name,
            f"{row['tokens_per_pass']:.2f}",
            f"{row['rows_per_pass']:.1f}",
            f"~{row['estimate']:.2f}",
            spread(row["speed_up"]) if timed else "",
            spread(row["against_auto"]) if timed and name != "auto" else "",
            f"{row['bytes'] / 1e6:.0f}",
            f"{row['train_seconds']:g} s{', declined' * row['declined']}"
            * bool(row["train_seconds"]),
        )
    Console(width=max(Console().width, 120)).print(table)
    print("~ is the speed-up over plain decoding, estimated from the cost curve.")
    print("The best were then timed side by side, on other requests: 95% intervals.")
    print(f"Wrote {out}. Use: draftloop serve {shlex.join(settings)}")
