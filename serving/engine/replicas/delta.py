"""What one replica passes on to the others, so that all learn from all the traffic."""

from dataclasses import dataclass
from typing import Any

from datastore.records import Trace

MAX_REPLIES = 256  # in one delta: indexing them holds up a step


@dataclass(frozen=True)
class ReplicaDelta:
    """What a replica has learned from its own requests since its last delta."""

    replies: list[Trace]
    arm_stats: dict[str, Any]  # in the form of the tuner's saved state
