"""Plays a log from where it was left, follows it if asked, and exports each champion."""

import asyncio
import contextlib
import logging
from itertools import islice, takewhile
from pathlib import Path

from conf.schema import Config
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.model import open_model
from pipeline.launch.server import RunningServer, start_server
from pipeline.launch.signals import run_until_signalled
from pipeline.launch.storage import Storage, home_path, open_storage
from pipeline.learning import playback
from pipeline.learning.exporter import Exporter
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import connect
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog

log = logging.getLogger(__name__)

POLL_SECONDS = 1


def learn_from_log(config: Config, traffic: RequestLog, out: Path | None) -> None:
    layout, model = plan_placement(config), open_model(config)
    path = home_path(config, model)

    async def learn(site: Storage, bookmark: LogCursor) -> str:
        async with start_server(config, model, site, layout) as server:
            publisher = Exporter(config, model.drafter_spec, path, out)
            async with publisher.following(server.runtime):
                lessons = islice(traffic, bookmark.played, None)
                count = len(traffic) - bookmark.played
                status = await playback.replay_and_train(
                    server, lessons, count, config, traffic.skip, bookmark
                )
                if config.follow:
                    log.info("%s\nFollowing %s", playback.describe_learning(status), traffic.path)
                    await _follow(server, traffic, config, bookmark)
        return playback.describe_learning(status)

    with (
        contextlib.suppress(*[KeyboardInterrupt] * config.follow),
        open_storage(config, model, path) as site,
        open_cluster(config),
    ):
        bookmark = LogCursor(site.home.log_cursors, traffic)
        if bookmark.played:
            log.info("Resuming after the %d requests that this home has had", bookmark.played)
        try:
            print(run_until_signalled(learn(site, bookmark)))
        finally:
            bookmark.save()
        print(f"Read {len(traffic)} requests and skipped {traffic.skipped}. Saved in {path}.")


async def _follow(
    server: RunningServer, traffic: RequestLog, config: Config, bookmark: LogCursor
) -> None:
    arrivals = traffic.arrivals()
    async with connect(server.url) as client:
        while True:
            present = islice(filter(None, takewhile(bool, arrivals)), playback.WAVE)
            if wave := await asyncio.to_thread(list, present):
                lessons = playback.with_temperatures(wave, config)
                with ProgressBar(f"Serving {len(wave)} new requests", len(wave)) as bar:
                    await playback.send_requests(
                        client, lessons, playback.DEFAULT_CLIENTS, traffic.skip, bar, bookmark
                    )
                bookmark.save()
            if len(wave) == playback.WAVE:  # a backlog would leave the trainer no idle time
                await server.runtime.catch_up()
            else:
                await asyncio.sleep(POLL_SECONDS)
