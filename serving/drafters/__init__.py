"""The names that release 0.1 offered for writing sources and policies. Nothing in draftloop uses
them: see docs/extending.md for today's.

Importing this package also gives today's classes the attribute names that they had then.
"""

from operator import attrgetter

from serving.core.tree import Node, Tree
from serving.models.spec import ModelSpec
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import Proposal, Proposer


class _Alias:
    """Reads another attribute. Unlike a property, it lets an instance set its own value."""

    def __init__(self, name: str) -> None:
        self._read = attrgetter(name)

    def __get__(self, instance: object, owner: type) -> object:
        return self if instance is None else self._read(instance)


_RENAMED = {
    Node: {"job": "seq"},
    Tree: {"job": "seq", "guesses": "root_proposals"},
    Proposal: {"chances": "probs"},
    Proposer: {"kit": "ctx"},
    Policy: {"kit": "ctx"},
    TreeBuilder: {"opinions": "proposals"},
    ModelSpec: {"width": "hidden_size", "layers": "num_layers", "vocabulary": "vocab_size"},
}
for _class, _names in _RENAMED.items():
    for _old, _new in _names.items():
        setattr(_class, _old, _Alias(_new))
