"""Says in words what a server has learned."""

from collections import Counter
from typing import Any

from serving.core.status import ServerStatus


def describe_intake(counts: Counter[str]) -> str:
    """Say where the replies came from. `counts` are an `Intake`'s."""
    text = f"Learned from {counts['logged']} logged replies, and {counts['answered']} new ones."
    if counts["unlikely"]:
        text += (
            f" The model found {counts['unlikely']} logged replies unlikely, as if another model"
            " had written them; replies=logged takes them all the same."
        )
    return text


def describe_learning(status: ServerStatus) -> str:
    """Summarise a server's status: each candidate's result at the gate, and what now drafts."""
    trainer = status["trainer"]
    version = status["drafter"]["version"]
    lines = []
    if candidates := trainer.get("candidates"):
        lines.append(
            "Candidates at the gate (held out: tokens per pass of the drafter alone,"
            " and the estimated speed-up with the indexes):"
        )
        lines += map(_describe_candidate, candidates)
    elif trainer.get("waiting_for") in ("traces", "held_out"):
        lines.append(
            f"Too few requests to train a drafter: {trainer['training_traces']} to learn from and"
            f" {trainer['held_out_traces']} held out (train.min_traces, gate.min_conversations)."
        )
    if trainer.get("asleep"):
        lines.append("Learning has reached a plateau, and waits for more or other traffic.")
    drafter = "no trained drafter" if version is None else f"version {version}"
    lines.append(f"Drafting with {drafter} and {status['index']['tokens']} indexed tokens.")
    return "\n".join(lines)


def _describe_candidate(candidate: dict[str, Any]) -> str:
    version = candidate["version"]
    outcome = f"promoted as version {version}" if version else "not promoted"
    if not version and candidate["candidate_speed_up"] > candidate["champion_speed_up"]:
        outcome += ": the gain is within the noise"
    elif not version:
        outcome += ": it is no faster"
    return (
        f"  step {candidate['step']:>5}, {candidate['kind']}:"
        f" {candidate['candidate_tokens_per_pass']:.2f} against"
        f" {candidate['champion_tokens_per_pass']:.2f}, {candidate['candidate_speed_up']:.2f}x"
        f" against {candidate['champion_speed_up']:.2f}x, {outcome}"
    )
