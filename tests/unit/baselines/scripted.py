"""A proposer with scripted probabilities, and policies with no engine behind them."""

from types import SimpleNamespace

import torch

from conf.schema import DraftConfig
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.factory import build_policy
from serving.spec_decode.proposer import Proposal, Proposer


def vector_of(token):
    """Return a stand-in for an embedding or a hidden state, which tells odd tokens from even."""
    return torch.arange(8.0).cos() * (-1) ** token


class ScriptedProposer(Proposer):
    name = "scripted"

    def __init__(self, probs):
        """`probs` is one dict for every node, or a function of the node that may return None."""
        self._probs_after = probs if callable(probs) else lambda node: probs
        self.passes = []  # the branches that each call asked about

    def propose(self, nodes):
        self.passes.append([node.branch for node in nodes])
        return [self._proposal(node) for node in nodes]

    def _proposal(self, node):
        probs = self._probs_after(node)
        return Proposal(probs, state=vector_of(node.seq.tokens[-1])) if probs else None


def make_policy(name, costs=None, **settings):
    def vectors(tokens):
        return torch.stack([vector_of(token) for token in tokens])

    spec = SimpleNamespace(last_hidden_state=lambda features: features)
    ctx = SimpleNamespace(
        config=DraftConfig(policy=name, tune=False, **settings),
        costs=costs or CostModel([1, 99], [1, 1]),
        clock=lambda: 0.0,
        target=SimpleNamespace(embed=vectors, spec=spec),
        cache=SimpleNamespace(features=lambda *spans: vectors([0] * len(spans))),
    )
    return build_policy(name, ctx)
