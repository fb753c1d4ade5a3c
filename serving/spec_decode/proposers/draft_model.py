"""Drafts with a small language model, in any vocabulary (OSD, OmniDraft)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment
from serving.core.noise import SamplingNoise
from serving.core.request import Request
from serving.core.sequence import SequenceState
from serving.core.tree import Node
from serving.distributed.executor import TensorParallelExecutor
from serving.kv_cache.block_manager import BlockManager
from serving.models.draft.draft_model import ACCEPTANCE, FineTunedWeights, acceptance_logits
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.parallel.easyspec import LayerParallelModel
from serving.models.draft.parallel.layer_groups import SAMPLE, Groups, choose_groups
from serving.models.draft.rounded_weights import RoundedWeights
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.cost_model import Work
from serving.spec_decode.proposer import Proposal, TrainedProposer
from serving.spec_decode.proposers.token_trie import (
    PieceProbs,
    TokenTrie,
    candidate_pieces,
    followed_piece,
    top_pieces,
    trie_from_pieces,
    trie_from_text,
)

PREFILL_CHUNK = 256
MAX_PAGES = 4096
EXACT = 1  # the group size of a pass that runs the layers one after another


@dataclass(frozen=True)
class LoadedDraftModel:
    model: LayerParallelModel
    acceptance: Tensor  # the acceptance head's weights
    block_manager: BlockManager


@dataclass(eq=False)
class DraftSequence:
    """A sequence in the draft model's pieces, with its pages in that model's KV cache."""

    request: Request
    translated: int = 0  # of the sequence's own tokens
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    prefix: list[Hashable] = field(default_factory=list)
    computed: int = 0


# Pieces to run for a sequence, and the index of the first.
Chunk = tuple[DraftSequence, int, list[int]]


class DraftModelProposer(TrainedProposer[LoadedDraftModel]):
    """Drafts one chain from each root, with a few alternatives at each depth.

    A chain ends when the acceptance head expects it to be rejected. Deeper nodes only read it.

    The keys and values of drafted pieces are never kept: the next step's first pass covers all
    that was accepted. That pass is always exact, which is EasySpec's calibration. The others run
    the layers in groups of `group_size`.
    """

    name = "model"

    def __init__(
        self,
        ctx: ProposerContext,
        executor: TensorParallelExecutor | None = None,
        split_mlps: bool = True,
    ) -> None:
        """`executor` is where the draft model runs, if not on the target's ranks."""
        executor = executor or ctx.target.executor
        config = ctx.config
        assert ctx.drafter_spec.small is not None
        self._ctx = ctx
        self._config = config
        self._split_mlps = split_mlps
        self._drafter_spec = ctx.drafter_spec
        self._small = ctx.drafter_spec.small
        self._vocab_mapper = ctx.drafter_spec.vocab_mapper
        self._unshared = torch.from_numpy(self._vocab_mapper.direct < 0).to(executor.backend.device)

        self.modes = config.layer_groups or _group_sizes(executor.group.size)
        self.group_size = self.modes[0]
        is_layer_parallel = max(self.modes) > 1
        self._executor = executor if is_layer_parallel else TensorParallelExecutor(executor.backend)

        self._shares_prefixes = ctx.cache.block_manager.shares_prefixes
        # More than the target has, since a text may have more pieces than tokens.
        self._pages = min(ctx.cache.block_manager.size * 5 // 4, MAX_PAGES)
        self._context = min(self._small.spec.context, self._pages * PAGE_SIZE)
        self._draft_slots = config.model_depth  # needed past a sequence's newest piece
        self._draft_positions = config.model_depth  # fewer than the slots, in a tree

        # OmniDraft's n-gram cache: for each tenant, the runs of pieces that spell one token.
        self._ngrams: defaultdict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._draft_seqs: dict[SequenceState, DraftSequence] = {}
        self._tries: dict[SequenceState, TokenTrie] = {}
        self._loaded = self.prepare(None)
        self.groups = {size: self._choose_groups(size) for size in {EXACT, *self.modes}}

    def prepare(self, drafter: DrafterWeights | None) -> LoadedDraftModel:
        changes = self._drafter_spec.open(drafter) if drafter else {}
        weights = FineTunedWeights(self._small, changes)
        executor = self._executor
        served = RoundedWeights(weights)
        model = executor.build(
            LayerParallelModel, served, executor, self._pages, self._context, self._split_mlps
        )
        acceptance = changes.get(ACCEPTANCE, torch.zeros(weights.spec.hidden_size + 2))
        return LoadedDraftModel(
            model,
            executor.backend.load_weight(acceptance).float(),
            BlockManager(self._pages, self._shares_prefixes),
        )

    def swap(self, prepared: LoadedDraftModel, version: int | None) -> None:
        self._loaded = prepared
        self.version = version
        self._draft_seqs.clear()

    def begin_step(self, mode: int) -> None:
        self.group_size = mode

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            chains = self._draft([node.seq for node in nodes if self._catch_up(node.seq)])
            self._tries = {seq: self._to_target_tokens(seq, chain) for seq, chain in chains.items()}
        proposals: list[Proposal | None] = []
        for node in nodes:
            probs = self._tries.get(node.seq, {}).get(node.branch)
            proposals.append(None if probs is None else Proposal(probs, node.depth))
        return proposals

    def learn(self, seq: SequenceState) -> None:
        self._add_ngrams(seq.request.tenant, seq.tokens)

    def release(self, seq: SequenceState) -> None:
        self._tries.pop(seq, None)
        if draft_seq := self._draft_seqs.pop(seq, None):
            self._loaded.block_manager.release(draft_seq)

    def erase(self, tenant: str) -> None:
        self._ngrams.pop(tenant, None)
        self._loaded.block_manager.forget_prefixes()

    def state(self) -> dict[str, list[int]]:
        return {tenant: list(ngrams.values()) for tenant, ngrams in self._ngrams.items()}

    def restore(self, state: dict[str, list[int]]) -> None:
        for tenant, tokens in state.items():
            self._add_ngrams(tenant, tokens)

    def _choose_groups(self, size: int) -> Groups:
        length = min(self._context, self._pages * PAGE_SIZE // 3)
        text = list(self._vocab_mapper.small.encode(SAMPLE)[:length])
        layers = self._small.spec.num_layers
        return choose_groups(self._loaded.model.probe, text, layers, size, self._config.group_error)

    def _add_ngrams(self, tenant: str, tokens: list[int]) -> None:
        for token in set(tokens):
            pieces = self._vocab_mapper.pieces(token)
            if len(pieces) > 1:
                self._ngrams[tenant][pieces] = token

    def _catch_up(self, seq: SequenceState) -> bool:
        """Translate a sequence's new tokens, and if they are many, prefill all but the last.

        Return False if the draft model's KV cache has no room for it.
        """
        block_manager = self._loaded.block_manager
        draft_seq = self._draft_seqs.setdefault(seq, DraftSequence(seq.request))
        draft_seq.tokens += self._vocab_mapper.translate(seq.tokens[draft_seq.translated :])
        draft_seq.translated = len(seq.tokens)
        if len(draft_seq.tokens) + self._draft_positions > self._context:
            block_manager.release(draft_seq)  # start again from the end of the text
            del draft_seq.tokens[: -(self._context // 2)]
        if not draft_seq.pages:
            block_manager.reuse_prefix(draft_seq)
        if not block_manager.reserve(draft_seq, len(draft_seq.tokens) + self._draft_slots):
            block_manager.release(draft_seq)
            return False
        started_at = self._ctx.clock()
        while len(draft_seq.tokens) - draft_seq.computed > PAGE_SIZE:
            start = draft_seq.computed
            draft_seq.computed = min(start + PREFILL_CHUNK, len(draft_seq.tokens) - 1)
            self._forward([(draft_seq, start, draft_seq.tokens[start : draft_seq.computed])], EXACT)
        self.prefill_cost.add(seq, self._ctx.clock() - started_at)
        return True

    def _draft(self, seqs: list[SequenceState]) -> dict[SequenceState, list[PieceProbs]]:
        """Extend all the chains by one piece in each pass, until each has ended."""
        chains: dict[SequenceState, list[PieceProbs]] = {seq: [] for seq in seqs}
        acceptance = dict.fromkeys(seqs, 1.0)  # the probability that all of a chain is accepted
        chunks: dict[SequenceState, Chunk] = {}
        for seq in seqs:
            draft_seq = self._draft_seqs[seq]
            chunks[seq] = (draft_seq, draft_seq.computed, draft_seq.tokens[draft_seq.computed :])
        group_size = EXACT
        while chunks:
            started_at = self._ctx.clock()
            logits, states = self._forward(list(chunks.values()), group_size)
            results = self._next_pieces({seq: len(chains[seq]) for seq in chunks}, logits, states)
            rows = Work(sum(len(pieces) for *_, pieces in chunks.values()))
            self.time_pass(self._ctx.clock() - started_at, self._ctx.costs.seconds(rows))
            chunks = {}
            for seq, (step, prob) in results.items():
                chains[seq].append(step)
                acceptance[seq] *= prob
                depth = len(chains[seq])
                if acceptance[seq] >= self._config.confidence and depth < self._max_depth(seq):
                    draft_seq = self._draft_seqs[seq]
                    index = len(draft_seq.tokens) + depth - 1
                    chunks[seq] = (draft_seq, index, [followed_piece(step)])
            group_size = self.group_size
        self._commit(self._draft_seqs[seq] for seq in seqs)
        return chains

    def _commit(self, draft_seqs: Iterable[DraftSequence]) -> None:
        """Record that all the verified pieces of these sequences are in the KV cache."""
        for draft_seq in draft_seqs:
            draft_seq.computed = len(draft_seq.tokens)
            self._loaded.block_manager.publish(draft_seq)

    def _max_depth(self, seq: SequenceState) -> int:
        return min(self._config.model_depth, self._context // 2, seq.remaining)

    def _forward(self, chunks: Sequence[Chunk], group_size: int) -> tuple[Tensor, Tensor]:
        """Run the draft model. Return the logits and the last hidden state after each chunk."""
        tokens: list[int] = []
        segments = []
        last_rows = []
        for draft_seq, start, pieces in chunks:
            tokens += pieces
            segments.append(Segment(draft_seq.pages, start, len(pieces), start + len(pieces)))
            last_rows.append(len(tokens) - 1)
        batch = ForwardBatch(tokens, segments, last_rows)
        return self._loaded.model.forward(batch, self.groups[group_size])

    def _next_pieces(
        self, depths: dict[SequenceState, int], logits: Tensor, states: Tensor
    ) -> dict[SequenceState, tuple[PieceProbs, float]]:
        """Choose each chain's next pieces, with the probability that the first is accepted."""
        if self._config.mapping == "direct":
            logits.masked_fill_(self._unshared, -torch.inf)
        pieces, probs = candidate_pieces(logits)
        first_probs = torch.from_numpy(probs[:, 0]).to(states.device)
        log_odds = acceptance_logits(self._loaded.acceptance, states, first_probs)
        accepted = log_odds.sigmoid().tolist()
        results = {}
        for row, (seq, depth) in enumerate(depths.items()):
            sampling = seq.sampling
            noise = SamplingNoise(sampling.temperature, sampling.seed, len(seq.tokens) + depth)
            step = top_pieces(pieces[row], probs[row], self._vocab_mapper, noise)
            results[seq] = step, accepted[row]
        return results

    def _to_target_tokens(self, seq: SequenceState, chain: list[PieceProbs]) -> TokenTrie:
        mapping = self._config.mapping
        if mapping == "string":
            return trie_from_text(chain, self._vocab_mapper)
        ngrams = self._ngrams.get(seq.request.tenant, {}) if mapping == "ngram" else {}
        return trie_from_pieces(chain, self._vocab_mapper, ngrams)


def _group_sizes(ranks: int) -> tuple[int, ...]:
    return tuple(size for size in (1, 2, 4) if size <= ranks)
