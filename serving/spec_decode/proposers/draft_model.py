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
from serving.models.draft.draft_model import ACCEPTANCE, Changed, acceptance_logits
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.easyspec import LayerParallelModel
from serving.models.draft.layer_groups import SAMPLE, choose_groups
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import Proposal, TrainedProposer
from serving.spec_decode.proposers.token_trie import (
    CONSIDERED,
    Step,
    TokenTrie,
    by_pieces,
    by_text,
    choose,
)

CATCH_UP_ROWS = 256
MOST_PAGES = 4096


@dataclass(frozen=True)
class Loaded:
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


class DraftModelProposer(TrainedProposer[Loaded]):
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
        self._pages = min(target_pool.size * 5 // 4, MOST_PAGES)  # pieces may outnumber tokens
        self._context = min(self._small.spec.context, self._pages * PAGE_SIZE)
        self._unshared = torch.from_numpy(self._vocab_mapper.direct < 0).to(ranks.backend.device)
        # OmniDraft's n-gram cache: for each tenant, the runs of pieces that its replies have held.
        self._runs: defaultdict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._shadows: dict[SequenceState, DraftSequence] = {}
        self._outlines: dict[SequenceState, TokenTrie] = {}
        self._room = config.model_depth  # slots past a shadow's newest piece
        self._reach = config.model_depth  # and positions
        self._model = self.prepare(None)
        text = list(
            self._vocab_mapper.small.split(SAMPLE)[
                : min(self._context, self._pages * PAGE_SIZE // 3)
            ]
        )
        probe, layers = self._model.model.probe, self._small.spec.num_layers
        self.groups = {
            size: choose_groups(probe, text, layers, size, config.group_error)
            for size in {1, *self.modes}
        }

    def prepare(self, drafter: DrafterWeights | None) -> Loaded:
        changes = self._drafter_spec.open(drafter) if drafter else {}
        ranks, weights = self._ranks, Changed(self._small, changes)
        model = ranks.build(LayerParallelModel, weights, ranks, self._pages, self._context)
        acceptance = changes.get(ACCEPTANCE, torch.zeros(weights.spec.hidden_size + 2))
        pool = BlockManager(self._pages, self._like.shares_prefixes)
        return Loaded(model, ranks.backend.hold(acceptance).float(), pool)

    def swap(self, prepared: Loaded, version: int | None) -> None:
        self._model, self.version = prepared, version
        self._shadows.clear()

    def begin_step(self, mode: int) -> None:
        self.group_size = mode

    def release(self, seq: SequenceState) -> None:
        self._outlines.pop(seq, None)
        if shadow := self._shadows.pop(seq, None):
            self._model.pool.release(shadow)

    def learn(self, seq: SequenceState) -> None:
        self._remember(seq.request.tenant, seq.tokens)

    def erase(self, tenant: str) -> None:
        self._runs.pop(tenant, None)
        self._model.pool.forget_prefixes()

    def state(self) -> dict[str, list[int]]:
        return {tenant: list(runs.values()) for tenant, runs in self._runs.items()}

    def restore(self, state: dict[str, list[int]]) -> None:
        for tenant, tokens in state.items():
            self._remember(tenant, tokens)

    def propose(self, nodes: Sequence[Node]) -> list[Proposal | None]:
        if nodes[0].depth == 0:
            chains = self._draft([node.seq for node in nodes if self._catch_up(node.seq)])
            self._outlines = {seq: self._outline(seq, steps) for seq, steps in chains.items()}
        found = (self._outlines.get(node.seq, {}).get(node.branch) for node in nodes)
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
        pool, depth = self._model.pool, self._room
        shadow = self._shadows.setdefault(seq, DraftSequence(seq.request))
        shadow.tokens += self._vocab_mapper.translate(seq.tokens[shadow.read :])
        shadow.read = len(seq.tokens)
        if len(shadow.tokens) + self._reach > self._context:  # it starts afresh on the text's end
            pool.release(shadow)
            del shadow.tokens[: -(self._context // 2)]
        if not shadow.pages:
            pool.reuse_prefix(shadow)
        if not pool.reserve(shadow, len(shadow.tokens) + depth):
            pool.release(shadow)
            return False
        while len(shadow.tokens) - shadow.computed > CATCH_UP_ROWS:
            start, shadow.computed = shadow.computed, shadow.computed + CATCH_UP_ROWS
            self._run([(shadow, start, shadow.tokens[start : shadow.computed])], 1)
        return True

    def _draft(self, seqs: list[SequenceState]) -> dict[SequenceState, list[Step]]:
        chains: dict[SequenceState, list[Step]] = {seq: [] for seq in seqs}
        hopes = dict.fromkeys(seqs, 1.0)  # that the whole chain is right, for those that go on
        shadows = [self._shadows[seq] for seq in seqs]
        runs = [(each, each.computed, each.tokens[each.computed :]) for each in shadows]
        size = 1
        while runs:
            steps, sure = self._next(list(hopes), chains, *self._run(runs, size))
            going_on, runs, size = zip(list(hopes), steps, sure, strict=True), [], self.group_size
            for seq, step, prob in going_on:
                chains[seq].append(step)
                hopes[seq] *= prob
                shadow, depth = self._shadows[seq], len(chains[seq])
                if hopes[seq] >= self._config.confidence and depth < self._deepest(seq):
                    runs.append((shadow, len(shadow.tokens) + depth - 1, [next(iter(step))]))
                else:
                    del hopes[seq]
        self._commit(shadows)
        return chains

    def _commit(self, shadows: Iterable[DraftSequence]) -> None:
        for shadow in shadows:
            shadow.computed = len(shadow.tokens)
            self._model.pool.publish(shadow)

    def _deepest(self, seq: SequenceState) -> int:
        return min(self._config.model_depth, self._context // 2, seq.remaining)

    def _run(
        self, runs: list[tuple[DraftSequence, int, list[int]]], size: int
    ) -> tuple[Tensor, Tensor]:
        """The logits and the state after each run of pieces, which starts at the given index."""
        pieces = [piece for _, _, run in runs for piece in run]
        segments = [Segment(s.pages, at, len(run), at + len(run)) for s, at, run in runs]
        last = [end - 1 for end in accumulate(segment.count for segment in segments)]
        return self._model.model.forward(ForwardBatch(pieces, segments, last), self.groups[size])

    def _next(
        self,
        seqs: list[SequenceState],
        chains: dict[SequenceState, list[Step]],
        logits: Tensor,
        states: Tensor,
    ) -> tuple[list[Step], list[float]]:
        """Each job's next step, and the chance that its piece is right."""
        if self._config.mapping == "direct":
            logits.masked_fill_(self._unshared, -torch.inf)
        top = logits.softmax(1).nan_to_num_(0).topk(min(CONSIDERED, logits.shape[1]))
        steps = []
        for seq, probs, pieces in zip(seqs, *(part.cpu().numpy() for part in top), strict=True):
            sampling, position = seq.sampling, len(seq.tokens) + len(chains[seq])
            noise = SamplingNoise(sampling.temperature, sampling.seed, position)
            steps.append(choose(pieces, probs, self._vocab_mapper, noise))
        sure = acceptance_logits(self._model.acceptance, states, top.values[:, 0]).sigmoid()
        return steps, sure.tolist()

    def _outline(self, seq: SequenceState, steps: list[Step]) -> TokenTrie:
        if self._config.mapping == "string":
            return by_text(steps, self._vocab_mapper)
        runs = self._runs.get(seq.request.tenant, {}) if self._config.mapping == "ngram" else {}
        return by_pieces(steps, self._vocab_mapper, runs)


def _group_sizes(ranks: int) -> tuple[int, ...]:
    return tuple(size for size in (1, 2, 4) if size <= ranks)
