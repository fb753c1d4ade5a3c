"""`draftloop learn`: learns from a request log, for a later `serve` or for another server."""

from pathlib import Path

from conf.errors import UserError
from conf.schema import Config
from pipeline.paths import output_path
from pipeline.traffic.request_log import RequestLog


def run(config: Config) -> None:
    if config.follow and config.limit:
        raise UserError("follow=true never ends, so it takes no limit")
    traffic = RequestLog("traffic", config.traffic, config.limit, config.follow)
    out: Path | None = output_path(config.out) if config.out else None
    if out and out.exists() and not out.is_dir():
        raise UserError(f"out={config.out} is not a folder")
    from pipeline.learning.from_log import (
        learn_from_log,  # seconds of imports, which a bad file need not wait for
    )

    learn_from_log(config, traffic, out)
