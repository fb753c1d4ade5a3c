"""`draftloop bench`: plain, cold and learned decoding, side by side on unseen requests."""

from dataclasses import replace

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.methods.presets import choose_presets
from pipeline.bench.servers.report import report_path
from pipeline.bench.servers.schedule import requests_needed
from pipeline.traffic.request_log import RequestLog

LESSONS = 300


def run(config: Config, name: str = "bench") -> None:
    if config.methods:
        return rank(config)
    config = replace(
        config, clients=config.clients or (1, 4, 16), temperature=config.temperature or (0, 0.7)
    )
    exam = RequestLog("eval", config.eval, requests_needed(config))
    # With a home that has already learned, there may be nothing more to learn.
    lessons = (
        RequestLog("learn", config.learn, config.limit or LESSONS)
        if config.learn or config.warm_peers or not config.home
        else None
    )
    out = report_path(config.out or "report.json", [t.path for t in (exam, lessons) if t])
    from pipeline.bench.servers.benchmark import (
        benchmark,  # seconds of imports, after the quick checks
    )

    skip = lessons.skip if lessons else exam.skip
    benchmark(replace(config, out=str(out)), lessons or [], list(exam), skip, exam.skip, name)
    return None


def rank(config: Config) -> None:
    presets = choose_presets(config)
    exam = RequestLog("eval", config.eval, config.eval_limit)
    if len(exam) < 3:
        raise UserError("bench with methods needs at least three eval requests")
    lessons = RequestLog("learn", config.learn, config.limit or LESSONS)
    out = report_path(config.out or "report.json", [exam.path, lessons.path])
    from pipeline.bench.methods.ranking import rank_methods

    rank_methods(config, presets, lessons, exam, out)
