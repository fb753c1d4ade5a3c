"""Starts the front ends, replaces any that ends or hangs, and drains them at the end."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from dataclasses import replace

import ray
from ray.exceptions import RayError

from actors import private_tcp
from actors.cluster.placement import dealt_to_nodes, here
from actors.front_ends.actor import FrontEndActor
from actors.front_ends.controller import SILENT_SECONDS, Controller, Route
from actors.front_ends.server import FrontEndSetup
from actors.rpc import ActorHandle, describe_error, spawn
from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import ApiConfig, PlacementConfig
from serving.api.engine_client import EngineClient
from serving.api.served_model import ServedModel

log = logging.getLogger(__name__)

WATCH_SECONDS = 1
RETRY_SECONDS = 5
STOP_SECONDS = 5  # beyond the drain


class FrontEndSupervisor:
    """Keeps one front end running."""

    def __init__(self, number: int, setup: FrontEndSetup, anywhere: bool) -> None:
        self._number = number
        self._setup = setup
        self._anywhere = anywhere
        self._actor: ActorHandle[FrontEndActor] | None = None
        self._running: asyncio.Future[None]

    async def start(self, keys: Keyring | None) -> None:
        """Spawn a process and wait until it serves, or raise UserError."""
        options = dealt_to_nodes(self._number) if self._anywhere else here()
        self._actor = actor = spawn(FrontEndActor, options)
        setup = replace(self._setup, keys=keys.snapshot() if keys else None)
        self._running = asyncio.ensure_future(actor.call_coroutine(FrontEndActor.run, setup))
        self._running.add_done_callback(_retrieve_error)
        serving = asyncio.ensure_future(actor.call_coroutine(FrontEndActor.wait_until_serving))
        serving.add_done_callback(_retrieve_error)
        await asyncio.wait([self._running, serving], return_when=asyncio.FIRST_COMPLETED)
        try:
            await (self._running if self._running.done() else serving)
        except RayError as error:
            actor.kill()
            raise UserError(f"a front end could not start: {describe_error(error)}") from None

    async def keep_running(self, keys: Keyring | None) -> None:
        while True:
            await self._wait_for_failure()
            log.warning("Front end %d has ended or hung, and is being replaced", self._number)
            while True:
                try:
                    await self.start(keys)
                    break
                except UserError as error:
                    log.warning("%s", error)
                    await asyncio.sleep(RETRY_SECONDS)
            log.info("Front end %d is serving again", self._number)

    async def stop(self) -> None:
        if self._actor:
            self._actor.call_coroutine(FrontEndActor.stop)
            seconds = self._setup.api.drain_seconds + STOP_SECONDS
            await asyncio.wait([self._running], timeout=seconds)
            self._actor.kill()

    async def _wait_for_failure(self) -> None:
        """Return once the process has ended, or has been killed for not answering."""
        assert self._actor
        with contextlib.suppress(RayError, TimeoutError):
            while not (await asyncio.wait([self._running], timeout=WATCH_SECONDS))[0]:
                answer = self._actor.call_coroutine(FrontEndActor.wait_until_serving)
                await asyncio.wait_for(answer, SILENT_SECONDS)
        self._actor.kill()


@contextlib.asynccontextmanager
async def run_front_ends(
    engine: EngineClient,
    route: Route,
    model: ServedModel,
    reserved: socket.socket,
    *,
    api: ApiConfig,
    keys: Keyring | None,
    placement: PlacementConfig,
) -> AsyncIterator[None]:
    """Serve HTTP from other processes for the length of the block, on the port of `reserved`."""
    count = placement.front_ends or 1
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    host, port = reserved.getsockname()[:2]
    anywhere = placement.nodes == "any" and ipaddress.ip_address(host).is_unspecified
    api = replace(api, key=None, admin_key=None, upstream_key=None)  # they get only digests
    controller = Controller(engine, route, keys, api.max_queue, count)
    async with private_tcp.listen(ray.util.get_node_ip_address(), controller.serve) as address:
        setup = FrontEndSetup(model, api, None, host, port, address)
        supervisors = [FrontEndSupervisor(number, setup, anywhere) for number in range(count)]
        tasks = [asyncio.create_task(controller.timeline.run())]
        try:
            await asyncio.gather(*(each.start(keys) for each in supervisors))
            tasks += [asyncio.create_task(each.keep_running(keys)) for each in supervisors]
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*(each.stop() for each in supervisors))


def _retrieve_error(future: asyncio.Future[None]) -> None:
    """Keep asyncio from logging the error of a call that nothing awaits any more."""
    if not future.cancelled():
        future.exception()
