"""`draftloop bench --multirun`: one benchmark for each combination, in one MLflow experiment."""

import logging
import multiprocessing
import sys
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from conf.errors import UserError, redact
from conf.schema import Config
from pipeline.cli.config import load_config
from pipeline.commands import bench

log = logging.getLogger(__name__)


def choices(override: str) -> list[str]:
    """By Hydra's grammar: `a,b`, `[a,b],[c]` or `range(1,4)`. What that rejects is one value."""
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return [override]
    key = override.partition("=")[0]
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise UserError(f"{key}: a sweep needs a list of values, or a range")
    return [f"{key}={value}" for value in parsed.sweep_string_iterator()]


def configs(overrides: list[str]) -> list[tuple[str, Config]]:
    """What sets each run apart, and its config. All are checked before the first runs."""
    axes, runs = [choices(override) for override in overrides], []
    experiment = time.strftime("draftloop-sweep-%Y%m%d-%H%M%S")
    for number, chosen in enumerate(product(*axes)):
        config = load_config(list(chosen))
        if config.home and config.learn:
            raise UserError("in one home, each run would start from the last; give home or learn")
        out = Path(config.out or "report.json")
        mlflow = replace(config.mlflow, experiment=config.mlflow.experiment or experiment)
        swept = " ".join(pick for pick, axis in zip(chosen, axes, strict=True) if len(axis) > 1)
        out = out.with_name(f"{out.stem}-{number}{out.suffix}")
        runs.append((redact(swept), replace(config, mlflow=mlflow, out=str(out))))
    return runs


def run(overrides: list[str]) -> None:
    runs, failed = configs(overrides), []
    for number, (name, config) in enumerate(runs):
        log.info("Run %d of %d: %s", number + 1, len(runs), name)
        # A process of its own, since Ray and the signals are set up once in one's life.
        process = multiprocessing.get_context("fork").Process(target=_bench, args=(config, name))
        process.start()
        try:
            process.join()
        finally:
            process.terminate()
            process.join()
        failed += [name] * bool(process.exitcode)
    if failed:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {'; '.join(failed)}")
    print(f"The runs are in the MLflow experiment {runs[0][1].mlflow.experiment}")


def _bench(config: Config, name: str) -> None:
    try:
        bench.run(config, name or "bench")
    except UserError as error:
        sys.exit(f"draftloop: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
