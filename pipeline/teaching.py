"""Plays requests to a server and waits for it to learn from them, showing progress."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from conf.errors import UserError
from conf.schema import Config
from pipeline.client import RefusedError, connect, send
from pipeline.config import redact
from pipeline.progress import Bar
from pipeline.stack import Server
from pipeline.traffic import Logged

WAVE = 512  # requests between bouts of training, so features are used before they are evicted
LAST_WAVE = 32


async def teach(
    server: Server,
    requests: Iterable[Logged],
    count: int,
    config: Config,
    skip: Callable[[str, object], None],
) -> dict[str, Any]:
    """Returns the server's status afterwards.

    Most requests go in batches, which is quick. The last go one at a time, after training, so
    that the tuner and the calibration meet the trained head at a low load.
    """
    if error := (await server.team.status())["trainer"]["error"]:
        raise UserError(redact(f"the trainer cannot start: {error}"))
    remaining, last = iter(requests), min(LAST_WAVE, count // 4)
    bulk = count - last
    waves = [
        (min(WAVE, bulk - start), config.engine.max_requests) for start in range(0, bulk, WAVE)
    ]
    served = 0
    for size, clients in [*waves, (last, 1)]:
        if size:
            with Bar(f"Serving {size} requests, {clients} at a time", size) as bar:
                served += await _play(server, islice(remaining, size), clients, config, skip, bar)
            await _train(server)
    if not served:
        raise UserError("the server refused every request")
    return await server.team.status()


async def _play(
    server: Server,
    requests: Iterator[Logged],
    clients: int,
    config: Config,
    skip: Callable[[str, object], None],
    bar: Bar,
) -> int:
    async def one_client() -> int:
        served = 0
        for request in requests:
            try:
                await send(
                    client, request.route, {"temperature": config.temperature, **request.body}
                )
                served += 1
            except RefusedError as reason:
                skip(request.where, reason)
            bar.advance()
        return served

    async with connect(server.url) as client:
        return sum(await asyncio.gather(*(one_client() for _ in range(clients))))


async def _train(server: Server) -> None:
    async def trainer() -> dict[str, Any]:
        return (await server.team.status())["trainer"]

    caught_up = asyncio.ensure_future(server.team.catch_up())
    try:
        await asyncio.wait([caught_up], timeout=2.5)
        status = await trainer()
        if not caught_up.done():
            with Bar("Training the head", status.get("steps_owed", 0)) as bar:
                while not caught_up.done():
                    await asyncio.wait([caught_up], timeout=1)
                    before, status = status, await trainer()
                    bar.advance((status["steps"] or 0) - (before["steps"] or 0))
        await caught_up
    finally:
        caught_up.cancel()
    if error := (await trainer())["error"]:
        raise UserError(redact(f"training failed: {error}"))


def describe_learning(status: dict[str, Any]) -> str:
    trainer, version = status["trainer"], status["drafter"]["version"]
    lines = [
        f"  step {gated['step']:>5}: {gated['candidate_tokens_per_pass']:.2f} against"
        f" {gated['champion_tokens_per_pass']:.2f}, "
        + (f"promoted as version {gated['version']}" if gated["version"] else "not promoted")
        for gated in trainer.get("candidates", [])
    ]
    if lines:
        lines.insert(0, "Candidates at the gate (tokens per pass of the head alone, held out):")
    elif version is None and trainer["state"] == "waiting":
        lines.append(
            f"Too few requests to train a head: {trainer['training_traces']} to learn from and"
            f" {trainer['held_out_traces']} held out (train.min_traces, gate.min_conversations)."
        )
    head = "no head" if version is None else f"head version {version}"
    return "\n".join(
        [*lines, f"Drafting with {head} and {status['index']['tokens']} indexed tokens."]
    )
