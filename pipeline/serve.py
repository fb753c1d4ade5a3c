"""`draftloop serve`: the whole loop, until a signal stops it."""

import asyncio
import contextlib
import ipaddress
import logging

from actors.cluster import ray_cluster
from conf.errors import UserError
from conf.schema import Config
from pipeline.listener import reserve_port

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    reserved = reserve_port(config.host, config.port)
    if not ipaddress.ip_address(reserved.getsockname()[0]).is_loopback:
        log.warning("Listening beyond loopback: anyone who reaches the port can use this server")
    from pipeline import stack  # seconds of imports, which a busy port need not wait for

    model = stack.open_model(config)

    async def serve(site: stack.Site) -> None:
        async with stack.start_server(config, model, site, reserved) as server:
            log.info("Serving %s at %s/v1, with home %s", config.model, server.url, site.home.path)
            await asyncio.shield(server.team.running)
        raise UserError("the engine's process ended unexpectedly; is there enough memory?")

    with (
        contextlib.suppress(KeyboardInterrupt),
        stack.open_site(config, model, stack.home_path(config, model)) as site,
        ray_cluster(config.ray.address),
    ):
        stack.run_until_signalled(serve(site))
