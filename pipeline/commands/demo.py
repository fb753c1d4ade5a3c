"""`draftloop demo`: the benchmark, on a built-in workload."""

import logging
from dataclasses import replace

from conf.schema import Config
from pipeline.bench.report_file import report_path
from pipeline.bench.servers.schedule import requests_needed
from pipeline.traffic.demo_workload import demo_workload

log = logging.getLogger(__name__)

TRAIN_REQUESTS = 128


def run(config: Config) -> None:
    out = report_path(config.out or "draftloop-demo.json", [])
    config = replace(
        config,
        out=str(out),
        clients=config.clients or (1,),
        temperature=config.temperature or (0,),
        ablations=config.model == Config.model if config.ablations is None else config.ablations,
    )
    train_set, eval_set = demo_workload(config.limit or TRAIN_REQUESTS, requests_needed(config))
    log.info("Learning from %d requests, then timing %d new ones", len(train_set), len(eval_set))

    # This takes seconds to import, which the checks above need not wait for.
    from pipeline.bench.servers.benchmark import benchmark

    benchmark(config, train_set, eval_set, skip_train=_warn_of_skip, skip_eval=_warn_of_skip)


def _warn_of_skip(where: str, reason: object) -> None:
    log.warning("Skipped %s: %s", where, reason)
