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
        self._room, self._reach = (
            scratch_slots(ctx.config),
            min(ctx.config.depth, self._context // 2),
        )
        self._branches, self._top_tokens = DraftSlots(self._room), TopTokens(ctx.config)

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
            shadows = {node.seq: self._shadows[node.seq] for node in run}
            results = self._run(
                [(s, s.computed, s.tokens[s.computed :]) for s in shadows.values()], 1
            )
            self._commit(shadows.values())
            for seq, shadow in shadows.items():
                self._branches.open(seq, shadow.pages, len(shadow.tokens))
        else:
            known = [n for n in nodes if piece_of[n.token] >= 0 and n.depth < self._reach]
            run, segments = self._branches.place(known)
            if not run:
                return [None] * len(nodes)
            pieces, groups = (
                [int(piece_of[node.token]) for node in run],
                self.groups[self.group_size],
            )
            results = self._model.model.forward(
                ForwardBatch(pieces, segments, range(len(run))), groups
            )
        return self._top_tokens(nodes, run, *results, self._vocab_mapper.direct)
