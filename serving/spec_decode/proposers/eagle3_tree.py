"""Runs the head on a tree's nodes, one depth at a time."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from conf.schema import DraftConfig
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.kv_cache.target_cache import TargetCache
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3 import Eagle3Head
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.eagle3 import Eagle3Proposer
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots

WIDTH = 3  # nodes of one job expanded at each depth of a merged tree
WORTH_A_PASS = 0.25  # the least total of weight times doubt for which the head runs again there


class Eagle3TreeProposer(Eagle3Proposer):
    """In a merged tree it is asked about every source's nodes, and takes only the heaviest."""

    def __init__(
        self, target: CausalLM, cache: TargetCache, drafter_spec: DrafterSpec, config: DraftConfig
    ) -> None:
        self._choosy, depth = config.policy == "merged", config.head_depth
        room = WIDTH * (depth - 1) if self._choosy else scratch_slots(config)
        super().__init__(target, cache, drafter_spec, depth, room)
        self._branches, self._top_tokens = DraftSlots(room, first=1), TopTokens(config)
        self._states: dict[Node | None, Tensor] = {}  # of this step

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._branches.release(seq)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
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
            attended = self._kv.attend(0, qkv, self._kv.build_metadata(segments))
        states = head.advance(states, attended, self._adapters(head, [node.seq for node in run]))
        self._states.update(zip(run, states, strict=True))
        return self._top_tokens(
            nodes, run, head.logits(states), states, head.token_ids.cpu().numpy()
        )

    def _start(self, head: Eagle3Head, roots: Sequence[Node]) -> tuple[Tensor, Tensor]:
        states, qkv, segments = self._missing_rows(head, seqs := [root.seq for root in roots])
        attended = self._kv.attend(0, qkv, self._kv.build_metadata(segments))
        last = self._target.backend.upload([n - 1 for n in accumulate(s.count for s in segments)])
        for seq in seqs:
            self._branches.open(seq, seq.pages, len(seq.tokens))
        return states.index_select(0, last), attended.index_select(0, last)

    def _worthwhile(self, nodes: Sequence[Node]) -> list[Node]:
        """The heaviest nodes of each job, unless cheaper sources are sure of what follows."""
        if not nodes or nodes[0].depth >= self._depth:
            return []
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in sorted(nodes, key=lambda node: -node.weight):
            by_seq.setdefault(node.seq, []).append(node)
        chosen = [node for group in by_seq.values() for node in group[:WIDTH]]
        return chosen if sum(node.weight * node.doubt for node in chosen) >= WORTH_A_PASS else []
