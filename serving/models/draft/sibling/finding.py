"""Finds a sibling for a target, and tells whether a copy of the target could draft too."""

import logging
from typing import NamedTuple

from conf.errors import UserError, summary
from serving.models.footprint import bits_per_weight
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import NotOnDiskError
from serving.models.loader.loading import open_checkpoint
from serving.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class KnownSibling(NamedTuple):
    name: str
    weights: float  # that a pass reads


# The smallest chat model of each line, by the family and the vocabulary's size of its targets.
KNOWN_SIBLINGS = {
    ("llama", 49152): KnownSibling("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    ("llama", 128256): KnownSibling("meta-llama/Llama-3.2-1B-Instruct", 1236e6),
    ("qwen2", 151936): KnownSibling("Qwen/Qwen2.5-0.5B-Instruct", 494e6),
    ("qwen2", 152064): KnownSibling("Qwen/Qwen2.5-0.5B-Instruct", 494e6),
    ("qwen3", 151936): KnownSibling("Qwen/Qwen3-0.6B", 596e6),
}
SIBLING_BITS = 5.3
MAX_SIZE_RATIO = 0.24  # of the bytes that a pass reads; a larger sibling costs what it gains
MIN_SHARED_TOKENS = 0.99  # a fine-tune often renames a few special ones
MIN_SELF_DRAFT_WEIGHTS = 250e6  # that a pass reads; with fewer, fixed costs take much of the gain
MAX_COPY_TO_SIBLING = 4  # in weights; a copy that is larger still is not worth trying beside it


def open_sibling(name: str, tokenizer: Tokenizer, *, fetch: bool = True) -> Checkpoint:
    """Open a model, and refuse it unless it has this tokenizer's vocabulary."""
    sibling = open_checkpoint(name, fetch=fetch, drafter=True)
    spec = sibling.spec
    if not spec.can_be_target or (spec.embedding_scale, spec.logit_scale, spec.logit_cap) != (
        1,
        1,
        0,
    ):
        raise UserError(
            f"{spec.architecture} cannot be a sibling; use method=osd draft.model={name}"
        )
    own, targets = sibling.load_tokenizer().vocabulary(), tokenizer.vocabulary()
    if len(own.items() & targets.items()) < MIN_SHARED_TOKENS * max(len(own), len(targets)):
        raise UserError(
            f"the sibling {name} has another vocabulary than the model;"
            f" use method=omnidraft draft.model={name}"
        )
    return sibling


def known_sibling(target: Checkpoint, int8: bool) -> str | None:
    """Name a sibling that is small enough to pay. With `int8`, the target is served in 8 bits."""
    known = KNOWN_SIBLINGS.get(
        (target.spec.model_type.removesuffix("_moe"), target.spec.vocab_size)
    )
    bits_read = bits_per_weight(target, int8) * target.spec.active_weights()
    if known and known.weights * SIBLING_BITS <= MAX_SIZE_RATIO * bits_read:
        return known.name
    return None


def can_self_draft(target: Checkpoint, sibling: Checkpoint | None, int8: bool) -> bool:
    """Tell whether a 4-bit copy would be much cheaper than the target, and could use its cache."""
    spec = target.spec
    if sibling and spec.active_weights() > MAX_COPY_TO_SIBLING * sibling.spec.active_weights():
        return False
    is_large = spec.active_weights() >= MIN_SELF_DRAFT_WEIGHTS
    return is_large and not spec.state_size and bits_per_weight(target, int8) >= 16


def try_sibling(name: str, tokenizer: Tokenizer, *, fetch: bool) -> Checkpoint | None:
    """Open a sibling that nobody asked for. If that fails, only log why."""
    try:
        return open_sibling(name, tokenizer, fetch=fetch)
    except NotOnDiskError:
        log.info("draft.sibling=%s would fetch a small model that drafts from the start", name)
    except UserError as error:
        log.warning("Going on without a sibling: %s", summary(error))
    return None
