"""Runs the head on a tree's nodes, one depth at a time."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from conf.schema import DraftConfig
from serving.core.sequence import Job
from serving.core.tree import Node
from serving.kv_cache.target_cache import TargetCache
from serving.models.draft.drafter import Blueprint
from serving.models.draft.eagle3 import Head
from serving.models.llama import Target
from serving.spec_decode.proposer import Opinion
from serving.spec_decode.proposers.draft_slots import Branches
from serving.spec_decode.proposers.eagle3 import HeadSource
from serving.spec_decode.proposers.top_tokens import Opinions, scratch_slots

WIDTH = 3  # nodes of one job expanded at each depth of a merged tree
WORTH_A_PASS = 0.25  # the least total of weight times doubt for which the head runs again there


class TreeHead(HeadSource):
    """In a merged tree it is asked about every source's nodes, and takes only the heaviest."""

    def __init__(
        self, target: Target, cache: TargetCache, blueprint: Blueprint, config: DraftConfig
    ) -> None:
        self._choosy, depth = config.policy == "merged", config.head_depth
        room = WIDTH * (depth - 1) if self._choosy else scratch_slots(config)
        super().__init__(target, cache, blueprint, depth, room)
        self._branches, self._opinions = Branches(room, first=1), Opinions(config)
        self._states: dict[Node | None, Tensor] = {}  # of this step

    def release(self, job: Job) -> None:
        super().release(job)
        self._branches.release(job)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        head = self._head
        assert head is not None
        if nodes[0].depth == 0:
            self._states.clear()
            run, (states, attended) = list(nodes), self._start(head, nodes)
        else:
            able = [node for node in nodes if node.parent in self._states]
            run, segments = self._branches.place(self._worthwhile(able) if self._choosy else able)
            if not run:
                return [None] * len(nodes)
            states = torch.stack([self._states[node.parent] for node in run])
            qkv = head.qkv(self._target.embed([node.token for node in run]), states)
            attended = self._kv.attend(0, qkv, self._kv.plan(segments))
        states = head.advance(states, attended, self._adapters(head, [node.job for node in run]))
        self._states.update(zip(run, states, strict=True))
        return self._opinions(nodes, run, head.logits(states), states, head.token_ids.cpu().numpy())

    def _start(self, head: Head, roots: Sequence[Node]) -> tuple[Tensor, Tensor]:
        states, qkv, segments = self._missing_rows(head, jobs := [root.job for root in roots])
        attended = self._kv.attend(0, qkv, self._kv.plan(segments))
        last = self._target.backend.upload([n - 1 for n in accumulate(s.count for s in segments)])
        for job in jobs:
            self._branches.open(job, job.pages, len(job.tokens))
        return states.index_select(0, last), attended.index_select(0, last)

    def _worthwhile(self, nodes: Sequence[Node]) -> list[Node]:
        """The heaviest nodes of each job, unless cheaper sources are sure of what follows."""
        if not nodes or nodes[0].depth >= self._depth:
            return []
        by_job: dict[Job, list[Node]] = {}
        for node in sorted(nodes, key=lambda node: -node.weight):
            by_job.setdefault(node.job, []).append(node)
        chosen = [node for group in by_job.values() for node in group[:WIDTH]]
        return chosen if sum(node.weight * node.doubt for node in chosen) >= WORTH_A_PASS else []
