"""A draft model that drafts on a second thread while the target verifies."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import takewhile

from torch import Tensor

from conf.schema import EngineConfig
from serving.core.batch import ForwardBatch, Segment
from serving.core.noise import SamplingNoise
from serving.core.sampling_params import SamplingParams
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.distributed.executor import TensorParallelExecutor
from serving.ops.select import select_backend
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_model import (
    EXACT,
    DraftModelProposer,
    DraftSequence,
    LoadedDraftModel,
)
from serving.spec_decode.proposers.token_trie import (
    CONTINUATION_PROB,
    PieceProbs,
    candidate_pieces,
    top_pieces,
)

MIN_CHAIN_LENGTH = 2  # pieces, however quick the target is
# Another first piece gets a chain too, if it has this share of the likeliest one's probability.
MIN_RELATIVE_PROB = 0.4


@dataclass
class AheadDraft:
    """Chains for the next step, drafted on the assumption that all of this step's draft is
    accepted. One is of use only if the target's next token is also its first."""

    draft_seq: DraftSequence
    sampling: SamplingParams
    text_length: int  # the sequence's tokens at the start of this step
    verifying: list[int]  # this step's draft tokens
    chains: list[list[int]] = field(default_factory=list)  # of the draft model's pieces
    parents: list[int] = field(default_factory=list)  # of the chains' rows, as in `Segment`

    def next_segment(self) -> Segment:
        """Give each chain's last piece a row in the draft model's cache."""
        trunk = len(self.draft_seq.tokens) + len(self.verifying)
        start, count = trunk + len(self.parents), len(self.chains)
        self.parents += range(start - count, start) if self.parents else [trunk - 1] * count
        return Segment(self.draft_seq.pages, start, count, trunk, self.parents)


class ParallelDraftProposer(DraftModelProposer):
    """Drafts for as long as the target's pass lasts, up to `depth` pieces (PEARL, DuoDecoding).

    If the target's output matches a chain's start, the rest of it is proposed at once
    (post-verify). If not, nothing is, so the next pass checks only the first token of the next
    chains (pre-verify).
    """

    def __init__(self, ctx: ProposerContext) -> None:
        config = replace(ctx.config, layer_groups=(EXACT,))
        backend = ctx.target.backend
        if config.device == "cpu" and backend.device.type != "cpu":
            assert ctx.drafter_spec.small is not None
            backend = select_backend(EngineConfig("cpu"), ctx.drafter_spec.small.spec.head_dim)
        super().__init__(replace(ctx, config=config), TensorParallelExecutor(backend))
        self._draft_slots = 2 * config.depth + MIN_CHAIN_LENGTH * config.width
        self._draft_positions = 2 * config.depth + MIN_CHAIN_LENGTH
        self._ahead: dict[SequenceState, AheadDraft] = {}
        self._thread = ThreadPoolExecutor(1)
        self._drafting: Future[None] | None = None
        self._stop = threading.Event()

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            self._finish_drafting()
            self._start_drafting([node.seq for node in nodes])
        return [self._proposal(node) for node in nodes]

    def swap(self, prepared: LoadedDraftModel, version: int | None) -> None:
        self._finish_drafting()
        super().swap(prepared, version)

    def release(self, seq: SequenceState) -> None:
        if seq in self._draft_seqs:
            self._finish_drafting()
        self._ahead.pop(seq, None)
        super().release(seq)

    def erase(self, tenant: str) -> None:
        self._finish_drafting()
        super().erase(tenant)

    def _proposal(self, node: Node) -> Proposal | None:
        tokens = self._ahead[node.seq].verifying if node.seq in self._ahead else []
        if node.depth >= len(tokens) or list(node.branch) != tokens[: node.depth]:
            return None
        return Proposal({tokens[node.depth]: CONTINUATION_PROB}, node.depth)

    def _start_drafting(self, seqs: list[SequenceState]) -> None:
        drafts = {seq: self._matching_chain(seq) for seq in seqs}
        fits_context = self._draft_positions <= self._context // 2
        self._ahead = {
            seq: AheadDraft(self._draft_seqs[seq], seq.sampling, len(seq.tokens), tokens)
            for seq, tokens in drafts.items()
            if fits_context and self._catch_up(seq)
        }
        self._drafting = self._thread.submit(self._draft_ahead, list(self._ahead.values()))

    def _finish_drafting(self) -> None:
        """Stop the second thread's drafting, and wait for it."""
        drafting, self._drafting = self._drafting, None
        if drafting is None:
            return
        self._stop.set()
        try:
            drafting.result()
        finally:
            self._stop.clear()

    def _matching_chain(self, seq: SequenceState) -> list[int]:
        """Return the rest of the chain, if any, whose start the target has just produced.

        It ends before any piece that the target's vocabulary lacks.
        """
        ahead = self._ahead.get(seq)
        if ahead is None:
            return []
        for chain in ahead.chains:
            first, *rest = (int(self._vocab_mapper.direct[piece]) for piece in chain)
            if seq.tokens[ahead.text_length :] == [*ahead.verifying, first]:
                return list(takewhile(lambda token: token >= 0, rest))[: self._config.depth]
        return []

    def _draft_ahead(self, drafts: list[AheadDraft]) -> None:
        """Fill in the chains, on the second thread.

        This must read no sequence's tokens, since the engine is appending to them.
        """
        if not drafts:
            return
        self._start_chains(drafts)
        depth = self._config.depth
        for length in range(1, depth):
            if length >= MIN_CHAIN_LENGTH and self._stop.is_set():
                return
            unfinished = [
                draft
                for draft in drafts
                if length < max(depth // len(draft.chains), MIN_CHAIN_LENGTH)
            ]
            if unfinished:
                self._extend_chains(unfinished, length)

    def _start_chains(self, drafts: list[AheadDraft]) -> None:
        """Run the text and the tokens under verification, and choose the chains' first pieces."""
        chunks = []
        for draft in drafts:
            draft_seq = draft.draft_seq
            uncached = draft_seq.tokens[draft_seq.computed :]
            pieces = uncached + self._vocab_mapper.translate(draft.verifying)
            chunks.append((draft_seq, draft_seq.computed, pieces))
        logits, _ = self._forward(chunks, EXACT)
        for draft, row in zip(drafts, logits, strict=True):
            probs = self._rank_pieces(draft, row, 0)
            least = MIN_RELATIVE_PROB * max(probs.values())
            first, *others = probs
            starts = [first, *(piece for piece in others if probs[piece] >= least)]
            draft.chains = [[piece] for piece in starts[: self._config.width]]
        self._commit(draft.draft_seq for draft in drafts)

    def _extend_chains(self, drafts: list[AheadDraft], length: int) -> None:
        """Add one piece to every chain. Each has `length` so far."""
        rows = [(draft, chain) for draft in drafts for chain in draft.chains]
        pieces = [chain[-1] for _, chain in rows]
        batch = ForwardBatch(pieces, [draft.next_segment() for draft in drafts], range(len(rows)))
        logits, _ = self._loaded.model.forward(batch, self.groups[EXACT])
        for (draft, chain), row in zip(rows, logits, strict=True):
            chain.append(next(iter(self._rank_pieces(draft, row, length))))

    def _rank_pieces(self, draft: AheadDraft, logits: Tensor, length: int) -> PieceProbs:
        """Rank the pieces that may follow a chain of this length."""
        pieces, probs = candidate_pieces(logits[None])
        position = draft.text_length + len(draft.verifying) + length
        noise = SamplingNoise(draft.sampling.temperature, draft.sampling.seed, position)
        return top_pieces(pieces[0], probs[0], self._vocab_mapper, noise)
