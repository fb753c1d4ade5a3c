"""A benchmark's results as tables, a JSON file, a plot and an MLflow run."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conf.errors import redact
from conf.schema import MlflowConfig, is_tracking_server
from datastore.registry.model_registry import Registry
from pipeline.bench.harness import TextMatch
from pipeline.bench.report_file import write_report
from pipeline.bench.servers.figures import CellFigures, Report
from pipeline.bench.stats import format_range, point_estimate

log = logging.getLogger(__name__)

HEADINGS = (
    "tokens\na pass", "rows\na pass", "decode\ntokens/s", "decode\nx plain", "throughput\nx plain",
    "first token\nseconds", "end to end\nseconds", "peak\nGB", "same\ntext",
)  # fmt: skip


def publish(report: Report, out: Path) -> None:
    """Write the report, print its tables, and plot it beside `out`."""
    from pipeline.bench.servers.plot import plot  # matplotlib takes a second to import

    write_report(out, report)
    console = Console(width=max(Console().width, 110))
    for cell in report["cells"]:
        print(f"\n{_title(cell)}")
        console.print(_table(cell))
        for name, figures in cell["contestants"].items():
            if "learned_lead" in figures:
                plain = format_range(figures["plain_lead"])
                learned = format_range(figures["learned_lead"])
                print(f"Decoding against {name}: plain {plain}, learned {learned}.")
    print("Medians come with quartiles, and ratios of total speed with 95% intervals.")
    plot(report, out.with_suffix(".png"))
    print(f"Wrote {out} and {out.with_suffix('.png')}")


def check_texts(report: Report) -> None:
    """Fail unless each of our own servers gave plain decoding's text. A peer need not."""
    for cell in report["cells"]:
        for name, figures in cell["contestants"].items():
            if figures["ours"]:
                TextMatch(figures["same_text"], figures["requests"]).require_all(name)
    replies = sum(cell["contestants"]["plain"]["requests"] for cell in report["cells"])
    print(f"The text was identical to plain decoding's in all {replies} replies.")


def log_to_mlflow(
    report: Report, out: Path, mlflow: MlflowConfig, *, folder: Path, fingerprint: str
) -> None:
    """Log the report as a run, in a database under `folder` unless `mlflow` names another.

    Metrics are named CONTESTANT/TEMPERATURE/FIGURE, and their step is the number of clients.
    """
    try:
        if not is_tracking_server(mlflow.uri):
            folder.mkdir(exist_ok=True)
        registry = Registry(mlflow.uri, folder, fingerprint, mlflow.experiment)
        run = registry.start_run(report["name"], report["settings"])
        for cell in report["cells"]:
            for name, figures in cell["contestants"].items():
                prefix = re.sub(r"\W+", "_", name)[-100:] + f"/{cell['temperature']:g}"
                registry.log(run, cell["clients"], _metrics(prefix, figures))
        for file in (out, out.with_suffix(".png")):
            registry.attach(run, file)
        registry.end_run(run)
    except Exception as error:  # the report itself is already on disk
        log.warning("The run could not be logged to MLflow: %s", redact(str(error)))
    else:
        print(f"Logged the MLflow run {run} to {redact(mlflow.uri or str(folder / 'mlflow'))}")


def _metrics(prefix: str, figures: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{prefix}/{key}": value if isinstance(value, int | float) else point_estimate(value)
        for key, value in figures.items()
        if value is not None and key != "ours"
    }


def _title(cell: CellFigures) -> str:
    plain = cell["contestants"]["plain"]
    title = f"{cell['clients']} at a time, temperature {cell['temperature']:g}."
    title += f" {plain['looping']} of {plain['requests']} replies loop."
    has_peers = not all(figures["ours"] for figures in cell["contestants"].values())
    if cell["repeats"] and has_peers:
        title += f" The peers had seen {cell['repeats']} of the requests, as eval is too short."
    return title


def _table(cell: CellFigures) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    table.add_column(overflow="fold")
    for heading in HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    for name, figures in cell["contestants"].items():
        table.add_row(
            Text(name),
            _if_known(figures["tokens_per_pass"]),
            _if_known(figures["rows_per_pass"]),
            format_range(figures["tokens_per_second"], digits=1, separator="\n"),
            format_range(figures["speed_up"], separator="\n"),
            format_range(figures["throughput_gain"], separator="\n"),
            format_range(figures["first_token_seconds"], separator="\n"),
            format_range(figures["total_seconds"], separator="\n"),
            _if_known(figures["peak_bytes"], unit=1e9),
            f"{figures['same_text']}/{figures['requests']}",
        )
    return table


def _if_known(value: float | None, unit: float = 1) -> str:
    return f"{value / unit:.2f}" if value else ""
