"""The types of /admin/status, from each part's own figures up to `ServerStatus`.

The keys of the TypedDicts are public, so they keep their names.
"""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, Required, TypedDict

from datastore.records import TraceStoreStatus


class SchedulerStatus(TypedDict):
    backend: str
    context: int
    running: int
    waiting: int
    cache_used: float
    preemptions: int
    admitted_tokens: int
    reused_tokens: int
    prompt_tokens: int
    generated_tokens: int
    replicas: NotRequired[int]  # that are serving, if these are their totals


class SpeculationStatus(TypedDict):
    """Totals over the passes after each request's first token."""

    passes: int
    tokens: int
    drafts: int
    drafted: int
    accepted: int
    drafting_seconds: float
    seconds: float  # of the steps that could draft
    plain_seconds: float  # the cost model's estimate for decoding the same tokens plainly
    by_source: dict[str, int]  # accepted tokens
    drafted_by_source: dict[str, int]
    by_position: dict[int, int]  # accepted tokens


class DrafterStatus(TypedDict):
    version: int | None
    asked: int  # next tokens that this version has had to guess
    right: int  # those that were among its proposals


class IndexStatus(TypedDict):
    tokens: int
    table_entries: int


class TunerStatus(TypedDict):
    pass_seconds: dict[int, float]  # by the number of tokens in the pass
    arms: dict[str, Any]  # the tuner's saved state
    draft_costs: dict[str, float]  # of a pass of each drafter that has run, in the target's passes
    set_aside: dict[str, str]  # the error of each proposer that has failed


class EngineStatus(TypedDict):
    """What an engine reports between two steps, or the totals of several replicas."""

    engine: SchedulerStatus
    speculation: SpeculationStatus
    drafter: DrafterStatus
    index: IndexStatus
    tuner: TunerStatus


class ReplicaStatus(TypedDict):
    name: str
    node: str
    drafter: int | None  # its version
    index_tokens: int
    running: int
    waiting: int
    generated_tokens: int


@dataclass(frozen=True)
class ReplicaSetStatus:
    replicas: list[ReplicaStatus]  # those that are serving
    restarts: int
    shortage: str | None  # set if fewer are serving than were asked for


@dataclass(frozen=True)
class EngineReport:
    """The answer of one engine, or of the replicas' coordinator."""

    status: EngineStatus | None  # None until a new coordinator has heard from a replica
    replica_set: ReplicaSetStatus | None = None


@dataclass(frozen=True)
class StorageStatus:
    traces: TraceStoreStatus
    save_error: str | None = None  # of the last attempt to save the engine's state to home


# What a trainer may be waiting for.
WAIT_REASONS = {
    "traces": "more requests to train on (train.min_traces)",
    "held_out": "more held-out conversations (gate.min_conversations)",
    "traffic": "new traffic, as it has trained on all that there is",
    "plateau": "more or other traffic, as training has stopped paying",
    "engine": "the engine to have time for its requests",
    "unpin": "`draftloop drafters unpin`",
}


DrafterAction = Literal["pin", "unpin", "rollback"]


class VersionStatus(TypedDict):
    """A version in the registry."""

    version: int
    kind: str
    time: float
    fate: str  # champion, pinned, superseded, reserve or rejected
    reason: str | None  # for the last two
    tokens_per_pass: float | None  # of the drafter alone, on held-out traces


class GateDecisions(TypedDict):
    promoted: int
    declined: int


class TrainingStatus(TypedDict, total=False):
    """What a trainer reports. Unless it is running, most of the keys are absent."""

    state: Required[str]
    error: Required[str | None]
    steps: Required[int | None]  # None while it is unreachable
    registry_error: str | None
    waiting_for: str | None  # a key of WAIT_REASONS, unless it is at work
    waiting_reason: str | None  # the same in words
    practice_traces: int
    silent_seconds: float | None  # since its last sign of life; None while it starts
    steps_owed: int
    asleep: bool
    drift: float
    shifts: int
    training_traces: int
    held_out_traces: int
    decisions: GateDecisions
    rollbacks: int
    candidates: list[dict[str, Any]]  # each one's time, step and version, and the gate's metrics
    versions: list[VersionStatus]


class SupervisedTrainerStatus(TrainingStatus):
    restarts: int


class SupervisedEngineStatus(SchedulerStatus):
    restarts: int


class PartsStatus(TypedDict):
    """What is wrong with each part, or None if it is well."""

    engine: str | None
    traces: str | None
    home: str | None
    trainer: str | None
    registry: str | None
    drafting: str | None
    erasure: str | None
    replicas: NotRequired[str | None]
    front_ends: NotRequired[str | None]
    keys: NotRequired[str | None]  # added by the HTTP layer, if it requires API keys


class ServerStatus(TypedDict):
    model: NotRequired[str]  # added by the HTTP layer
    parts: PartsStatus
    engine: SupervisedEngineStatus
    speculation: SpeculationStatus
    drafter: DrafterStatus
    index: IndexStatus
    tuner: TunerStatus
    traces: TraceStoreStatus
    trainer: SupervisedTrainerStatus
    replicas: NotRequired[list[ReplicaStatus]]
