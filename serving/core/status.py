"""The parts of /admin/status. Their keys are public, so they keep their names."""

from typing import Any, TypedDict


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
    pass_seconds: dict[int, float]  # by the number of rows
    arms: dict[str, Any]


class EngineStatus(TypedDict):
    engine: SchedulerStatus
    speculation: SpeculationStatus
    drafter: DrafterStatus
    index: IndexStatus
    tuner: TunerStatus


class GateDecisions(TypedDict):
    promoted: int
    declined: int


class TrainingStatus(TypedDict):
    """What a running trainer reports of itself."""

    state: str
    error: str | None
    registry_error: str | None
    silent_seconds: float
    steps: int
    steps_owed: int
    asleep: bool
    drift: float
    shifts: int
    training_traces: int
    held_out_traces: int
    decisions: GateDecisions
    rollbacks: int
    candidates: list[dict[str, Any]]
