"""Scores the tokens of a prompt or of a logged reply, from the logits of their prefill."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from serving.core.batch import Segment
from serving.core.sequence import SequenceState
from serving.sampling.host import logprobs
from serving.sampling.logged_reply import score_token


def rows_to_score(segments: Mapping[SequenceState, Segment]) -> dict[int, SequenceState]:
    """Return the rows of a pass whose logits score a prompt's next token, with their sequences.

    A preempted sequence computes its first rows again, and those are not scored twice.
    """
    rows: dict[int, SequenceState] = {}
    first_row = 0
    for seq, segment in segments.items():
        if unscored := seq.unscored:
            for position in range(unscored.start, min(segment.trunk, unscored.stop)):
                rows[first_row + position - segment.start] = seq
        first_row += segment.count
    return rows


def score_prompts(owners: Sequence[SequenceState], logits: Tensor) -> None:
    """Add each row's score to the sequence that owns it."""
    for seq, row in zip(owners, logits.float().cpu().numpy(), strict=True):
        if reply := seq.request.logged_reply:
            token = reply[len(seq.reply_scores)]
            seq.reply_scores.append(score_token(row, token, seq.sampling.temperature))
            continue
        token = seq.tokens[len(seq.prompt_logprobs) + 1]
        scored = logprobs(row, token, seq.sampling.prompt_logprobs or 0)
        seq.prompt_logprobs.append(replace(scored, rank=int((row > row[token]).sum()) + 1))
