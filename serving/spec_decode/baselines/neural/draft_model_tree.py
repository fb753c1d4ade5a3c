"""A small model that runs whichever nodes a policy asks about. A token must be one piece."""

from collections.abc import Sequence

from serving.core.batch import ForwardBatch
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_model import DraftModelProposer
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots


class DraftModelTreeProposer(DraftModelProposer):
    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._draft_slots, self._draft_positions = (
            scratch_slots(ctx.config),
            min(ctx.config.depth, self._context // 2),
        )
        self._branches, self._top_tokens = DraftSlots(self._draft_slots), TopTokens(ctx.config)

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._branches.release(seq)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        piece_of = self._vocab_mapper.piece_of
        if nodes[0].depth == 0:
            for node in nodes:
                self._branches.release(node.seq)
            if not (run := [node for node in nodes if self._catch_up(node.seq)]):
                return [None] * len(nodes)
            draft_seqs = {node.seq: self._draft_seqs[node.seq] for node in run}
            results = self._forward(
                [(s, s.computed, s.tokens[s.computed :]) for s in draft_seqs.values()], 1
            )
            self._commit(draft_seqs.values())
            for seq, draft_seq in draft_seqs.items():
                self._branches.open(seq, draft_seq.pages, len(draft_seq.tokens))
        else:
            known = [n for n in nodes if piece_of[n.token] >= 0 and n.depth < self._draft_positions]
            run, segments = self._branches.place(known)
            if not run:
                return [None] * len(nodes)
            pieces, groups = (
                [int(piece_of[node.token]) for node in run],
                self.groups[self.group_size],
            )
            results = self._loaded.model.forward(
                ForwardBatch(pieces, segments, range(len(run))), groups
            )
        return self._top_tokens(nodes, run, *results, self._vocab_mapper.direct)
