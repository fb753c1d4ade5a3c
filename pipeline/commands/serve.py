"""`draftloop serve`: the whole loop, until a signal stops it."""

import asyncio
import contextlib
import ipaddress
import logging

from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import Config
from pipeline.listener import reserve_port

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    keys, reserved = Keyring(config.api), reserve_port(config.host, config.port)
    local = ipaddress.ip_address(reserved.getsockname()[0]).is_loopback
    if not (local or keys.required or config.api.open):
        raise UserError(
            f"host={config.host} would let anyone who reaches the port use this server;"
            " set api.key or api.keys_file, or else api.open=true"
        )
    from pipeline import stack  # seconds of imports, which a busy port need not wait for

    layout, model = stack.plan(config), stack.open_model(config)

    async def serve(site: stack.Site) -> None:
        async with stack.start_server(config, model, site, layout, reserved, keys) as server:
            log.info("Serving %s at %s/v1, with home %s", config.model, server.url, site.home.path)
            await asyncio.shield(server.runtime.running)

    with (
        contextlib.suppress(KeyboardInterrupt),
        stack.open_site(config, model, stack.home_path(config, model), resuming=True) as site,
        stack.open_cluster(config),
    ):
        stack.run_until_signalled(serve(site))
