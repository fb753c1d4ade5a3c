"""Finds a sibling for a target."""

import logging
import math
from typing import NamedTuple

from torch import Tensor

from conf.errors import UserError, summary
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
SIBLING_BITS = 4.5
MAX_SIZE_RATIO = 0.2  # of the bytes that a pass reads; a larger sibling costs what it gains
MIN_SHARED_TOKENS = 0.99  # a fine-tune often renames a few special ones


def open_sibling(name: str, tokenizer: Tokenizer, *, fetch: bool = True) -> Checkpoint:
    """Open a model, and refuse it unless it has this tokenizer's vocabulary."""
    sibling = open_checkpoint(name, fetch=fetch)
    own, targets = sibling.load_tokenizer().vocabulary(), tokenizer.vocabulary()
    if len(own.items() & targets.items()) < MIN_SHARED_TOKENS * max(len(own), len(targets)):
        raise UserError(
            f"the sibling {name} has another vocabulary than the model;"
            f" use method=omnidraft draft.model={name}"
        )
    return sibling


def known_sibling(target: Checkpoint, int8: bool) -> str | None:
    """Name a sibling that is small enough to pay. With `int8`, the target is served in 8 bits."""
    known = KNOWN_SIBLINGS.get((target.spec.model_type, target.spec.vocab_size))
    if known and known.weights * SIBLING_BITS <= MAX_SIZE_RATIO * _bits_read(target, int8):
        return known.name
    return None


def try_sibling(name: str, tokenizer: Tokenizer, *, fetch: bool) -> Checkpoint | None:
    """Open a sibling that nobody asked for. If that fails, only log why."""
    try:
        return open_sibling(name, tokenizer, fetch=fetch)
    except NotOnDiskError:
        log.info("draft.sibling=%s would fetch a small model that drafts from the start", name)
    except UserError as error:
        log.warning("Going on without a sibling: %s", summary(error))
    return None


def _bits_read(target: Checkpoint, int8: bool) -> float:
    """Estimate what a pass reads, taking every matrix to be stored as the first is."""
    spec = target.spec
    shapes = {name: each.shape for name, each in spec.all_layer_tensors().items()}
    first = target.matrix(next(name for name, shape in shapes.items() if len(shape) == 2))
    if isinstance(first, Tensor):
        bits = 8.5 if int8 else 8 * first.itemsize
    else:
        bits = first.encoding.bits + 0.5  # with its scales
    return bits * (sum(map(math.prod, shapes.values())) + spec.vocab_size * spec.hidden_size)
