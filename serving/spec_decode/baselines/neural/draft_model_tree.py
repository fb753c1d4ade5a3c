"""A draft model that runs whichever nodes a policy asks about, not just one chain."""

from collections.abc import Sequence

from serving.core.batch import ForwardBatch
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_model import EXACT, DraftModelProposer
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots


class DraftModelTreeProposer(DraftModelProposer):
    """Runs the nodes with tree attention, as Staged Speculative Decoding and Ouroboros need.

    A branch ends at any token that is not exactly one piece of the draft model's vocabulary.
    """

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._draft_slots = scratch_slots(ctx.config)
        self._draft_positions = min(ctx.config.depth, self._context // 2)
        self._tree_slots = DraftSlots(self._draft_slots)
        self._top_tokens = TopTokens(ctx.config)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            return self._propose_after_roots(nodes)
        return self._propose_after_drafts(nodes)

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._tree_slots.release(seq)

    def _propose_after_roots(self, roots: Sequence[Node]) -> list[Proposal | None]:
        """Run the text that the draft model has not yet seen, in one exact pass."""
        for root in roots:
            self._tree_slots.release(root.seq)
        scheduled = [root for root in roots if self._catch_up(root.seq)]
        if not scheduled:
            return [None] * len(roots)
        draft_seqs = [self._draft_seqs[root.seq] for root in scheduled]
        chunks = [(each, each.computed, each.tokens[each.computed :]) for each in draft_seqs]
        logits, states = self._forward(chunks, EXACT)
        self._commit(draft_seqs)
        for root, draft_seq in zip(scheduled, draft_seqs, strict=True):
            self._tree_slots.open(root.seq, draft_seq.pages, len(draft_seq.tokens))
        return self._top_tokens(roots, scheduled, logits, states, self._vocab_mapper.direct)

    def _propose_after_drafts(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        piece_of = self._vocab_mapper.piece_of
        runnable = [
            node
            for node in nodes
            if piece_of[node.token] >= 0 and node.depth < self._draft_positions
        ]
        scheduled, segments = self._tree_slots.place(runnable)
        if not scheduled:
            return [None] * len(nodes)
        pieces = [int(piece_of[node.token]) for node in scheduled]
        batch = ForwardBatch(pieces, segments, range(len(pieces)))
        logits, states = self._loaded.model.forward(batch, self.groups[self.group_size])
        return self._top_tokens(nodes, scheduled, logits, states, self._vocab_mapper.direct)
