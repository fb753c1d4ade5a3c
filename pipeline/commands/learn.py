"""`draftloop learn`: learns from a request log, for a later `serve` or for another server."""

from conf.errors import UserError
from conf.schema import Config
from pipeline.paths import check_model_path, output_path
from pipeline.traffic.request_log import RequestLog


def run(config: Config) -> None:
    if config.follow and config.limit:
        raise UserError("follow=true never ends, so it takes no limit")
    requests = RequestLog("traffic", config.traffic, config.limit, follow=config.follow)
    out = output_path(config.out) if config.out else None
    if out and out.exists() and not out.is_dir():
        raise UserError(f"out={config.out} is not a folder")
    check_model_path(config.model)

    # This takes seconds to import, which the checks above need not wait for.
    from pipeline.learning.from_log import learn_from_log

    learn_from_log(config, requests, out)
