"""Turns timed rounds into the figures of a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NotRequired, TypedDict

from pipeline.bench.harness import Measurement, PassCounts, TextMatch
from pipeline.bench.servers.timing import RoundResult
from pipeline.bench.stats import Interval, Quartiles, quartiles, speed_up
from serving.core.status import ServerStatus

MIN_LOOP_LENGTH = 8  # characters
ABLATIONS = ("indexes", "untrained")


class ContestantFigures(TypedDict):
    requests: int
    tokens_per_second: Quartiles  # for one client, after its first token
    first_token_seconds: Quartiles
    total_seconds: Quartiles
    speed_up: Interval  # of that decoding, over "plain"
    throughput: float  # tokens a second for all clients together, with prefill
    throughput_gain: Interval
    tokens_per_pass: float | None
    rows_per_pass: float | None
    peak_bytes: int | None
    same_text: int  # replies that were equal to those of "plain"
    looping: int
    ours: bool  # it is a draftloop server, not a peer
    # The decoding speed of "plain" and of "learned", over that of a peer or an ablation.
    plain_lead: NotRequired[Interval]
    learned_lead: NotRequired[Interval]


class CellFigures(TypedDict):
    clients: int
    temperature: float
    repeats: int
    contestants: dict[str, ContestantFigures]


class Report(TypedDict):
    name: str
    settings: dict[str, object]
    cells: list[CellFigures]
    status: ServerStatus  # the learned server's


def loops(text: str) -> bool:
    """Tell whether a reply ends by saying one thing three times, which flatters any drafter."""
    lengths = range(MIN_LOOP_LENGTH, len(text) // 3 + 1)
    return any(text[-2 * n :] == text[-3 * n : -n] for n in lengths)


def summarise(results: Mapping[str, Sequence[RoundResult]]) -> dict[str, ContestantFigures]:
    """Work out each contestant's figures. "plain" and "learned" must be among them."""
    figures = {}
    for name, rounds in results.items():
        figures[name] = own = _compare(rounds, results["plain"])
        if not own["ours"] or name in ABLATIONS:
            own["plain_lead"] = speed_up(_decoding(results["plain"]), _decoding(rounds))
            own["learned_lead"] = speed_up(_decoding(results["learned"]), _decoding(rounds))
    return figures


def _compare(rounds: Sequence[RoundResult], plain: Sequence[RoundResult]) -> ContestantFigures:
    replies = [reply for result in rounds for reply in result.replies]
    counts = PassCounts.of(sum((result.counts for result in rounds), Counter[str]()))
    ours = counts.passes > 0
    return ContestantFigures(
        requests=len(replies),
        tokens_per_second=quartiles(
            reply.decoded / reply.decode_seconds for reply in replies if reply.decoded
        ),
        first_token_seconds=quartiles(reply.first_token_seconds for reply in replies),
        total_seconds=quartiles(
            reply.first_token_seconds + reply.decode_seconds for reply in replies
        ),
        speed_up=speed_up(_decoding(rounds), _decoding(plain)),
        throughput=sum(reply.tokens for reply in replies) / sum(each.seconds for each in rounds),
        throughput_gain=speed_up(_throughput(rounds), _throughput(plain)),
        tokens_per_pass=counts.tokens_per_pass if ours else None,
        rows_per_pass=counts.rows_per_pass if ours else None,
        peak_bytes=max(result.peak_bytes for result in rounds) or None,
        same_text=TextMatch.of(_texts(rounds), _texts(plain)).same,
        looping=sum(map(loops, _texts(rounds))),
        ours=ours,
    )


def _decoding(rounds: Sequence[RoundResult]) -> list[Measurement]:
    return [result.decoding for result in rounds]


def _throughput(rounds: Sequence[RoundResult]) -> list[Measurement]:
    return [result.throughput for result in rounds]


def _texts(rounds: Sequence[RoundResult]) -> list[str]:
    return [reply.text for result in rounds for reply in result.replies]
