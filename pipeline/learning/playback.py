"""Plays requests to a server and waits for it to learn from them, showing progress."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import httpx

from conf.errors import UserError
from conf.schema import Config
from pipeline.launch.server import RunningServer
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import RefusedError, connect, send
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import LoggedRequest, OnSkip

WAVE = 512  # requests between bouts of training, so features are used before they are evicted
DEFAULT_CLIENTS = 16
LAST_WAVES = {16: 32, 4: 16, 1: 24}  # requests for each number of clients


async def replay_and_train(
    server: RunningServer,
    requests: Iterable[LoggedRequest],
    count: int,
    config: Config,
    skip: OnSkip,
    bookmark: LogCursor | None = None,
) -> dict[str, Any]:
    """Returns the server's status afterwards.

    Most requests go in batches, which is quick. The last go after training, so that the tuner
    and the calibration meet the trained drafter at each load.
    """
    if (trainer := await server.runtime.trainer_status())["state"] == "failing":
        raise UserError(f"the trainer cannot start: {trainer['error']}")
    remaining, batch = (
        with_temperatures(requests, config),
        config.engine.max_requests or DEFAULT_CLIENTS,
    )
    scale = min(count / 4 / sum(LAST_WAVES.values()), 1)
    last = [(int(size * scale), clients) for clients, size in LAST_WAVES.items()]
    bulk, served = count - sum(size for size, _ in last), 0
    async with connect(server.url) as client:
        for waves in [*([(min(WAVE, bulk - at), batch)] for at in range(0, bulk, WAVE)), last]:
            for size, clients in waves:
                if size:
                    with ProgressBar(f"Serving {size} requests, {clients} at a time", size) as bar:
                        wave = islice(remaining, size)
                        served += await send_requests(client, wave, clients, skip, bar, bookmark)
            await _train(server)
    if count and not served and not (bookmark and bookmark.played):
        raise UserError("the server refused every request")
    return await server.runtime.status()


def with_temperatures(requests: Iterable[LoggedRequest], config: Config) -> Iterator[LoggedRequest]:
    """Requests that give no temperature take the configured ones in turn."""
    for request, temperature in zip(requests, cycle(config.temperature or [0]), strict=False):
        yield replace(request, body={"temperature": temperature, **request.body})


async def send_requests(
    client: httpx.AsyncClient,
    requests: Iterator[LoggedRequest],
    clients: int,
    skip: OnSkip,
    bar: ProgressBar,
    bookmark: LogCursor | None = None,
) -> int:
    """Returns how many were served."""
    requests = bookmark.track(requests) if bookmark else requests

    async def one_client() -> int:
        served = 0
        for request in requests:
            try:
                await send(client, request.route, request.body)
                served += 1
            except RefusedError as reason:
                skip(request.where, reason)
            bar.advance()
            if bookmark:
                bookmark.finish(request)
        return served

    return sum(await asyncio.gather(*(one_client() for _ in range(clients))))


async def _train(server: RunningServer) -> None:
    trainer = server.runtime.trainer_status
    caught_up = asyncio.ensure_future(server.runtime.catch_up())
    try:
        await asyncio.wait([caught_up], timeout=2.5)
        status = await trainer()
        if not caught_up.done():
            with ProgressBar("Training the drafter", status.get("steps_owed", 0)) as bar:
                while not caught_up.done():
                    await asyncio.wait([caught_up], timeout=1)
                    before, status = status, await trainer()
                    if status["steps"] and before["steps"] is not None:
                        bar.advance(max(status["steps"] - before["steps"], 0))
        await caught_up
    finally:
        caught_up.cancel()
    if error := (status := await trainer())["error"] or status.get("registry_error"):
        raise UserError(f"training failed: {error}")


def describe_learning(status: dict[str, Any]) -> str:
    trainer, version = status["trainer"], status["drafter"]["version"]
    lines = [
        f"  step {gated['step']:>5}: {gated['candidate_tokens_per_pass']:.2f} against"
        f" {gated['champion_tokens_per_pass']:.2f}, "
        + (f"promoted as version {gated['version']}" if gated["version"] else "not promoted")
        for gated in trainer.get("candidates", [])
    ]
    if lines:
        lines.insert(0, "Candidates at the gate (tokens per pass of the drafter alone, held out):")
    elif version is None and trainer["state"] == "waiting":
        lines.append(
            f"Too few requests to train a drafter: {trainer['training_traces']} to learn from and"
            f" {trainer['held_out_traces']} held out (train.min_traces, gate.min_conversations)."
        )
    if trainer.get("asleep"):
        lines.append("Learning has reached a plateau, and waits for more or other traffic.")
    drafter = "no trained drafter" if version is None else f"version {version}"
    return "\n".join(
        [*lines, f"Drafting with {drafter} and {status['index']['tokens']} indexed tokens."]
    )
