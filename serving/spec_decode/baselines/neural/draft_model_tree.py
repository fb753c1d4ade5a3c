"""A small model that runs whichever nodes a policy asks about. A token must be one piece."""

from collections.abc import Sequence

from serving.core.sequence import Job
from serving.core.tree import Node
from serving.spec_decode.context import Kit
from serving.spec_decode.proposer import Opinion
from serving.spec_decode.proposers.draft_model import ModelSource
from serving.spec_decode.proposers.draft_slots import Branches
from serving.spec_decode.proposers.top_tokens import Opinions, scratch_slots


class TreeModel(ModelSource):
    def __init__(self, kit: Kit) -> None:
        super().__init__(kit.blueprint, kit.target.ranks, kit.cache.pool, kit.config)
        self._room, self._reach = (
            scratch_slots(kit.config),
            min(kit.config.depth, self._context // 2),
        )
        self._branches, self._opinions = Branches(self._room), Opinions(kit.config)

    def release(self, job: Job) -> None:
        super().release(job)
        self._branches.release(job)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        piece_of = self._bridge.piece_of
        if nodes[0].depth == 0:
            for node in nodes:
                self._branches.release(node.job)
            if not (run := [node for node in nodes if self._catch_up(node.job)]):
                return [None] * len(nodes)
            shadows = {node.job: self._shadows[node.job] for node in run}
            results = self._run(
                [(s, s.computed, s.tokens[s.computed :]) for s in shadows.values()], 1
            )
            self._commit(shadows.values())
            for job, shadow in shadows.items():
                self._branches.open(job, shadow.pages, len(shadow.tokens))
        else:
            known = [n for n in nodes if piece_of[n.token] >= 0 and n.depth < self._reach]
            run, segments = self._branches.place(known)
            if not run:
                return [None] * len(nodes)
            pieces, groups = [int(piece_of[node.token]) for node in run], self.groups[self.mode]
            results = self._model.model.forward(pieces, segments, range(len(run)), groups)
        return self._opinions(nodes, run, *results, self._bridge.direct)
