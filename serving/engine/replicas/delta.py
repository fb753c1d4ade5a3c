"""What one replica passes on to the others, so that all learn from all the traffic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datastore.records import Trace
from serving.spec_decode.proposers.token_table import ObservedTree

MAX_REPLIES = 256  # in one delta: indexing them holds up a step
CALIBRATION_PASSES = (
    1024  # that a replica drafts for, between two deltas that carry its calibration
)


@dataclass(frozen=True)
class ReplicaDelta:
    """What a replica has learned from its own requests since its last delta."""

    replies: list[Trace]
    arm_stats: dict[str, Any]  # in the form of the tuner's saved state
    trees: Sequence[ObservedTree] = ()  # for the token table
    calibration: list[Any] | None = None  # the calibrator's whole state, now and then
