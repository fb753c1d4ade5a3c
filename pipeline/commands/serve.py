"""`draftloop serve`: the whole loop, until a signal stops it."""

import asyncio
import contextlib
import ipaddress
import logging

from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import Config
from pipeline.launch.port import reserve_port

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    keys, reserved = Keyring(config.api), reserve_port(config.host, config.port)
    local = ipaddress.ip_address(reserved.getsockname()[0]).is_loopback
    if not (local or keys.required or config.api.open):
        raise UserError(
            f"host={config.host} would let anyone who reaches the port use this server;"
            " set api.key or api.keys_file, or else api.open=true"
        )
    from pipeline.launch.cluster import open_cluster, plan_placement
    from pipeline.launch.model import open_model
    from pipeline.launch.server import start_server
    from pipeline.launch.signals import run_until_signalled
    from pipeline.launch.storage import Storage, home_path, open_storage

    layout, model = plan_placement(config), open_model(config)

    async def serve(site: Storage) -> None:
        async with start_server(config, model, site, layout, reserved, keys) as server:
            log.info("Serving %s at %s/v1, with home %s", config.model, server.url, site.home.path)
            await asyncio.shield(server.runtime.running)

    with (
        contextlib.suppress(KeyboardInterrupt),
        open_storage(config, model, home_path(config, model), resuming=True) as site,
        open_cluster(config),
    ):
        run_until_signalled(serve(site))
