"""Which eval requests a benchmark sends together, at which load and temperature."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from conf.schema import Config
from pipeline.traffic.request_log import LoggedRequest

LEAST_HEATS = 4  # for an interval that means something


@dataclass(frozen=True)
class Cell:
    clients: int
    temperature: float
    heats: list[list[LoggedRequest]]  # the requests of a heat are sent at once
    repeats: int  # requests that contestants have been sent before


def _heats(config: Config, clients: int) -> int:
    return max(-(-config.eval_limit // clients), min(LEAST_HEATS, config.eval_limit))


def requests_needed(config: Config) -> int:
    """For no request to be sent twice, since a peer may remember its reply."""
    return len(config.temperature) * sum(n * _heats(config, n) for n in config.clients)


def cells(config: Config, exam: Sequence[LoggedRequest]) -> Iterator[Cell]:
    requests, sent = enumerate(cycle(exam)), 0
    for clients in dict.fromkeys(config.clients):
        for temperature in dict.fromkeys(config.temperature):
            count = clients * _heats(config, clients)
            chosen = [
                replace(request, body=request.body | {"temperature": temperature, "seed": seed})
                for seed, request in islice(
                    requests, min(count, len(exam)) if clients == 1 else count
                )
            ]
            sent += len(chosen)
            heats = [chosen[start : start + clients] for start in range(0, len(chosen), clients)]
            yield Cell(clients, temperature, heats, min(max(sent - len(exam), 0), len(chosen)))
