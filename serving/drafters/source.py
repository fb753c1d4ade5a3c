"""What a source of drafts must do. Nothing that it does can change the text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from serving.drafters.tree import Node
from serving.engine.job import Job


@dataclass(frozen=True, slots=True)
class Opinion:
    chances: dict[int, float]  # of a few tokens, summing to at most 1
    grade: int = 0  # the kind of evidence, such as a match's length; calibrated apart


class Source(ABC):
    name: str
    costly = False  # the tuner also tries drafting without it
    scratch_slots = 0  # cache slots that it needs past a job's newest token

    @property
    def ready(self) -> bool:
        return True

    @abstractmethod
    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        """What may follow each node. A step asks for all its roots, then one depth at a time."""

    @abstractmethod
    def release(self, job: Job) -> None:
        """The job has ended, or lost its pages."""

    def learn(self, job: Job) -> None:  # noqa: B027
        """The job has ended, and allows learning from its reply."""
