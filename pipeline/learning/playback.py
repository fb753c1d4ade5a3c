"""Plays requests to a server and waits for it to learn from them, showing progress."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import httpx

from conf.errors import UserError
from conf.schema import Config
from pipeline.launch.server import RunningServer
from pipeline.progress import ProgressBar
from pipeline.traffic.http_client import RefusedError, connect, send
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import LoggedRequest, OnSkip
from serving.core.status import ServerStatus


class Load(NamedTuple):
    requests: int
    clients: int  # that send them at once


# The trainer catches up after this many, while their features are still stored.
REQUESTS_PER_ROUND = 512
DEFAULT_CLIENTS = 16
FINAL_LOADS = (Load(32, clients=16), Load(16, clients=4), Load(24, clients=1))
QUIET_SECONDS = 2.5  # training that ends sooner gets no progress bar


async def replay_and_train(
    server: RunningServer,
    requests: Iterable[LoggedRequest],
    count: int,
    config: Config,
    on_skip: OnSkip,
    cursor: LogCursor | None = None,
) -> ServerStatus:
    """Serve `count` requests in rounds, train after each round, and return the server's status."""
    trainer = await server.runtime.trainer_status()
    if trainer["state"] == "failing":
        raise UserError(f"the trainer cannot start: {trainer['error']}")
    remaining = with_temperatures(requests, config)
    served = 0
    async with connect(server.url) as client:
        for loads in _plan_rounds(count, config.engine.max_requests or DEFAULT_CLIENTS):
            for size, clients in loads:
                with ProgressBar(f"Serving {size} requests, {clients} at a time", size) as bar:
                    batch = islice(remaining, size)
                    served += await send_requests(client, batch, clients, on_skip, bar, cursor)
            await _wait_for_training(server)
    resumed = cursor is not None and cursor.played > 0
    if count and not served and not resumed:
        raise UserError("the server refused every request")
    return await server.runtime.status()


def _plan_rounds(count: int, clients: int) -> list[list[Load]]:
    """Divide the requests into rounds.

    Most go at full load, which is quickest. The last round, a quarter of them at most, lets the
    tuner and the calibration meet the trained drafter at each load.
    """
    scale = min(count / 4 / sum(load.requests for load in FINAL_LOADS), 1)
    final = [Load(int(load.requests * scale), load.clients) for load in FINAL_LOADS]
    bulk = count - sum(load.requests for load in final)
    rounds = [
        [Load(min(REQUESTS_PER_ROUND, bulk - start), clients)]
        for start in range(0, bulk, REQUESTS_PER_ROUND)
    ]
    return [*rounds, [load for load in final if load.requests]]


def with_temperatures(requests: Iterable[LoggedRequest], config: Config) -> Iterator[LoggedRequest]:
    """Give the configured temperatures, in turn, to the requests that have none."""
    for request, temperature in zip(requests, cycle(config.temperature or [0]), strict=False):
        yield replace(request, body={"temperature": temperature, **request.body})


async def send_requests(
    client: httpx.AsyncClient,
    requests: Iterator[LoggedRequest],
    clients: int,
    on_skip: OnSkip,
    bar: ProgressBar,
    cursor: LogCursor | None = None,
) -> int:
    """Send the requests, `clients` at a time, and return how many the server accepted."""
    if cursor:
        requests = cursor.track(requests)

    async def one_client() -> int:
        served = 0
        for request in requests:
            try:
                await send(client, request.route, request.body)
                served += 1
            except RefusedError as reason:
                on_skip(request.where, reason)
            bar.advance()
            if cursor:
                cursor.finish(request)
        return served

    return sum(await asyncio.gather(*(one_client() for _ in range(clients))))


async def _wait_for_training(server: RunningServer) -> None:
    """Wait until the trainer has learned what it can from the requests so far."""
    runtime = server.runtime
    caught_up = asyncio.create_task(runtime.catch_up())
    try:
        await asyncio.wait([caught_up], timeout=QUIET_SECONDS)
        status = await runtime.trainer_status()
        if not caught_up.done():
            with ProgressBar("Training the drafter", status.get("steps_owed", 0)) as bar:
                while not caught_up.done():
                    await asyncio.wait([caught_up], timeout=1)
                    steps_before = status["steps"]
                    status = await runtime.trainer_status()
                    if status["steps"] and steps_before is not None:
                        bar.advance(max(status["steps"] - steps_before, 0))
        await caught_up
    finally:
        caught_up.cancel()
    status = await runtime.trainer_status()
    if error := status["error"] or status.get("registry_error"):
        raise UserError(f"training failed: {error}")


def describe_learning(status: ServerStatus) -> str:
    """Summarise a server's status: each candidate's result at the gate, and what now drafts."""
    trainer = status["trainer"]
    version = status["drafter"]["version"]
    lines = []
    if candidates := trainer.get("candidates"):
        lines.append(
            "Candidates at the gate (held out: tokens per pass of the drafter alone,"
            " and the estimated speed-up with the indexes):"
        )
        lines += map(_describe_candidate, candidates)
    elif trainer.get("waiting_for") in ("traces", "held_out"):
        lines.append(
            f"Too few requests to train a drafter: {trainer['training_traces']} to learn from and"
            f" {trainer['held_out_traces']} held out (train.min_traces, gate.min_conversations)."
        )
    if trainer.get("asleep"):
        lines.append("Learning has reached a plateau, and waits for more or other traffic.")
    drafter = "no trained drafter" if version is None else f"version {version}"
    lines.append(f"Drafting with {drafter} and {status['index']['tokens']} indexed tokens.")
    return "\n".join(lines)


def _describe_candidate(candidate: dict[str, Any]) -> str:
    version = candidate["version"]
    outcome = f"promoted as version {version}" if version else "not promoted"
    if not version and candidate["candidate_speed_up"] > candidate["champion_speed_up"]:
        outcome += ": the gain is within the noise"
    elif not version:
        outcome += ": it is no faster"
    return (
        f"  step {candidate['step']:>5}, {candidate['kind']}:"
        f" {candidate['candidate_tokens_per_pass']:.2f} against"
        f" {candidate['champion_tokens_per_pass']:.2f}, {candidate['candidate_speed_up']:.2f}x"
        f" against {candidate['champion_speed_up']:.2f}x, {outcome}"
    )
