"""On a CPU: runs the head on the heaviest nodes of the merged tree, one depth at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serving.drafters.head import HeadSource
from serving.drafters.source import CHILDREN, Opinion
from serving.drafters.tree import Node
from serving.engine.cache import TargetCache
from serving.engine.job import Job
from serving.engine.noise import gumbels, noise_key
from serving.models.drafter import Blueprint
from serving.models.head import Head
from serving.models.target import Target
from serving.ops.base import Segment

WIDTH = 3  # nodes of one job expanded at each depth
WORTH_A_PASS = 0.2  # the least total weight for which the head runs again


@dataclass
class Draft:
    """The head's rows for one job in one step."""

    trunk: int
    parents: list[int] = field(default_factory=list)
    rows: dict[Node, tuple[int, Tensor]] = field(default_factory=dict)  # index, output state


class TreeHead(HeadSource):
    def __init__(
        self, target: Target, cache: TargetCache, blueprint: Blueprint, depth: int
    ) -> None:
        super().__init__(target, cache, blueprint, depth, WIDTH * (depth - 1))
        self._drafts: dict[Job, Draft] = {}

    def release(self, job: Job) -> None:
        super().release(job)
        self._drafts.pop(job, None)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        head = self._head
        assert head is not None
        if nodes[0].depth == 0:
            chosen, states = list(nodes), self._start(head, nodes)
        elif chosen := self._worthwhile(nodes):
            states = self._deepen(head, chosen)
        else:
            return [None] * len(nodes)
        logits, ids = head.logits(states).numpy(), head.token_ids.numpy()
        opinions = {
            node: _opinion(node, row, ids) for node, row in zip(chosen, logits, strict=True)
        }
        return [opinions.get(node) for node in nodes]

    def _start(self, head: Head, roots: Sequence[Node]) -> Tensor:
        states, qkv, segments = self._missing_rows(head, jobs := [root.job for root in roots])
        attended = self._kv.attend(0, qkv, self._kv.plan(segments))
        last = self._target.backend.upload([n - 1 for n in accumulate(s.count for s in segments)])
        states, attended = states.index_select(0, last), attended.index_select(0, last)
        states = head.advance(states, attended, self._adapters(head, jobs))
        for root, state in zip(roots, states, strict=True):
            end = len(root.job.tokens)
            self._drafts[root.job] = Draft(end, rows={root: (end - 1, state)})
        return states

    def _worthwhile(self, nodes: Sequence[Node]) -> list[Node]:
        """The heaviest nodes of each job whose parents the head has read, grouped by job."""
        if nodes[0].depth >= self._depth:
            return []
        by_job: dict[Job, list[Node]] = {}
        for node in sorted(nodes, key=lambda node: -node.weight):
            if node.parent in self._drafts[node.job].rows:
                by_job.setdefault(node.job, []).append(node)
        chosen = [node for group in by_job.values() for node in group[:WIDTH]]
        return chosen if sum(node.weight for node in chosen) >= WORTH_A_PASS else []

    def _deepen(self, head: Head, nodes: list[Node]) -> Tensor:
        starts: dict[Job, int] = {}
        inputs, indices = [], []
        for node in nodes:
            draft = self._drafts[node.job]
            assert node.parent is not None
            parent, state = draft.rows[node.parent]
            indices.append(draft.trunk + len(draft.parents))
            starts.setdefault(node.job, indices[-1])
            draft.parents.append(parent)
            inputs.append(state)
        segments = []
        for job, start in starts.items():
            draft = self._drafts[job]
            count = draft.trunk + len(draft.parents) - start
            segments.append(Segment(job.pages, start, count, draft.trunk, draft.parents, first=1))
        states = torch.stack(inputs)
        qkv = head.qkv(self._target.embed([node.token for node in nodes]), states)
        attended = self._kv.attend(0, qkv, self._kv.plan(segments))
        states = head.advance(states, attended, self._adapters(head, [node.job for node in nodes]))
        for node, index, state in zip(nodes, indices, states, strict=True):
            self._drafts[node.job].rows[node] = (index, state)
        return states


def _opinion(node: Node, logits: NDArray[np.float32], ids: NDArray[np.int64]) -> Opinion:
    peak, sampling = logits.max(), node.job.sampling
    if not np.isfinite(peak):
        return Opinion({})  # counts as a miss
    scores = logits - peak
    chances = np.exp(scores)
    chances /= chances.sum()
    likely = np.flatnonzero(chances > 0.002)
    ranks = scores[likely]
    if sampling.temperature:  # offer the tokens that the target's own noise favours
        noise = gumbels(noise_key(sampling.seed, node.next_position), ids[likely])
        ranks = ranks + noise * sampling.temperature
    best = likely[ranks.argsort()[-CHILDREN:]]
    return Opinion(dict(zip(ids[best].tolist(), chances[best].tolist(), strict=True)), node.depth)
