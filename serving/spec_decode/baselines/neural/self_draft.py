"""The target as its own drafter. It drafts into its own cache, where verification overwrites it."""

from collections.abc import Sequence

from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.models.causal_lm import CausalLM
from serving.spec_decode.baselines.neural.partial_passes import skipping
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots

SPARE_PAGES = 3


class SelfDraftProposer(Proposer):
    cost = 2

    def __init__(self, ctx: ProposerContext) -> None:
        self.ctx, self.model, self.depth = ctx, ctx.target, ctx.config.depth
        self.skipped: frozenset[int] = frozenset()  # sublayers
        self.scratch_slots = max(scratch_slots(ctx.config), (SPARE_PAGES + 1) * PAGE_SIZE)
        self._branches, self._top_tokens = DraftSlots(self.scratch_slots), TopTokens(ctx.config)

    def adapt(self, seq: SequenceState) -> None:
        """Before each step's drafts, with a job that it may learn from."""

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            run, seqs = list(nodes), [node.seq for node in nodes]
            for seq in [seq for seq in seqs if seq.request.learn][:1]:
                self.adapt(seq)
            segments = [Segment(seq.pages, seq.computed, 1, seq.computed + 1) for seq in seqs]
            for seq in seqs:
                self._branches.open(seq, seq.pages, seq.computed + 1)
        else:
            run, segments = self._branches.place([n for n in nodes if n.depth < self.depth])
        if not run:
            return [None] * len(nodes)
        return self._top_tokens(
            nodes, run, *self.run([n.token for n in run], segments, self.skipped)
        )

    def release(self, seq: SequenceState) -> None:
        self._branches.release(seq)

    def run(
        self, tokens: list[int], segments: list[Segment], skipped: frozenset[int]
    ) -> tuple[Tensor, Tensor]:
        cache = self.ctx.cache.kv
        return self.model.executor.call(skipping, self.model, cache, tokens, segments, skipped)

    def recent(self, seq: SequenceState, pages: int) -> tuple[list[int], Segment]:
        """The tokens of the job's last few cached pages, to run again on its spare pages."""
        kept = max((seq.computed - 1) // PAGE_SIZE + 1 - pages, 0)
        start, spare = kept * PAGE_SIZE, seq.pages[-SPARE_PAGES:]
        segment = Segment([*seq.pages[:kept], *spare], start, seq.computed - start, seq.computed)
        return seq.tokens[start : seq.computed], segment


class QuantSpecProposer(SelfDraftProposer):
    """QuantSpec: a copy of the target with int8 weights."""

    name = "quantised"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        executor = ctx.target.executor
        self.model = executor.build(
            CausalLM, ctx.drafter_spec.target, executor.backend, True, executor
        )
