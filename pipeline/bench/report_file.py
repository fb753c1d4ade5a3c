"""The JSON file that `draftloop bench` writes."""

import json
from collections.abc import Mapping
from pathlib import Path

from conf.errors import UserError
from datastore.files import write_atomically
from pipeline.paths import output_path

FORMAT = 1


def report_path(name: str, inputs: list[Path]) -> Path:
    """Check, before the work, that a report can go there. Its plot will have the suffix .png."""
    path = output_path(name)
    if path.is_dir() or path.suffix == ".png" or path in map(Path.resolve, inputs):
        raise UserError(f"out={name} must name a JSON file that is not an input")
    return path


def write_report(path: Path, report: Mapping[str, object]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **report}, indent=2).encode())
