"""`draftloop demo`: the benchmark, on a workload of our own."""

import logging
from dataclasses import replace

from conf.schema import Config
from pipeline.bench.report_file import report_path
from pipeline.bench.servers.schedule import requests_needed
from pipeline.traffic.demo_workload import demo_workload

log = logging.getLogger(__name__)

LESSONS = 128


def run(config: Config) -> None:
    out = report_path(config.out or "draftloop-demo.json", [])
    config = replace(config, clients=config.clients or (1,), temperature=config.temperature or (0,))
    lessons, exam = demo_workload(config.limit or LESSONS, requests_needed(config))
    log.info("Learning from %d requests, then timing %d new ones", len(lessons), len(exam))
    from pipeline.bench.servers.benchmark import (
        benchmark,  # seconds of imports, after the quick checks
    )

    def skip(where: str, reason: object) -> None:
        log.warning("Skipped %s: %s", where, reason)

    benchmark(replace(config, out=str(out)), lessons, exam, skip_train=skip, skip_eval=skip)
