"""The target as its own drafter. It drafts into its own cache, where verification overwrites it."""

from collections.abc import Sequence

from torch import Tensor

from serving.core.sequence import Job
from serving.core.tree import Node
from serving.models.llama import Target
from serving.ops.base import PAGE, Segment
from serving.spec_decode.baselines.neural.partial_passes import skipping
from serving.spec_decode.context import Kit
from serving.spec_decode.proposer import Opinion, Source
from serving.spec_decode.proposers.draft_slots import Branches
from serving.spec_decode.proposers.top_tokens import Opinions, scratch_slots

SPARE_PAGES = 3


class SelfSource(Source):
    cost, replays = 2, False

    def __init__(self, kit: Kit) -> None:
        self.kit, self.model, self.depth = kit, kit.target, kit.config.depth
        self.skipped: frozenset[int] = frozenset()  # sublayers
        self.scratch_slots = max(scratch_slots(kit.config), (SPARE_PAGES + 1) * PAGE)
        self._branches, self._opinions = Branches(self.scratch_slots), Opinions(kit.config)

    def adapt(self, job: Job) -> None:
        """Before each step's drafts, with a job that it may learn from."""

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        if nodes[0].depth == 0:
            run, jobs = list(nodes), [node.job for node in nodes]
            for job in [job for job in jobs if job.request.learn][:1]:
                self.adapt(job)
            segments = [Segment(job.pages, job.computed, 1, job.computed + 1) for job in jobs]
            for job in jobs:
                self._branches.open(job, job.pages, job.computed + 1)
        else:
            run, segments = self._branches.place([n for n in nodes if n.depth < self.depth])
        if not run:
            return [None] * len(nodes)
        return self._opinions(nodes, run, *self.run([n.token for n in run], segments, self.skipped))

    def release(self, job: Job) -> None:
        self._branches.release(job)

    def run(
        self, tokens: list[int], segments: list[Segment], skipped: frozenset[int]
    ) -> tuple[Tensor, Tensor]:
        cache = self.kit.cache.kv
        return self.model.ranks.call(skipping, self.model, cache, tokens, segments, skipped)

    def recent(self, job: Job, pages: int) -> tuple[list[int], Segment]:
        """The tokens of the job's last few cached pages, to run again on its spare pages."""
        kept = max((job.computed - 1) // PAGE + 1 - pages, 0)
        start, spare = kept * PAGE, job.pages[-SPARE_PAGES:]
        segment = Segment([*job.pages[:kept], *spare], start, job.computed - start, job.computed)
        return job.tokens[start : job.computed], segment


class Quantised(SelfSource):
    """QuantSpec: a copy of the target with int8 weights."""

    name = "quantised"

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        ranks = kit.target.ranks
        self.model = ranks.build(Target, kit.blueprint.target, ranks.backend, True, ranks)
