"""Plays requests to a server and waits for it to learn from them, showing progress."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from conf.errors import UserError
from conf.keys import Tenant
from conf.schema import Config
from pipeline.launch.server import RunningServer
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import RefusedError
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import LoggedRequest, OnSkip
from serving.api.engine_client import UnavailableError
from serving.api.errors import ApiError
from serving.core.status import ServerStatus

Play = Callable[[LoggedRequest], Awaitable[None]]  # raises RefusedError for one that is invalid


class Load(NamedTuple):
    requests: int
    clients: int  # that send them at once


# The trainer catches up after this many, while their features are still stored.
REQUESTS_PER_ROUND = 512
DEFAULT_CLIENTS = 16
FINAL_LOADS = (Load(32, clients=16), Load(16, clients=4), Load(24, clients=1))
DEFAULT_TENANT = Tenant()


async def replay_and_train(
    server: RunningServer,
    requests: Iterable[LoggedRequest],
    count: int,
    config: Config,
    on_skip: OnSkip,
    cursor: LogCursor | None = None,
    *,
    tenant: Tenant = DEFAULT_TENANT,
    tune: bool = True,
) -> ServerStatus:
    """Take in `count` requests in rounds, train after each, and return the server's status.

    With `tune`, the last ones are sent at several loads.
    """
    trainer = await server.runtime.trainer_status()
    if trainer["state"] == "failing":
        raise UserError(f"the trainer cannot start: {trainer['error']}")
    remaining = with_temperatures(requests, config)
    play = player(server, tenant)
    served = 0
    with ProgressBar("Learning from requests", count) as bar:
        for loads in _plan_rounds(count, config.engine.max_requests or DEFAULT_CLIENTS, tune):
            for size, clients in loads:
                batch = islice(remaining, size)
                served += await send_requests(play, batch, clients, on_skip, bar, cursor)
            await _wait_for_training(server, bar)
    resumed = cursor is not None and cursor.played > 0
    if count and not served and not resumed:
        raise UserError("the server refused every request")
    return await server.runtime.status()


def player(server: RunningServer, tenant: Tenant) -> Play:
    async def play(request: LoggedRequest) -> None:
        try:
            await server.intake.learn(request.body, request.reply, tenant)
        except ApiError as error:
            raise RefusedError(str(error)) from None
        except UnavailableError as error:
            raise UserError(f"the engine failed on {request.where}: {error}") from None

    return play


def _plan_rounds(count: int, clients: int, tune: bool) -> list[list[Load]]:
    """Divide the requests into rounds.

    Most go at full load, which is quickest. The last round, a quarter of them at most, lets the
    tuner and the calibration meet the trained drafter at each load.
    """
    scale = min(count / 4 / sum(load.requests for load in FINAL_LOADS), 1) if tune else 0
    final = [Load(int(load.requests * scale), load.clients) for load in FINAL_LOADS]
    bulk = count - sum(load.requests for load in final)
    rounds = [
        [Load(min(REQUESTS_PER_ROUND, bulk - start), clients)]
        for start in range(0, bulk, REQUESTS_PER_ROUND)
    ]
    return [*rounds, [load for load in final if load.requests]]


def with_temperatures(requests: Iterable[LoggedRequest], config: Config) -> Iterator[LoggedRequest]:
    """Give the configured temperatures, in turn, to the requests that have none."""
    if not config.temperature:
        yield from requests
        return
    for request, temperature in zip(requests, cycle(config.temperature), strict=False):
        yield replace(request, body={"temperature": temperature, **request.body})


async def send_requests(
    play: Play,
    requests: Iterator[LoggedRequest],
    clients: int,
    on_skip: OnSkip,
    bar: ProgressBar,
    cursor: LogCursor | None = None,
) -> int:
    """Play the requests, `clients` at a time, and return how many the server accepted."""
    if cursor:
        requests = cursor.track(requests)

    async def one_client() -> int:
        served = 0
        for request in requests:
            try:
                await play(request)
                served += 1
            except RefusedError as reason:
                on_skip(request.where, reason)
            bar.advance()
            if cursor:
                cursor.finish(request)
        return served

    return sum(await asyncio.gather(*(one_client() for _ in range(clients))))


async def _wait_for_training(server: RunningServer, bar: ProgressBar) -> None:
    """Wait until the trainer has learned what it can from the requests so far."""
    runtime = server.runtime
    caught_up = asyncio.create_task(runtime.catch_up())
    try:
        while not (await asyncio.wait([caught_up], timeout=1))[0]:
            status = await runtime.trainer_status()
            if status["steps"] is not None:
                bar.note(f"training: {status['steps']} steps taken, {status['steps_owed']} owed")
        await caught_up
    finally:
        caught_up.cancel()
        bar.note("")
    status = await runtime.trainer_status()
    if error := status["error"] or status.get("registry_error"):
        raise UserError(f"training failed: {error}")
