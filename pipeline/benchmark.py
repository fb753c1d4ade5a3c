"""Teaches one server, leaves another cold, and times them request by request."""

import asyncio
import logging
import random
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from actors.cluster import ray_cluster
from conf.errors import UserError
from conf.schema import Config, MlflowConfig, RedisConfig
from pipeline import stack
from pipeline.client import RefusedError, connect
from pipeline.config import redact
from pipeline.contestants import Contestant, Ours, Peer, Run, Transformers
from pipeline.figures import summarise
from pipeline.progress import Bar
from pipeline.report import publish
from pipeline.teaching import describe_learning, teach
from pipeline.traffic import Logged, Traffic
from serving.ops.select import usable_cores

log = logging.getLogger(__name__)

Skip = Callable[[str, object], None]
WARM_UP = Logged("the warm-up", {"prompt": "One, two,", "max_tokens": 8, "temperature": 0})


def benchmark(
    config: Config,
    lessons: Traffic | list[Logged],
    exam: list[Logged],
    skip_lesson: Skip,
    skip_exam: Skip,
) -> None:
    exam = _unseen(exam, lessons, skip_exam)
    asyncio.run(_check_peers(config))
    model = stack.open_model(config)
    cold_config = replace(
        config,
        redis=RedisConfig(),
        mlflow=MlflowConfig(),
        train=replace(config.train, enabled=False),
    )

    async def contest(site: stack.Site, cold_site: stack.Site) -> dict[str, Any]:
        async with AsyncExitStack() as open_:
            learned = await open_.enter_async_context(stack.start_server(config, model, site))
            if lessons:
                await teach(learned, lessons, len(lessons), config, skip_lesson)
            await learned.team.stop_trainer()  # nothing learns while the clock runs
            cold = await open_.enter_async_context(
                stack.start_server(cold_config, model, cold_site)
            )
            await cold.team.stop_trainer()
            to_learned, to_cold = [
                await open_.enter_async_context(connect(server.url)) for server in (learned, cold)
            ]
            contestants: list[Contestant] = [
                Ours("plain", learned, to_learned, speculation=False),
                Ours("plain again", cold, to_cold, speculation=False),
                Ours("cold", cold, to_cold, speculation=True),
                Ours("learned", learned, to_learned, speculation=True),
            ]
            contestants += [await _peer(name, model, config, open_) for name in config.peers]
            runs = await _interleave(contestants, exam, config.temperature, skip_exam)
            return {"contestants": summarise(runs), "status": await learned.team.status()}

    with ExitStack() as open_:
        scratch = Path(open_.enter_context(tempfile.TemporaryDirectory(prefix="draftloop-bench-")))
        path = stack.home_path(config, model) if config.home else scratch / "learned"
        site = open_.enter_context(stack.open_site(config, model, path))
        cold_site = open_.enter_context(stack.open_site(cold_config, model, scratch / "cold"))
        open_.enter_context(ray_cluster(config.ray.address))
        results = stack.run_until_signalled(contest(site, cold_site))
    print(describe_learning(results["status"]))
    settings = {
        "draftloop": version("draftloop"),
        "model": config.model,
        "weights": config.weights,
        "threads": config.engine.threads or usable_cores(),
        "temperature": config.temperature,
        "learned_requests": len(lessons),
        "draft": asdict(config.draft),
        "train": asdict(config.train),
    }
    publish({"settings": settings, **results}, Path(str(config.out)))


def _unseen(exam: list[Logged], lessons: Traffic | list[Logged], skip: Skip) -> list[Logged]:
    def question(request: Logged) -> str:
        return repr(request.body.get("messages") or request.body["prompt"])

    asked = {question(request) for request in exam}
    seen = {text for request in lessons if (text := question(request)) in asked}
    for request in exam:
        if question(request) in seen:
            skip(request.where, "it is also in the learning traffic")
    if len(asked - seen) < 2:
        raise UserError("eval needs at least two requests that are not in the learning traffic")
    return [request for request in exam if question(request) not in seen]


async def _check_peers(config: Config) -> None:
    """Before the minutes of learning, not after them."""
    for name in config.peers:
        if name != "transformers":
            if not name.startswith(("http://", "https://")):
                raise UserError(f"a peer is a URL or 'transformers', not {redact(name)!r}")
            async with connect(name) as client:
                await Peer(name, client).introduce()


async def _peer(name: str, model: stack.Model, config: Config, open_: AsyncExitStack) -> Contestant:
    if name == "transformers":
        return Transformers(model, config.engine.threads)
    peer = Peer(redact(name), await open_.enter_async_context(connect(name)))
    await peer.introduce()
    return peer


async def _interleave(
    contestants: list[Contestant], exam: list[Logged], temperature: float, skip: Skip
) -> dict[str, list[Run]]:
    """Machines drift within minutes, so each request goes to everyone, in a new order each time."""
    runs: dict[str, list[Run]] = {contestant.name: [] for contestant in contestants}
    for contestant in contestants:
        await contestant.run(WARM_UP)
    chance = random.Random(0)
    with Bar("Timing unseen requests", len(exam)) as bar:
        for seed, logged in enumerate(exam):
            request = replace(
                logged, body={"temperature": temperature, "seed": seed, **logged.body}
            )
            try:
                # Ours would refuse a bad request first, and say why.
                await contestants[0].run(replace(request, body=request.body | {"max_tokens": 1}))
                order = chance.sample(contestants, len(contestants))
                results = {contestant.name: await contestant.run(request) for contestant in order}
            except RefusedError as reason:
                skip(request.where, reason)
            else:
                for name, result in results.items():
                    runs[name].append(result)
            bar.advance()
    if any(sum(timed.tokens > 1 for timed, _ in results) < 2 for results in runs.values()):
        raise UserError("fewer than two eval requests got a reply long enough to time")
    return runs
