"""Which eval requests a benchmark sends together, at which load and temperature."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from conf.schema import Config
from pipeline.traffic.request_log import LoggedRequest

MIN_ROUNDS = 4  # for an interval that means something


@dataclass(frozen=True)
class Cell:
    """One load at one temperature. The report has a table for each."""

    clients: int
    temperature: float
    rounds: list[list[LoggedRequest]]  # the requests of a round are sent at once
    repeats: int  # how many of its requests the contestants have been sent before


def requests_needed(config: Config) -> int:
    """Count the eval requests with which none is sent twice, since a peer may remember a reply."""
    per_temperature = sum(clients * _num_rounds(config, clients) for clients in config.clients)
    return len(config.temperature) * per_temperature


def cells(config: Config, eval_set: Sequence[LoggedRequest]) -> Iterator[Cell]:
    """Deal the eval requests out to the cells, starting over if they run out."""
    numbered = enumerate(cycle(eval_set))
    sent = 0
    for clients in dict.fromkeys(config.clients):
        for temperature in dict.fromkeys(config.temperature):
            count = clients * _num_rounds(config, clients)
            if clients == 1:
                count = min(count, len(eval_set))
            requests = [
                replace(request, body=request.body | {"temperature": temperature, "seed": seed})
                for seed, request in islice(numbered, count)
            ]
            sent += count
            rounds = [requests[start : start + clients] for start in range(0, count, clients)]
            repeats = min(max(sent - len(eval_set), 0), count)
            yield Cell(clients, temperature, rounds, repeats)


def _num_rounds(config: Config, clients: int) -> int:
    return max(math.ceil(config.eval_limit / clients), min(MIN_ROUNDS, config.eval_limit))
