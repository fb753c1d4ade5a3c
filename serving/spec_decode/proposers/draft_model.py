"""Drafts with a small language model, in any vocabulary (OSD, OmniDraft)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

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
from serving.models.draft.easyspec import LayerParallelModel
from serving.models.draft.layer_groups import SAMPLE, choose_groups
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, TrainedProposer
from serving.spec_decode.proposers.token_trie import (
    CANDIDATE_PIECES,
    PieceProbs,
    TokenTrie,
    top_pieces,
    trie_from_pieces,
    trie_from_text,
)

CATCH_UP_ROWS = 256
MAX_PAGES = 4096


@dataclass(frozen=True)
class LoadedDraftModel:
    model: LayerParallelModel
    acceptance: Tensor
    pool: BlockManager


@dataclass(eq=False)
class DraftSequence:
    """A job's text in the small model's pieces, and its place in that model's cache."""

    request: Request
    read: int = 0  # of the job's tokens
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    prefix: list[Hashable] = field(default_factory=list)
    computed: int = 0


class DraftModelProposer(TrainedProposer[LoadedDraftModel]):
    """Drafts one chain from the root, with a few alternatives at each depth, until the acceptance
    head doubts the whole of it. Deeper nodes only read the result.

    Drafted rows are never kept: the next step's first pass covers all that was accepted. That pass
    is always exact, which is EasySpec's calibration. The others group the layers by `mode`.
    """

    name = "model"

    def __init__(
        self, ctx: ProposerContext, executor: TensorParallelExecutor | None = None
    ) -> None:
        """`executor` is where the draft model runs, if not on the target's ranks."""
        drafter_spec, config, target_pool = ctx.drafter_spec, ctx.config, ctx.cache.block_manager
        ranks = executor or ctx.target.executor
        assert drafter_spec.small is not None
        self._drafter_spec, self._small, self._vocab_mapper = (
            drafter_spec,
            drafter_spec.small,
            drafter_spec.vocab_mapper,
        )
        self._config, self._like = config, target_pool
        self.modes = config.layer_groups or _group_sizes(ranks.group.size)
        self.group_size = self.modes[0]
        self._ranks = ranks if max(self.modes) > 1 else TensorParallelExecutor(ranks.backend)
        self._pages = min(target_pool.size * 5 // 4, MAX_PAGES)  # pieces may outnumber tokens
        self._context = min(self._small.spec.context, self._pages * PAGE_SIZE)
        self._unshared = torch.from_numpy(self._vocab_mapper.direct < 0).to(ranks.backend.device)
        # OmniDraft's n-gram cache: for each tenant, the runs of pieces that its replies have held.
        self._runs: defaultdict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._draft_seqs: dict[SequenceState, DraftSequence] = {}
        self._tries: dict[SequenceState, TokenTrie] = {}
        self._draft_slots = config.model_depth  # slots past a draft_seq's newest piece
        self._draft_positions = config.model_depth  # and positions
        self._loaded = self.prepare(None)
        text = list(
            self._vocab_mapper.small.encode(SAMPLE)[
                : min(self._context, self._pages * PAGE_SIZE // 3)
            ]
        )
        probe, layers = self._loaded.model.probe, self._small.spec.num_layers
        self.groups = {
            size: choose_groups(probe, text, layers, size, config.group_error)
            for size in {1, *self.modes}
        }

    def prepare(self, drafter: DrafterWeights | None) -> LoadedDraftModel:
        changes = self._drafter_spec.open(drafter) if drafter else {}
        ranks, weights = self._ranks, FineTunedWeights(self._small, changes)
        model = ranks.build(LayerParallelModel, weights, ranks, self._pages, self._context)
        acceptance = changes.get(ACCEPTANCE, torch.zeros(weights.spec.hidden_size + 2))
        pool = BlockManager(self._pages, self._like.shares_prefixes)
        return LoadedDraftModel(model, ranks.backend.load_weight(acceptance).float(), pool)

    def swap(self, prepared: LoadedDraftModel, version: int | None) -> None:
        self._loaded, self.version = prepared, version
        self._draft_seqs.clear()

    def begin_step(self, mode: int) -> None:
        self.group_size = mode

    def release(self, seq: SequenceState) -> None:
        self._tries.pop(seq, None)
        if draft_seq := self._draft_seqs.pop(seq, None):
            self._loaded.pool.release(draft_seq)

    def learn(self, seq: SequenceState) -> None:
        self._remember(seq.request.tenant, seq.tokens)

    def erase(self, tenant: str) -> None:
        self._runs.pop(tenant, None)
        self._loaded.pool.forget_prefixes()

    def state(self) -> dict[str, list[int]]:
        return {tenant: list(runs.values()) for tenant, runs in self._runs.items()}

    def restore(self, state: dict[str, list[int]]) -> None:
        for tenant, tokens in state.items():
            self._remember(tenant, tokens)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            chains = self._draft([node.seq for node in nodes if self._catch_up(node.seq)])
            self._tries = {seq: self._outline(seq, steps) for seq, steps in chains.items()}
        found = (self._tries.get(node.seq, {}).get(node.branch) for node in nodes)
        return [
            None if probs is None else Proposal(probs, node.depth)
            for node, probs in zip(nodes, found, strict=True)
        ]

    def _remember(self, tenant: str, tokens: list[int]) -> None:
        for token in set(tokens):
            if len(pieces := self._vocab_mapper.pieces(token)) > 1:
                self._runs[tenant][pieces] = token

    def _catch_up(self, seq: SequenceState) -> bool:
        """Leaves a few rows for the chain's first pass. False if there is no room."""
        pool, depth = self._loaded.pool, self._draft_slots
        draft_seq = self._draft_seqs.setdefault(seq, DraftSequence(seq.request))
        draft_seq.tokens += self._vocab_mapper.translate(seq.tokens[draft_seq.read :])
        draft_seq.read = len(seq.tokens)
        if (
            len(draft_seq.tokens) + self._draft_positions > self._context
        ):  # it starts afresh on the text's end
            pool.release(draft_seq)
            del draft_seq.tokens[: -(self._context // 2)]
        if not draft_seq.pages:
            pool.reuse_prefix(draft_seq)
        if not pool.reserve(draft_seq, len(draft_seq.tokens) + depth):
            pool.release(draft_seq)
            return False
        while len(draft_seq.tokens) - draft_seq.computed > CATCH_UP_ROWS:
            start, draft_seq.computed = draft_seq.computed, draft_seq.computed + CATCH_UP_ROWS
            self._forward([(draft_seq, start, draft_seq.tokens[start : draft_seq.computed])], 1)
        return True

    def _draft(self, seqs: list[SequenceState]) -> dict[SequenceState, list[PieceProbs]]:
        chains: dict[SequenceState, list[PieceProbs]] = {seq: [] for seq in seqs}
        hopes = dict.fromkeys(seqs, 1.0)  # that the whole chain is right, for those that go on
        draft_seqs = [self._draft_seqs[seq] for seq in seqs]
        runs = [(each, each.computed, each.tokens[each.computed :]) for each in draft_seqs]
        size = 1
        while runs:
            steps, sure = self._next(list(hopes), chains, *self._forward(runs, size))
            going_on, runs, size = zip(list(hopes), steps, sure, strict=True), [], self.group_size
            for seq, step, prob in going_on:
                chains[seq].append(step)
                hopes[seq] *= prob
                draft_seq, depth = self._draft_seqs[seq], len(chains[seq])
                if hopes[seq] >= self._config.confidence and depth < self._deepest(seq):
                    runs.append((draft_seq, len(draft_seq.tokens) + depth - 1, [next(iter(step))]))
                else:
                    del hopes[seq]
        self._commit(draft_seqs)
        return chains

    def _commit(self, draft_seqs: Iterable[DraftSequence]) -> None:
        for draft_seq in draft_seqs:
            draft_seq.computed = len(draft_seq.tokens)
            self._loaded.pool.publish(draft_seq)

    def _deepest(self, seq: SequenceState) -> int:
        return min(self._config.model_depth, self._context // 2, seq.remaining)

    def _forward(
        self, runs: list[tuple[DraftSequence, int, list[int]]], size: int
    ) -> tuple[Tensor, Tensor]:
        """The logits and the state after each run of pieces, which starts at the given index."""
        pieces = [piece for _, _, run in runs for piece in run]
        segments = [Segment(s.pages, at, len(run), at + len(run)) for s, at, run in runs]
        last = [end - 1 for end in accumulate(segment.count for segment in segments)]
        return self._loaded.model.forward(ForwardBatch(pieces, segments, last), self.groups[size])

    def _next(
        self,
        seqs: list[SequenceState],
        chains: dict[SequenceState, list[PieceProbs]],
        logits: Tensor,
        states: Tensor,
    ) -> tuple[list[PieceProbs], list[float]]:
        """Each job's next step, and the chance that its piece is right."""
        if self._config.mapping == "direct":
            logits.masked_fill_(self._unshared, -torch.inf)
        top = logits.softmax(1).nan_to_num_(0).topk(min(CANDIDATE_PIECES, logits.shape[1]))
        steps = []
        for seq, probs, pieces in zip(seqs, *(part.cpu().numpy() for part in top), strict=True):
            sampling, position = seq.sampling, len(seq.tokens) + len(chains[seq])
            noise = SamplingNoise(sampling.temperature, sampling.seed, position)
            steps.append(top_pieces(pieces, probs, self._vocab_mapper, noise))
        sure = acceptance_logits(self._loaded.acceptance, states, top.values[:, 0]).sigmoid()
        return steps, sure.tolist()

    def _outline(self, seq: SequenceState, steps: list[PieceProbs]) -> TokenTrie:
        if self._config.mapping == "string":
            return trie_from_text(steps, self._vocab_mapper)
        runs = self._runs.get(seq.request.tenant, {}) if self._config.mapping == "ngram" else {}
        return trie_from_pieces(steps, self._vocab_mapper, runs)


def _group_sizes(ranks: int) -> tuple[int, ...]:
    return tuple(size for size in (1, 2, 4) if size <= ranks)
