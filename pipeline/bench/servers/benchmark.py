"""Teaches one server, leaves another cold, and times them beside any peers."""

import asyncio
import logging
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from conf.errors import UserError, summary
from conf.schema import DEFAULT_TENANT, Config
from datastore.files import read_document, write_document
from datastore.registry.model_registry import Registry
from datastore.traces.store import TraceStore
from pipeline.bench.servers import transformers_peer
from pipeline.bench.servers.contestants import Contestant, Ours, Peer
from pipeline.bench.servers.figures import summarise
from pipeline.bench.servers.report import check_texts, publish, record
from pipeline.bench.servers.schedule import cells
from pipeline.bench.servers.timing import interleave
from pipeline.bench.workload import servable, unseen
from pipeline.cli.config import describe
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.model import OpenedModel, open_model
from pipeline.launch.server import start_server
from pipeline.launch.signals import run_until_signalled
from pipeline.launch.storage import Storage, home_path, open_storage
from pipeline.learning.playback import describe_learning, replay_and_train, with_temperatures
from pipeline.traffic.http_client import connect
from pipeline.traffic.request_log import LoggedRequest, OnSkip, RequestLog

log = logging.getLogger(__name__)

Lessons = RequestLog | list[LoggedRequest]
WARM_UP = LoggedRequest("the warm-up", {"prompt": "One, two,", "max_tokens": 8, "temperature": 0})
UNFINISHED_FORMAT = 1


def benchmark(
    config: Config,
    lessons: Lessons,
    exam: list[LoggedRequest],
    skip_lesson: OnSkip,
    skip_exam: OnSkip,
    run_name: str = "bench",
) -> None:
    exam = unseen(exam, lessons, skip_exam)
    urls = [name for name in config.peers if name.startswith(("http://", "https://"))]
    local = [name for name in dict.fromkeys(config.peers) if name not in urls]
    urls = list(dict.fromkeys([*urls, *config.warm_peers]))
    asyncio.run(_check_urls(urls))  # all this before the minutes of learning, not after them
    layout, model = plan_placement(config, servers=2), open_model(config)
    for name in local:
        transformers_peer.assistant_folder(name, model)
    cold_config = replace(config, train=replace(config.train, enabled=False))

    async def contest(site: Storage, cold_site: Storage) -> dict[str, Any]:
        unfinished, command = site.home.path / "bench.json", describe(config)
        done = read_document(unfinished, UNFINISHED_FORMAT) or {}
        async with AsyncExitStack() as open_:
            enter = open_.enter_async_context
            learned = await enter(start_server(config, model, site, layout))
            asked = [each for each, _ in servable(exam, learned.model, skip_exam)]
            if len(asked) < 2:
                raise UserError("eval needs at least two requests that the server accepts")
            if done.get("command") == command:
                log.info("Resuming: the learning and %d tables are done", len(done["cells"]))
            else:
                if lessons:
                    await replay_and_train(learned, lessons, len(lessons), config, skip_lesson)
                done = {"command": command, "status": await learned.runtime.status(), "cells": []}
                write_document(unfinished, UNFINISHED_FORMAT, done)
            await learned.runtime.stop_trainer()  # nothing learns while the clock runs
            cold = await enter(
                start_server(cold_config, model, cold_site, replace(layout, trainer={}))
            )
            await cold.runtime.stop_trainer()
            to_learned, to_cold = [await enter(connect(server.url)) for server in (learned, cold)]
            contestants: list[Contestant] = [
                Ours("plain", learned, to_learned, speculation=False),
                Ours("plain again", cold, to_cold, speculation=False),
                Ours("cold", cold, to_cold, speculation=True),
                Ours("learned", learned, to_learned, speculation=True),
                *transformers_peer.load(local, model, config.engine.threads),
            ]
            for url in urls:
                contestants.append(peer := Peer(url, await enter(connect(url))))
                await peer.introduce()
                if url in config.warm_peers:
                    await peer.warm(with_temperatures(lessons, config), len(lessons), skip_lesson)
            for contestant in contestants:
                await contestant.run(WARM_UP)
            for cell in list(cells(config, asked))[len(done["cells"]) :]:
                figures = summarise(await interleave(contestants, cell, skip_exam))
                about = {key: getattr(cell, key) for key in ("clients", "temperature", "repeats")}
                done["cells"].append(about | {"contestants": figures})
                write_document(unfinished, UNFINISHED_FORMAT, done)
            traces = (await learned.runtime.status())["traces"]  # shows that timing added none
        unfinished.unlink()
        return {"cells": done["cells"], "status": done["status"] | {"traces": traces}}

    with ExitStack() as open_:
        scratch = Path(open_.enter_context(tempfile.TemporaryDirectory(prefix="draftloop-bench-")))
        path = home_path(config, model) if config.home else scratch / "learned"
        opening = open_storage if config.home else _scratch_site
        site = open_.enter_context(opening(config, model, path))
        cold_site = open_.enter_context(_scratch_site(config, model, scratch / "cold"))
        open_.enter_context(open_cluster(config))
        results = run_until_signalled(contest(site, cold_site))
    print(describe_learning(results["status"]))
    settings = {
        "draftloop": version("draftloop"),
        "model": config.model,
        "weights": config.weights,
        "backend": results["status"]["engine"]["backend"],
        "threads": layout.cores,
        "tensor_parallel": config.tensor_parallel,
        "replicas": config.placement.replicas or 1,
        "learned_requests": len(lessons),
        **{f"draft.{key}": value for key, value in asdict(config.draft).items()},
        **{f"train.{key}": value for key, value in asdict(config.train).items()},
    }
    report, out = {"name": run_name, "settings": settings, **results}, Path(str(config.out))
    publish(report, out)
    folder = path if config.home else out.parent / "draftloop-runs"
    record(report, out, config.mlflow, folder, model.checkpoint.fingerprint)
    check_texts(report)


@contextmanager
def _scratch_site(config: Config, model: OpenedModel, path: Path) -> Iterator[Storage]:
    """In an outside Redis and MLflow, it sees nothing of others' and leaves nothing of its own."""
    with open_storage(config, model, path) as site:
        address = replace(site.address, scope=f"bench-{uuid.uuid4().hex[:8]}-")
        try:
            yield replace(site, address=address)
        finally:
            try:
                if config.redis.url:
                    TraceStore(address).erase([DEFAULT_TENANT])
                if config.mlflow.uri:
                    name = address.scope + model.drafter_spec.fingerprint
                    Registry(config.mlflow.uri, path, name).discard()
            except Exception as error:  # the results matter more
                log.warning("What %s stored was not removed: %s", address.scope, summary(error))


async def _check_urls(urls: list[str]) -> None:
    for url in urls:
        async with connect(url) as client:
            await Peer(url, client).introduce()
