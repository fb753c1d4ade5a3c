"""`draftloop bench`: plain, cold and learned decoding side by side, or a ranking of methods.

The benchmarks take seconds to import, so they are imported after the arguments are checked.
"""

from dataclasses import replace

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.methods.presets import choose_presets
from pipeline.bench.report_file import report_path
from pipeline.bench.servers.schedule import requests_needed
from pipeline.traffic.request_log import RequestLog

TRAIN_REQUESTS = 300
CLIENTS = (1, 4, 16)
TEMPERATURES = (0, 0.7)


def run(config: Config, name: str = "bench") -> None:
    """Run the benchmark that the config asks for. `name` is that of its MLflow run."""
    if config.methods:
        _rank_methods(config)
    else:
        _compare_servers(config, name)


def _compare_servers(config: Config, name: str) -> None:
    config = replace(
        config, clients=config.clients or CLIENTS, temperature=config.temperature or TEMPERATURES
    )
    eval_log = RequestLog("eval", config.eval, requests_needed(config))
    train_log = None  # with a home that has already learned, there may be nothing more to learn
    if config.learn or config.warm_peers or not config.home:
        train_log = RequestLog("learn", config.learn, config.limit or TRAIN_REQUESTS)
    inputs = [log.path for log in (eval_log, train_log) if log]
    out = report_path(config.out or "report.json", inputs)
    from pipeline.bench.servers.benchmark import benchmark

    benchmark(
        replace(config, out=str(out)),
        train_log or [],
        list(eval_log),
        skip_train=(train_log or eval_log).skip,
        skip_eval=eval_log.skip,
        run_name=name,
    )


def _rank_methods(config: Config) -> None:
    presets = choose_presets(config)
    eval_log = RequestLog("eval", config.eval, config.eval_limit)
    if len(eval_log) < 3:
        raise UserError("bench with methods needs at least three eval requests")
    train_log = RequestLog("learn", config.learn, config.limit or TRAIN_REQUESTS)
    out = report_path(config.out or "report.json", [eval_log.path, train_log.path])
    from pipeline.bench.methods.ranking import rank_methods

    rank_methods(config, presets, train_log=train_log, eval_log=eval_log, out=out)
