"""Runs the EAGLE-3 head on a draft tree's nodes, one depth at a time."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.models.draft.eagle3 import Eagle3Head
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.eagle3 import Eagle3Proposer
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots

NODES_PER_DEPTH = 3  # of one sequence, under the default policy
# The head runs past the root only if the chosen nodes' weight times uncertainty adds up to this.
WORTH_A_PASS = 0.25


class Eagle3TreeProposer(Eagle3Proposer):
    """Continues any node whose parent it has run, whichever proposer that node came from."""

    def __init__(self, ctx: ProposerContext) -> None:
        config = ctx.config
        if config.policy == "merged":
            slots = NODES_PER_DEPTH * (config.head_depth - 1)
        else:
            slots = scratch_slots(config)
        super().__init__(ctx, slots)
        self._slots = DraftSlots(slots, first=1)
        self._top_tokens = TopTokens(config)
        self._states: dict[Node | None, Tensor] = {}  # the head's output at this step's nodes

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._slots.release(seq)

    def select(self, nodes: Sequence[Node], uncertainty: Callable[[Node], float]) -> Sequence[Node]:
        """Choose every root. Deeper, choose each sequence's likeliest nodes, unless the cheaper
        proposers are so sure of what follows them that a pass of the head would not pay."""
        depth = nodes[0].depth
        if depth == 0:
            return nodes
        if depth >= self._depth:
            return []
        by_seq: dict[SequenceState, list[Node]] = {}
        for node in sorted(self._continuable(nodes), key=lambda node: -node.weight):
            by_seq.setdefault(node.seq, []).append(node)
        chosen = [node for own in by_seq.values() for node in own[:NODES_PER_DEPTH]]
        expected_gain = sum(node.weight * uncertainty(node) for node in chosen)
        return chosen if expected_gain >= WORTH_A_PASS else []

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        head = self._head
        assert head is not None
        if nodes[0].depth == 0:
            self._states.clear()
            run = list(nodes)
            states, attended = self._attend_roots(head, nodes)
        else:
            run, segments = self._slots.place(self._continuable(nodes))
            if not run:
                return [None] * len(nodes)
            states = torch.stack([self._states[node.parent] for node in run])
            qkv = head.qkv(self._target.embed([node.token for node in run]), states)
            attended = self._kv.attend(0, qkv, self._kv.build_metadata(segments))
        states = head.after_attention(
            states, attended, self._adapters(head, [node.seq for node in run])
        )
        self._states.update(zip(run, states, strict=True))
        token_ids = head.token_ids.cpu().numpy()
        return self._top_tokens(nodes, run, head.logits(states), states, token_ids)

    def _continuable(self, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if node.parent in self._states]

    def _attend_roots(self, head: Eagle3Head, roots: Sequence[Node]) -> tuple[Tensor, Tensor]:
        """Bring the head's cache up to date, and return each root's state and attention output."""
        seqs = [root.seq for root in roots]
        states, qkv, segments = self._missing_rows(head, seqs)
        attended = self._kv.attend(0, qkv, self._kv.build_metadata(segments))
        ends = accumulate(segment.count for segment in segments)
        last_rows = self._target.backend.upload([end - 1 for end in ends])
        for seq in seqs:
            self._slots.open(seq, seq.pages, len(seq.tokens))
        return states.index_select(0, last_rows), attended.index_select(0, last_rows)
