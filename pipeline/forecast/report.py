"""Prints, saves and plots a forecast."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.forecast.curves import ALL, Curves, Stage
from serving.spec_decode.cost_model import CostModel, Work

FORMAT = 1
MIN_TABLE_WIDTH = 110


def build_report(curves: Curves, costs: Mapping[str, CostModel], rows: int) -> dict[str, Any]:
    kinds = {}
    for name, count in curves.requests.most_common():
        stages = sorted(curves.by_kind[name].items())
        points = [_point(end, stage) for end, stage in stages if stage.full.passes]
        if points:
            kinds[name] = {"requests": count, "curve": points}
    if len(kinds) == 2:  # one kind, which is all of it
        del kinds[next(name for name in kinds if name != ALL)]
    row_costs = {
        name: {n: round(each.seconds(Work(n)) / each.seconds(Work(1)), 2) for n in (1, 2, 4, 8, 16)}
        for name, each in costs.items()
    }
    return {"format": FORMAT, "max_rows": rows, "row_costs": row_costs, "kinds": kinds}


def print_report(report: dict[str, Any]) -> None:
    """Show all the traffic stage by stage, and then each kind over the log's second half."""
    names = list(report["row_costs"])
    columns = ["requests", "tokens a pass", "rows", *(f"speed-up on {name}" for name in names)]
    console = Console(width=max(Console().width, MIN_TABLE_WIDTH))

    def add_row(table: Table, label: str, requests: object, point: dict[str, Any]) -> None:
        figures = [f"{point['tokens_per_pass']:.2f}", f"{point['rows']:.1f}"]
        figures += [f"{point['speed_up'][name]:.2f}x" for name in names]
        table.add_row(*map(Text, [label, str(requests), *figures]))

    by_stage = Table("", *columns, box=box.SIMPLE_HEAD)
    start = 1
    for point in report["kinds"][ALL]["curve"]:
        add_row(by_stage, ALL if start == 1 else "", f"{start}-{point['seen']}", point)
        start = point["seen"] + 1
    console.print(by_stage)
    if len(report["kinds"]) > 1:
        by_kind = Table("at the log's end", *columns, box=box.SIMPLE_HEAD)
        for name, kind in report["kinds"].items():
            if name != ALL:
                add_row(by_kind, name, kind["requests"], kind["curve"][-1])
        console.print(by_kind)
    print(
        f"Tokens a pass are those of method=suffix with up to {report['max_rows']} rows, on a new"
        " home. The token table and a trained drafter add to them.\nSpeed-ups are of one client's"
        " decoding, with only the rows that pay. They assume that drafting takes no time, and:"
    )
    for name, curve in report["row_costs"].items():
        print(f"  on {name}, " + ", ".join(f"{n} rows cost {c}" for n, c in curve.items() if n > 1))


def save_report(report: dict[str, Any], out: Path) -> Path:
    """Write the JSON to `out`, and return the path of the plot beside it."""
    from matplotlib.figure import Figure  # slow to import

    out.write_text(json.dumps(report, indent=2) + "\n")
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    for name, kind in report["kinds"].items():
        seen = [point["seen"] for point in kind["curve"]]
        tokens = [point["tokens_per_pass"] for point in kind["curve"]]
        style: dict[str, Any] = {"color": "black", "linewidth": 2.5} if name == ALL else {}
        axes.plot(seen, tokens, marker="o", label=name.replace("$", r"\$"), **style)  # not TeX
    axes.set(xscale="log", xlabel="Requests seen", ylabel="Tokens a pass", ylim=(1, None))
    axes.legend()
    figure.savefig(out.with_suffix(".png"), dpi=120)
    return out.with_suffix(".png")


def _point(seen: int, stage: Stage) -> dict[str, Any]:
    full = stage.full
    return {
        "seen": seen,
        "tokens_per_pass": round(full.tokens / full.passes, 3),
        "rows": round(full.rows / full.passes, 2),
        "speed_up": {name: round(each.tokens / each.time, 3) for name, each in stage.tuned.items()},
    }
