"""The names that release 0.1 offered for writing sources and policies.

Nothing in draftloop uses them: docs/extending.md has today's. Code that was written for 0.1 is
handed today's objects, so importing this package also gives those their old attribute names.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from serving.core.tree import Draws, Node, Tree
from serving.kv_cache.target_cache import TargetCache
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.models.spec import ModelSpec
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import Proposal, Proposer

# For each class, today's name of each attribute by its name in 0.1.
_RENAMED: dict[type, dict[str, str]] = {
    Node: {"job": "seq"},
    Tree: {"job": "seq", "guesses": "root_proposals"},
    Draws: {"chances": "probs"},
    Proposal: {"chances": "probs"},
    Proposer: {"kit": "ctx"},
    Policy: {"kit": "ctx"},
    ProposerContext: {"blueprint": "drafter_spec"},
    DrafterSpec: {"bridge": "vocab_mapper"},
    TargetCache: {"pool": "block_manager"},
    CausalLM: {"ranks": "executor", "read": "lm_head"},
    ModelSpec: {
        "width": "hidden_size",
        "mlp_width": "intermediate_size",
        "layers": "num_layers",
        "vocabulary": "vocab_size",
        "taps": "aux_layers",
    },
}


class _Alias:
    """A computed attribute. Unlike a property, it lets an instance set its own value."""

    def __init__(self, read: Callable[[Any], object]) -> None:
        self._read = read

    def __get__(self, instance: object, owner: type) -> object:
        return self if instance is None else self._read(instance)


for _class, _names in _RENAMED.items():
    for _old, _new in _names.items():
        setattr(_class, _old, _Alias(attrgetter(_new)))
Tree.grown = _Alias(lambda tree: [tree.root, *tree.nodes])  # type: ignore[attr-defined]
