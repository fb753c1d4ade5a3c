"""What replicas tell each other, and their statuses as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datastore.records import Trace

MOST_REPLIES = 256  # in one telling: indexing them holds up a step
COUNTERS = ("preemptions", "admitted_tokens", "reused_tokens", "prompt_tokens", "generated_tokens")

Status = dict[str, Any]


@dataclass(frozen=True)
class ReplicaDelta:
    """What one has learned by itself since it last told."""

    replies: list[Trace]
    arm_stats: dict[str, Any]  # as the tuner's state


def add(*parts: Status) -> Status:
    """Sums their numbers, at any depth."""
    total: Status = {}
    for part in parts:
        for key, value in part.items():
            nested = isinstance(value, dict)
            total[key] = add(total.get(key, {}), value) if nested else total.get(key, 0) + value
    return total


def counters(status: Status) -> Status:
    """What must outlast a replica, as a total that fell would read as a reset."""
    engine = {name: status["engine"][name] for name in COUNTERS}
    return {"engine": engine, "speculation": status["speculation"]}


def combine(live: Sequence[Status], gone: Status, like: Status) -> Status:
    """The drafter is the newest one in service. `like` gives what cannot be added up."""
    total = add(gone, *map(counters, live))
    queues = {name: sum(each["engine"][name] for each in live) for name in ("running", "waiting")}
    used = sum(each["engine"]["cache_used"] for each in live) / max(len(live), 1)
    context = min(each["engine"]["context"] for each in live or [like])
    drafters = [each["drafter"] for each in live]
    version = max((each["version"] for each in drafters if each["version"]), default=None)
    guesses = {
        name: sum(each[name] for each in drafters if each["version"] == version)
        for name in ("asked", "right")
    }
    return like | {
        "engine": like["engine"]
        | total["engine"]
        | queues
        | {"cache_used": used, "context": context},
        "speculation": total["speculation"],
        "drafter": {"version": version, **guesses},
    }
