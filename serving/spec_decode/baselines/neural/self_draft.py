"""Self-speculative decoding: a cheaper pass of the target drafts for it."""

from collections.abc import Sequence

from torch import Tensor

from conf.errors import UserError
from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment, pages_for
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.models.causal_lm import CausalLM
from serving.spec_decode.baselines.neural.partial_passes import forward_skipping
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, Proposer
from serving.spec_decode.proposers.draft_slots import DraftSlots
from serving.spec_decode.proposers.top_tokens import TopTokens, scratch_slots

SPARE_PAGES = 3  # past a sequence's end, on which its recent tokens can be run again


class SelfDraftProposer(Proposer):
    """Drafts into the target's own KV cache, where verification then overwrites the drafts.

    A subclass sets `skipped`, `depth` or `model`, when it is built or in `adapt`.
    """

    cost = 2

    def __init__(self, ctx: ProposerContext) -> None:
        if ctx.target.spec.state_size:
            raise UserError("a model with recurrent layers cannot draft with its own layers")
        self.ctx = ctx
        self.model = ctx.target
        self.depth = ctx.config.depth
        self.skipped: frozenset[int] = frozenset()  # sublayers, as in partial_passes.py
        self.scratch_slots = max(scratch_slots(ctx.config), (SPARE_PAGES + 1) * PAGE_SIZE)
        self._tree_slots = DraftSlots(self.scratch_slots)
        self._top_tokens = TopTokens(ctx.config)

    def adapt(self, seq: SequenceState) -> None:
        """Revise how to draft, before each step, from one sequence that allows learning."""

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            scheduled = list(nodes)
            segments = self._begin_trees([node.seq for node in nodes])
        else:
            shallow = [node for node in nodes if node.depth < self.depth]
            scheduled, segments = self._tree_slots.place(shallow)
        if not scheduled:
            return [None] * len(nodes)
        logits, states = self.run([node.token for node in scheduled], segments, self.skipped)
        return self._top_tokens(nodes, scheduled, logits, states)

    def release(self, seq: SequenceState) -> None:
        self._tree_slots.release(seq)

    def run(
        self, tokens: list[int], segments: list[Segment], skipped: frozenset[int]
    ) -> tuple[Tensor, Tensor]:
        """Run a pass without some sublayers. Return every row's logits and last hidden state."""
        batch = ForwardBatch(tokens, segments, logits_indices=())
        cache = self.ctx.cache.kv
        return self.model.executor.call(forward_skipping, self.model, cache, batch, skipped)

    def recent(self, seq: SequenceState, pages: int) -> tuple[list[int], Segment]:
        """Return the tokens in a sequence's last few cached pages, and a segment to run them again.

        The segment writes to spare pages, so the target's own keys and values are left alone.
        """
        kept = max(pages_for(seq.computed) - pages, 0)
        start = kept * PAGE_SIZE
        page_table = [*seq.pages[:kept], *seq.pages[-SPARE_PAGES:]]
        segment = Segment(page_table, start, count=seq.computed - start, trunk=seq.computed)
        return seq.tokens[start : seq.computed], segment

    def _begin_trees(self, seqs: list[SequenceState]) -> list[Segment]:
        """Adapt, and return a segment for each sequence's root."""
        learnable = [seq for seq in seqs if seq.request.learn]
        if learnable:
            self.adapt(learnable[0])
        for seq in seqs:
            self._tree_slots.open(seq, seq.pages, seq.computed + 1)
        return [Segment(seq.pages, seq.computed, count=1, trunk=seq.computed + 1) for seq in seqs]


class QuantSpecProposer(SelfDraftProposer):
    """Drafts with a copy of the target that has int8 weights (QuantSpec)."""

    name = "quantised"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        executor = ctx.target.executor
        int8 = True  # `build` passes no keywords
        self.model = executor.build(
            CausalLM, ctx.drafter_spec.target, executor.backend, int8, executor
        )
