"""Adds up the statuses of several replicas, so that they read as one engine's."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from serving.core.status import DrafterStatus, EngineStatus, SpeculationStatus

Key = TypeVar("Key")


class ReplicaTotals:
    """Counters include the replicas that have gone, as a total that fell would read as a reset."""

    def __init__(self) -> None:
        self._retired: list[EngineStatus] = []  # at most one, which holds the counters of all
        self._template: EngineStatus | None = None  # gives the figures that cannot be added up

    def retire(self, status: EngineStatus) -> None:
        """Keep the counters of a replica that has gone."""
        self._retired = [_with_counters(status, [*self._retired, status])]

    def combine(self, live: Sequence[EngineStatus]) -> EngineStatus | None:
        """Return the status of the whole, or None if no live replica has been seen yet.

        The backend, the index and the tuner are those of the first, or the last to have been it.
        """
        if live:
            self._template = live[0]
        if self._template is None:
            return None
        total = _with_counters(self._template, [*self._retired, *live])
        engines = [status["engine"] for status in live]
        total["engine"]["running"] = sum(engine["running"] for engine in engines)
        total["engine"]["waiting"] = sum(engine["waiting"] for engine in engines)
        total["engine"]["cache_used"] = 0.0
        if engines:
            total["engine"]["cache_used"] = fmean(engine["cache_used"] for engine in engines)
            total["engine"]["context"] = min(engine["context"] for engine in engines)
        total["drafter"] = _newest_drafter([status["drafter"] for status in live])
        return total


def _with_counters(template: EngineStatus, statuses: Sequence[EngineStatus]) -> EngineStatus:
    """Return a copy of the template whose counters are the sums of the statuses'."""
    engines = [status["engine"] for status in statuses]
    return {
        **template,
        "engine": {
            **template["engine"],
            "preemptions": sum(engine["preemptions"] for engine in engines),
            "admitted_tokens": sum(engine["admitted_tokens"] for engine in engines),
            "reused_tokens": sum(engine["reused_tokens"] for engine in engines),
            "prompt_tokens": sum(engine["prompt_tokens"] for engine in engines),
            "generated_tokens": sum(engine["generated_tokens"] for engine in engines),
        },
        "speculation": _sum_speculation([status["speculation"] for status in statuses]),
    }


def _sum_speculation(parts: Sequence[SpeculationStatus]) -> SpeculationStatus:
    return {
        "passes": sum(part["passes"] for part in parts),
        "tokens": sum(part["tokens"] for part in parts),
        "drafts": sum(part["drafts"] for part in parts),
        "drafted": sum(part["drafted"] for part in parts),
        "accepted": sum(part["accepted"] for part in parts),
        "drafting_seconds": sum(part["drafting_seconds"] for part in parts),
        "seconds": sum(part["seconds"] for part in parts),
        "plain_seconds": sum(part["plain_seconds"] for part in parts),
        "by_source": _sum_by_key(part["by_source"] for part in parts),
        "drafted_by_source": _sum_by_key(part["drafted_by_source"] for part in parts),
        "by_position": _sum_by_key(part["by_position"] for part in parts),
    }


def _sum_by_key(parts: Iterable[Mapping[Key, int]]) -> dict[Key, int]:
    total: Counter[Key] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def _newest_drafter(drafters: Sequence[DrafterStatus]) -> DrafterStatus:
    """Return the newest version in service, with the counts of the replicas that serve it."""
    version = max((drafter["version"] for drafter in drafters if drafter["version"]), default=None)
    serving = [drafter for drafter in drafters if drafter["version"] == version]
    return {
        "version": version,
        "asked": sum(drafter["asked"] for drafter in serving),
        "right": sum(drafter["right"] for drafter in serving),
    }
