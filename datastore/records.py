"""What the engine reports about a finished request."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from conf.errors import UserError

FORMAT = 1


def check_format(found: object, supported: int, what: str) -> None:
    if str(found) != str(supported):
        raise UserError(f"{what} has format {found}, and this draftloop reads format {supported}")


@dataclass(frozen=True)
class Trace:
    id: str  # also names its features
    tenant: str
    conversation: int  # equal for all turns and repeats of one conversation
    tokens: list[int]  # the prompt, then the reply
    prompt_length: int
    temperature: float
    seed: int
    finished: float = 0.0  # seconds since 1970
    shared: bool = True  # otherwise only its tenant's own adapter may learn from it

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]


@dataclass
class Acceptance:
    """Counts for the passes after a request's first token. Discarded tokens are left out."""

    passes: int = 0
    tokens: int = 0
    drafts: int = 0  # passes that had a draft
    drafted: int = 0
    accepted: int = 0
    by_source: dict[str, int] = field(default_factory=dict)  # who was surest of an accepted token
    drafter_version: int | None = None


def encode(record: Trace | Acceptance, **extra: object) -> bytes:
    return json.dumps({"format": FORMAT, **extra, **asdict(record)}, separators=(",", ":")).encode()


def decode(payload: bytes) -> dict[str, Any]:
    fields = json.loads(payload)
    check_format(fields.pop("format", None), FORMAT, "a stored trace")
    return fields
