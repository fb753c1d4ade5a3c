"""Finds what a pass of each number of rows costs in another server."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import httpx

from conf.errors import UserError, redact
from conf.keys import upstream_key
from conf.schema import Config, server_root

MAX_ROWS = 9
SWEEPS = 7
TIMEOUT_SECONDS = 60
TOKENS = range(300, 1000)  # ordinary ones, in any vocabulary


class RowCosts(NamedTuple):
    seconds: Sequence[float]  # of passes with 1, 2, 3… rows, in any unit
    source: str  # in words


def find_row_costs(config: Config, assumed: Sequence[float]) -> RowCosts:
    if config.row_costs:
        return RowCosts(config.row_costs, "as row_costs gives them")
    if config.upstream:
        return RowCosts(measure(config.upstream, upstream_key(config.api)), "measured on upstream")
    return RowCosts(assumed, "assumed; give upstream=URL to measure them, or row_costs")


def measure(url: str, key: str | None) -> list[float]:
    """Time completions of one token, after prompts of so many random tokens: each is one pass."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    samples: list[list[float]] = [[] for _ in range(MAX_ROWS)]
    try:
        with httpx.Client(
            base_url=server_root(url), headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False
        ) as client:
            model = client.get("/v1/models").raise_for_status().json()["data"][0]["id"]
            for _ in range(SWEEPS):
                for rows, own in enumerate(samples, 1):
                    body = {"model": model, "prompt": random.sample(TOKENS, rows), "max_tokens": 1}
                    own.append(_seconds(client, body))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(redact(f"cannot time upstream: {reason}; give row_costs")) from None
    return [statistics.median(own) for own in samples]


def _seconds(client: httpx.Client, body: dict[str, object]) -> float:
    started_at = time.perf_counter()
    response = client.post("/v1/completions", json=body | {"temperature": 0}).raise_for_status()
    seconds = time.perf_counter() - started_at
    # llama.cpp tells the pass's own time.
    return response.json().get("timings", {}).get("prompt_ms", 0) / 1000 or seconds
