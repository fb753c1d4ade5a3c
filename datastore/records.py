"""The records that the engine makes of a finished request, and their stored form."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict, TypeVar

from conf.errors import UserError

T = TypeVar("T")

FORMAT = 1
TRACED_FEATURES = 1024  # a longer request's trace has the features of only its last tokens


def check_format(found: object, supported: int, what: str) -> None:
    """Raise UserError unless `what` is stored in the supported format."""
    if str(found) != str(supported):
        raise UserError(f"{what} has format {found}, and this draftloop reads format {supported}")


def scope_of(tenant: str, lora: str) -> str:
    """Name the requests that share indexes and a prefix cache: one tenant's, to one adapter."""
    return f"{tenant} {lora}" if lora else tenant


def drop_tenant(by_scope: dict[str, Any], tenant: str) -> None:
    for scope in [scope for scope in by_scope if scope.partition(" ")[0] == tenant]:
        del by_scope[scope]


def evict_idle_scopes(
    by_scope: dict[str, T], used: str, size: Callable[[T], int], cap: int
) -> None:
    """Mark a scope as just used, and drop the least recently used until the rest fit the cap."""
    if used in by_scope:
        by_scope[used] = by_scope.pop(used)
    total = sum(map(size, by_scope.values()))
    while total > cap and len(by_scope) > 1:
        total -= size(by_scope.pop(next(iter(by_scope))))


@dataclass(frozen=True)
class Trace:
    """A finished request: its text, and what is needed to reproduce its sampling."""

    id: str  # also names its features
    tenant: str
    conversation: int  # equal for all turns and repeats of one conversation
    tokens: list[int]  # the prompt, then the reply
    prompt_length: int
    temperature: float
    seed: int
    finished: float = 0.0  # seconds since 1970
    shared: bool = True  # otherwise only its tenant's own topic adapter may learn from it
    lora: str = ""  # the fingerprint of the LoRA adapter that wrote it, if any

    @property
    def scope(self) -> str:
        return scope_of(self.tenant, self.lora)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]


@dataclass
class Acceptance:
    """How well a request was drafted, over the forward passes after its first token.

    Tokens that were discarded are left out.
    """

    passes: int = 0
    tokens: int = 0
    drafts: int = 0  # passes that had a draft
    drafted: int = 0
    accepted: int = 0
    # Accepted tokens, by the proposer that gave each the highest probability.
    by_source: dict[str, int] = field(default_factory=dict)
    drafter_version: int | None = None  # the one being served when the request finished


class TraceStoreStatus(TypedDict):
    """The `traces` part of /admin/status."""

    stored: int | None  # None while the store does not answer
    bytes: int | None
    dropped: int
    unsampled: int
    error: str | None


def encode(record: Trace | Acceptance, **extra: object) -> bytes:
    """Serialise a record and some extra fields as compact JSON."""
    return json.dumps({"format": FORMAT, **extra, **asdict(record)}, separators=(",", ":")).encode()


def decode(payload: bytes) -> dict[str, Any]:
    """Return the fields that `encode` wrote. Raise UserError if they are in another format."""
    fields = json.loads(payload)
    check_format(fields.pop("format", None), FORMAT, "a stored trace")
    return fields
