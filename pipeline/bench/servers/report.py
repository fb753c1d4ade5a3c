"""A benchmark's results as a table, a JSON file, a plot and an MLflow run."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conf.errors import UserError, redact
from conf.schema import MlflowConfig, is_tracking_server
from datastore.files import write_atomically
from datastore.registry.model_registry import Registry
from pipeline.paths import output_path

log = logging.getLogger(__name__)

FORMAT = 1
HEADINGS = (
    "tokens\na pass", "rows\na pass", "decode\ntokens/s", "decode\nx plain", "throughput\nx plain",
    "first token\nseconds", "end to end\nseconds", "peak\nGB", "same\ntext",
)  # fmt: skip
COUNTS = ("tokens_per_pass", "rows_per_pass")
SPREADS = ("speed_up", "throughput_gain", "first_token_seconds", "total_seconds")


def report_path(name: str, inputs: list[Path]) -> Path:
    path = output_path(name)
    if path.is_dir() or path.suffix == ".png" or path in map(Path.resolve, inputs):
        raise UserError(f"out={name} must name a JSON file that is not an input")
    return path


def publish(report: dict[str, Any], out: Path) -> None:
    from pipeline.bench.servers.plot import plot  # a second of imports

    write_atomically(out, json.dumps({"format": FORMAT, **report}, indent=2).encode())
    console = Console(width=max(Console().width, 110))
    for cell in report["cells"]:
        print(f"\n{_title(cell)}")
        console.print(_table(cell))
        for name, row in cell["contestants"].items():
            if not row["ours"]:
                plain, learned = (spread(row[f"{ours}_lead"]) for ours in ("plain", "learned"))
                print(f"Decoding against {name}: plain {plain}, learned {learned}.")
    print("Medians come with quartiles, and ratios of total speed with 95% intervals.")
    plot(report, out.with_suffix(".png"))
    print(f"Wrote {out} and {out.with_suffix('.png')}")


def check_texts(report: dict[str, Any]) -> None:
    for cell in report["cells"]:
        for name, row in cell["contestants"].items():
            if row["ours"] and row["same_text"] != row["requests"]:
                raise UserError(
                    f"the text of {name!r} differed from plain decoding's, which is a bug"
                )
    replies = sum(cell["contestants"]["plain"]["requests"] for cell in report["cells"])
    print(f"The text was identical to plain decoding's in all {replies} replies.")


def record(
    report: dict[str, Any], out: Path, mlflow: MlflowConfig, home: Path, fingerprint: str
) -> None:
    """Metrics are named CONTESTANT/TEMPERATURE/FIGURE, and their step is the number of clients."""
    try:
        if not is_tracking_server(uri := mlflow.uri):
            home.mkdir(exist_ok=True)
        registry = Registry(uri, home, fingerprint, mlflow.experiment)
        run = registry.start_run(report["name"], report["settings"])
        for cell in report["cells"]:
            for name, row in cell["contestants"].items():
                prefix = re.sub(r"\W+", "_", name)[-100:] + f"/{cell['temperature']:g}"
                metrics = {
                    f"{prefix}/{key}": next(iter(value.values()))
                    if isinstance(value, dict)
                    else value
                    for key, value in row.items()
                    if value is not None and key != "ours"
                }
                registry.log(run, cell["clients"], metrics)
        for file in (out, out.with_suffix(".png")):
            registry.attach(run, file)
        registry.end_run(run)
    except Exception as error:  # the report itself is already on disk
        log.warning("The run could not be logged to MLflow: %s", redact(str(error)))
    else:
        print(f"Logged the MLflow run {run} to {redact(uri or str(home / 'mlflow'))}")


def spread(figure: dict[str, float], digits: int = 2, between: str = " ") -> str:
    middle, low, high = (f"{value:.{digits}f}" for value in figure.values())
    return f"{middle}{between}({low}-{high})"


def _title(cell: dict[str, Any]) -> str:
    plain = cell["contestants"]["plain"]
    title = f"{cell['clients']} at a time, temperature {cell['temperature']:g}."
    title += f" {plain['looping']} of {plain['requests']} replies loop."
    if cell["repeats"] and not all(row["ours"] for row in cell["contestants"].values()):
        title += f" The peers had seen {cell['repeats']} of the requests, as eval is too short."
    return title


def _table(cell: dict[str, Any]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    table.add_column(overflow="fold")
    for heading in HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, row in cell["contestants"].items():
        table.add_row(
            Text(name),
            *(f"{row[key]:.2f}" if row[key] else "" for key in COUNTS),
            spread(row["tokens_per_second"], 1, "\n"),
            *(spread(row[key], 2, "\n") for key in SPREADS),
            f"{row['peak_bytes'] / 1e9:.2f}" if row["peak_bytes"] else "",
            f"{row['same_text']}/{row['requests']}",
        )
    return table
