"""The workflow of `draftloop learn`: replays a log from where it was left, then may follow it."""

import asyncio
import contextlib
import logging
from itertools import islice
from pathlib import Path

from conf.keys import Tenant
from conf.schema import Config
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.model import open_model
from pipeline.launch.server import RunningServer, start_server
from pipeline.launch.signals import run_until_signalled
from pipeline.launch.storage import home_path, open_storage
from pipeline.learning.exporter import exportable, exporting
from pipeline.learning.playback import (
    DEFAULT_CLIENTS,
    REQUESTS_PER_ROUND,
    player,
    replay_and_train,
    send_requests,
    with_temperatures,
)
from pipeline.learning.summary import describe_intake, describe_learning
from pipeline.progress import ProgressBar
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog, available_now

log = logging.getLogger(__name__)

POLL_SECONDS = 1


def learn_from_log(config: Config, requests: RequestLog, tenant: Tenant, out: Path | None) -> None:
    """Play the requests to a private server until it has learned from them.

    With `out`, each promoted drafter is exported there.
    """
    config = exportable(config) if out else config
    resources = plan_placement(config)
    model = open_model(config, only_learns=True)
    home = home_path(config, model)
    with contextlib.ExitStack() as stack:
        if config.follow:  # a signal is then the normal way to end
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        storage = stack.enter_context(open_storage(config, model, home))
        log.info("Starting the engine and the trainer, with home %s", home)
        stack.enter_context(open_cluster(config))
        cursor = LogCursor(storage.home.log_cursors_of(tenant.name), requests)
        if cursor.played:
            log.info("Resuming after the %d requests that this home has had", cursor.played)

        async def learn() -> str:
            async with (
                start_server(config, model, storage, resources) as server,
                exporting(config, model, storage, server.runtime, out),
            ):
                return await _replay(server, requests, config, cursor, tenant)

        try:
            print(run_until_signalled(learn()))
        finally:
            cursor.save()
        print(f"Read {len(requests)} requests and skipped {requests.skipped}. Saved in {home}.")
        for line in requests.omissions():
            print(line)


async def _replay(
    server: RunningServer, requests: RequestLog, config: Config, cursor: LogCursor, tenant: Tenant
) -> str:
    """Play the requests beyond the cursor, and describe what was learned."""
    unplayed = islice(requests, cursor.played, None)
    count = len(requests) - cursor.played
    # The tuner learns only from replies that the engine writes.
    tune = config.replies == "again" or 2 * requests.with_replies < len(requests)
    status = await replay_and_train(
        server, unplayed, count, config, requests.skip, cursor, tenant=tenant, tune=tune
    )
    report = f"{describe_intake(server.intake.counts)}\n{describe_learning(status)}"
    if config.follow:
        log.info("%s\nFollowing %s", report, requests.path)
        await _follow(server, requests, config, cursor, tenant)
    return report


async def _follow(
    server: RunningServer, requests: RequestLog, config: Config, cursor: LogCursor, tenant: Tenant
) -> None:
    """Play each request that is appended to the log, until cancelled."""
    arrivals = requests.arrivals()
    play = player(server, tenant)
    while True:
        new = await asyncio.to_thread(list, islice(available_now(arrivals), REQUESTS_PER_ROUND))
        if new:
            with ProgressBar("Learning from new requests", len(new)) as bar:
                to_send = with_temperatures(new, config)
                await send_requests(play, to_send, DEFAULT_CLIENTS, requests.skip, bar, cursor)
            cursor.save()
        if len(new) == REQUESTS_PER_ROUND:  # a backlog would leave the trainer no idle time
            await server.runtime.catch_up()
        else:
            await asyncio.sleep(POLL_SECONDS)
