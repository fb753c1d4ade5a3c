"""`draftloop learn`: learns from a request log, for a later `serve` or for another server."""

import logging

from conf.errors import UserError
from conf.keys import configured_tenant
from conf.schema import Config
from pipeline.paths import check_model_path, export_folder
from pipeline.traffic.request_log import RequestLog

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    if config.follow and config.limit:
        raise UserError("follow=true never ends, so it takes no limit")
    tenant = configured_tenant(config.tenant, config.api)
    if tenant.learning == "off":
        raise UserError(f"tenant={tenant.name} has learning turned off in api.keys_file")
    requests = RequestLog(
        "traffic", config.traffic, config.limit, config.follow, config.batch_output
    )
    if config.replies == "logged" and len(requests) and not requests.with_replies:
        raise UserError(f"replies=logged, and {config.traffic} holds no reply")
    out = export_folder(config)
    check_model_path(config.model)
    log.info("Found %d requests, %d with replies", len(requests), requests.with_replies)

    # This takes seconds to import, which the checks above need not wait for.
    from pipeline.learning.from_log import learn_from_log

    learn_from_log(config, requests, tenant, out)
