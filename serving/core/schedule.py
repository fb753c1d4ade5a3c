"""The scheduler's decision for one step."""

from dataclasses import dataclass

from serving.core.sequence import SequenceState


@dataclass(frozen=True)
class ScheduledBatch:
    num_tokens: dict[SequenceState, int]  # of each sequence's own tokens, to compute in this pass
    may_draft: list[SequenceState]  # those that also have KV cache slots for a draft
    # The sequences that will be decoding once their prompts are in. Drafts delay them all.
    load: int
