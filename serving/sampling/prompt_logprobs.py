"""Scores a prompt's own tokens, from the logits of its prefill."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from serving.core.batch import Segment
from serving.core.sequence import SequenceState
from serving.sampling.host import logprobs


def rows_to_score(segments: Mapping[SequenceState, Segment]) -> dict[int, SequenceState]:
    """Return the rows of a pass whose logits score a prompt's next token, with their sequences.

    A preempted sequence computes its first rows again, and those are not scored twice.
    """
    rows: dict[int, SequenceState] = {}
    first_row = 0
    for seq, segment in segments.items():
        if seq.needs_prompt_logits:
            end = min(segment.trunk, seq.prompt_length - 1)
            for position in range(len(seq.prompt_logprobs), end):
                rows[first_row + position - segment.start] = seq
        first_row += segment.count
    return rows


def score_prompts(owners: Sequence[SequenceState], logits: Tensor) -> None:
    """Add each row's logprobs to the sequence that owns it."""
    for seq, row in zip(owners, logits.float().cpu().numpy(), strict=True):
        token = seq.tokens[len(seq.prompt_logprobs) + 1]
        scored = logprobs(row, token, seq.sampling.prompt_logprobs or 0)
        seq.prompt_logprobs.append(replace(scored, rank=int((row > row[token]).sum()) + 1))
