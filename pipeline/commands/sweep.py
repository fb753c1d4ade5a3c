"""`draftloop bench --multirun`: one benchmark for each combination, in one MLflow experiment."""

import logging
import multiprocessing
import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from conf.errors import UserError, redact
from conf.schema import Config
from pipeline.cli.config import load_config
from pipeline.commands import bench

log = logging.getLogger(__name__)


class SweepRun(NamedTuple):
    name: str  # the overrides that set it apart from the others
    config: Config


def run(overrides: list[str]) -> None:
    runs = configs(overrides)
    failed = []
    for number, each in enumerate(runs, 1):
        log.info("Run %d of %d: %s", number, len(runs), each.name)
        # A process of its own, since Ray and the signal handlers can be set up only once in each.
        process = multiprocessing.get_context("fork").Process(target=_bench, args=(each,))
        process.start()
        try:
            process.join()
        finally:
            process.terminate()
            process.join()
        if process.exitcode:
            failed.append(each.name)
    if failed:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {'; '.join(failed)}")
    print(f"The runs are in the MLflow experiment {runs[0].config.mlflow.experiment}")


def configs(overrides: list[str]) -> list[SweepRun]:
    """Load the config of every combination, so that all are checked before the first runs."""
    axes = [_expand(override) for override in overrides]
    experiment = time.strftime("draftloop-sweep-%Y%m%d-%H%M%S")
    runs = []
    for number, chosen in enumerate(product(*axes)):
        config = load_config(list(chosen))
        if config.home and config.learn:
            raise UserError("in one home, each run would start from the last; give home or learn")
        report = Path(config.out or "report.json")
        config = replace(
            config,
            mlflow=replace(config.mlflow, experiment=config.mlflow.experiment or experiment),
            out=str(report.with_name(f"{report.stem}-{number}{report.suffix}")),
        )
        swept = [override for override, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        runs.append(SweepRun(redact(" ".join(swept)), config))
    return runs


def _expand(override: str) -> list[str]:
    """Return an override for each value of a sweep: `a,b`, `[a,b],[c]` or `range(1,4)`.

    Whatever Hydra's grammar rejects is taken as a single value.
    """
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return [override]
    if not parsed.is_sweep_override():
        return [override]
    key, _, _ = override.partition("=")
    if not parsed.is_discrete_sweep():
        raise UserError(f"{key}: a sweep needs a list of values, or a range")
    return [f"{key}={value}" for value in parsed.sweep_string_iterator()]


def _bench(each: SweepRun) -> None:
    try:
        bench.run(each.config, each.name or "bench")
    except UserError as error:
        sys.exit(f"draftloop: {error}")
    except KeyboardInterrupt:  # the parent reports it
        sys.exit(130)
