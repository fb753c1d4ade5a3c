"""The ranking of methods as a table and a JSON file, and the config that it recommends."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from rich import box
from rich.console import Console
from rich.table import Table

from conf.schema import Config
from pipeline.bench.methods.presets import DEFAULT_METHOD
from pipeline.bench.report_file import write_report
from pipeline.bench.stats import Interval, format_range

HEADINGS = ("method", "tokens a pass", "rows", "estimate", "x plain", "x auto", "MB", "training")


class MethodResult(TypedDict):
    """One method's entry in the report."""

    tokens_per_pass: float
    rows_per_pass: float
    estimate: float  # of its speed-up over plain decoding, from the cost curve
    replayed: bool  # those three are from a replay of recorded replies
    bytes: int  # that it holds beside the target
    train_seconds: float
    declined: bool  # the gate refused its trained drafter
    # Only the finalists are timed.
    speed_up: NotRequired[Interval]
    against_auto: NotRequired[Interval]


def winner(results: Mapping[str, MethodResult]) -> str:
    """Name the method to use: the default, unless another has beaten it beyond the noise."""
    leads = {
        name: result["against_auto"]["ratio"]
        for name, result in results.items()
        if "against_auto" in result and result["against_auto"]["low"] > 1
    }
    return max(leads, key=leads.__getitem__, default=DEFAULT_METHOD)


def publish_leaderboard(
    config: Config,
    presets: Mapping[str, Config],
    results: Mapping[str, MethodResult],
    *,
    backend: str,
    out: Path,
) -> None:
    """Write the report and print its table, the best method first."""
    ranked = dict(sorted(results.items(), key=lambda item: _sort_key(item[1]), reverse=True))
    best = winner(ranked)
    settings = _serve_settings(config, best, presets[best])
    write_report(out, {"backend": backend, "use": settings, "methods": ranked})
    table = Table(*HEADINGS, box=box.SIMPLE_HEAD)
    for name, result in ranked.items():
        table.add_row(*_table_row(name, result))
    Console(width=max(Console().width, 120)).print(table)
    print("~ is the speed-up over plain decoding, estimated from the cost curve.")
    print("The best were then timed side by side, on other requests: 95% intervals.")
    print(f"Wrote {out}. Use: draftloop serve {shlex.join(settings)}")


def _sort_key(result: MethodResult) -> tuple[bool, float]:
    """Put the finalists, by their measured speed, above the others, by their estimates."""
    if "speed_up" in result:
        return True, result["speed_up"]["ratio"]
    return False, result["estimate"]


def _serve_settings(config: Config, method: str, preset: Config) -> list[str]:
    settings = [f"model={config.model}", f"method={method}"]
    if preset.draft.model:
        settings.append(f"draft.model={preset.draft.model}")
    if preset.draft.needs_corpus:
        settings.append(f"draft.corpus={','.join(config.draft.corpus) or 'REPLIES'}")
    return settings


def _table_row(name: str, result: MethodResult) -> list[str]:
    against_plain = against_default = training = ""
    if "speed_up" in result:
        against_plain = format_range(result["speed_up"])
    if "against_auto" in result and name != DEFAULT_METHOD:
        against_default = format_range(result["against_auto"])
    if result["train_seconds"]:
        training = f"{result['train_seconds']:g} s"
    if result["declined"]:
        training += ", declined"
    return [
        name,
        f"{result['tokens_per_pass']:.2f}",
        f"{result['rows_per_pass']:.1f}",
        f"~{result['estimate']:.2f}",
        against_plain,
        against_default,
        f"{result['bytes'] / 1e6:.0f}",
        training,
    ]
