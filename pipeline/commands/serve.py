"""`draftloop serve`: serves the model and learns from its traffic, until a signal stops it."""

import asyncio
import contextlib
import logging

from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import Config
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.port import check_certificate, is_loopback, reserve_port
from pipeline.launch.signals import run_until_signalled
from pipeline.launch.startup_log import StartupLog
from pipeline.paths import check_model_path

log = logging.getLogger(__name__)

STOP_SECONDS = 30  # after the drain, for every part to save and end


def run(config: Config) -> None:
    startup = StartupLog()
    keys = Keyring(config.api)
    check_certificate(config.api)
    listener = reserve_port(config.host, config.port)
    if not (is_loopback(listener) or keys.required or config.api.open):
        raise UserError(
            f"host={config.host} would let anyone who reaches the port use this server;"
            " set api.key or api.keys_file, or else api.open=true"
        )
    check_model_path(config.model)
    if config.upstream:
        from pipeline.tap.proxy import run_tap

        run_tap(config, listener, keys)
        return
    resources = plan_placement(config)

    # These take seconds to import, which the checks above need not wait for.
    from pipeline.launch.model import open_model
    from pipeline.launch.storage import home_path, open_storage

    model = open_model(config)
    home = home_path(config, model)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        storage = stack.enter_context(open_storage(config, model, home, resuming=True))
        startup.stage("Opened the model and its home")
        stack.enter_context(open_cluster(config))
        startup.stage("Connected to Ray")
        # Only now, while Ray's workers are importing torch.
        from pipeline.launch.server import start_server
        from pipeline.launch.stats_log import log_stats

        async def serve() -> None:
            async with start_server(config, model, storage, resources, listener, keys) as server:
                startup.stage("Started the engine")
                stats = asyncio.create_task(log_stats(server.runtime, config.log.stats_seconds))
                log.info("Serving %s at %s/v1, with home %s", config.model, server.url, home)
                # Shielded, so that the engine goes on while a signal drains the open requests.
                try:
                    await asyncio.shield(server.runtime.running)
                finally:
                    stats.cancel()

        run_until_signalled(serve(), config.api.drain_seconds + STOP_SECONDS)
    log.info("Stopped")
