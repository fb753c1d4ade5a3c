"""Drafts with a small language model, in any vocabulary (OSD, OmniDraft)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from conf.schema import DraftConfig
from serving.core.request import Request
from serving.core.sequence import Job
from serving.core.tree import Node
from serving.distributed.executor import Ranks
from serving.kv_cache.block_manager import PagePool
from serving.models.draft.draft_model import ACCEPTANCE, Changed, acceptance_logits
from serving.models.draft.drafter import Blueprint, Drafter
from serving.models.draft.easyspec import GroupedModel
from serving.models.draft.layer_groups import SAMPLE, choose_groups
from serving.ops.base import PAGE, Segment
from serving.spec_decode.proposer import LearnedSource, Opinion
from serving.spec_decode.proposers.token_trie import (
    CONSIDERED,
    Outline,
    Step,
    by_pieces,
    by_text,
    choose,
)

CATCH_UP_ROWS = 256
MOST_PAGES = 4096


@dataclass(frozen=True)
class Loaded:
    model: GroupedModel
    acceptance: Tensor
    pool: PagePool


@dataclass(eq=False)
class Shadow:
    """A job's text in the small model's pieces, and its place in that model's cache."""

    request: Request
    read: int = 0  # of the job's tokens
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    prefix: list[Hashable] = field(default_factory=list)
    computed: int = 0


class ModelSource(LearnedSource[Loaded]):
    """Drafts one chain from the root, with a few alternatives at each depth, until the acceptance
    head doubts the whole of it. Deeper nodes only read the result.

    Drafted rows are never kept: the next step's first pass covers all that was accepted. That pass
    is always exact, which is EasySpec's calibration. The others group the layers by `mode`.
    """

    name = "model"

    def __init__(
        self, blueprint: Blueprint, ranks: Ranks, target_pool: PagePool, config: DraftConfig
    ) -> None:
        assert blueprint.small is not None
        self._blueprint, self._small, self._bridge = blueprint, blueprint.small, blueprint.bridge
        self._config, self._like = config, target_pool
        self.modes = config.layer_groups or _group_sizes(ranks.group.size)
        self.mode = self.modes[0]
        self._ranks = ranks if max(self.modes) > 1 else Ranks(ranks.backend)
        self._pages = min(target_pool.size * 5 // 4, MOST_PAGES)  # pieces may outnumber tokens
        self._context = min(self._small.spec.context, self._pages * PAGE)
        self._unshared = torch.from_numpy(self._bridge.direct < 0).to(ranks.backend.device)
        # OmniDraft's n-gram cache: for each tenant, the runs of pieces that its replies have held.
        self._runs: defaultdict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._shadows: dict[Job, Shadow] = {}
        self._outlines: dict[Job, Outline] = {}
        self._room = config.model_depth  # slots past a shadow's newest piece
        self._reach = config.model_depth  # and positions
        self._model = self.prepare(None)
        text = list(self._bridge.small.split(SAMPLE)[: min(self._context, self._pages * PAGE // 3)])
        probe, layers = self._model.model.probe, self._small.spec.layers
        self.groups = {
            size: choose_groups(probe, text, layers, size, config.group_error)
            for size in {1, *self.modes}
        }

    def prepare(self, drafter: Drafter | None) -> Loaded:
        changes = self._blueprint.open(drafter) if drafter else {}
        ranks, weights = self._ranks, Changed(self._small, changes)
        model = ranks.build(GroupedModel, weights, ranks, self._pages, self._context)
        acceptance = changes.get(ACCEPTANCE, torch.zeros(weights.spec.width + 2))
        pool = PagePool(self._pages, self._like.shares_prefixes)
        return Loaded(model, ranks.backend.hold(acceptance).float(), pool)

    def swap(self, prepared: Loaded, version: int | None) -> None:
        self._model, self.version = prepared, version
        self._shadows.clear()

    def release(self, job: Job) -> None:
        self._outlines.pop(job, None)
        if shadow := self._shadows.pop(job, None):
            self._model.pool.release(shadow)

    def learn(self, job: Job) -> None:
        self._remember(job.request.tenant, job.tokens)

    def erase(self, tenant: str) -> None:
        self._runs.pop(tenant, None)
        self._model.pool.forget_prefixes()

    def state(self) -> dict[str, list[int]]:
        return {tenant: list(runs.values()) for tenant, runs in self._runs.items()}

    def restore(self, state: dict[str, list[int]]) -> None:
        for tenant, tokens in state.items():
            self._remember(tenant, tokens)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        if nodes[0].depth == 0:
            chains = self._draft([node.job for node in nodes if self._catch_up(node.job)])
            self._outlines = {job: self._outline(job, steps) for job, steps in chains.items()}
        found = (self._outlines.get(node.job, {}).get(node.branch) for node in nodes)
        return [
            None if chances is None else Opinion(chances, node.depth)
            for node, chances in zip(nodes, found, strict=True)
        ]

    def _remember(self, tenant: str, tokens: list[int]) -> None:
        for token in set(tokens):
            if len(pieces := self._bridge.pieces(token)) > 1:
                self._runs[tenant][pieces] = token

    def _catch_up(self, job: Job) -> bool:
        """Leaves a few rows for the chain's first pass. False if there is no room."""
        pool, depth = self._model.pool, self._room
        shadow = self._shadows.setdefault(job, Shadow(job.request))
        shadow.tokens += self._bridge.translate(job.tokens[shadow.read :])
        shadow.read = len(job.tokens)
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

    def _draft(self, jobs: list[Job]) -> dict[Job, list[Step]]:
        chains: dict[Job, list[Step]] = {job: [] for job in jobs}
        hopes = dict.fromkeys(jobs, 1.0)  # that the whole chain is right, for those that go on
        shadows = [self._shadows[job] for job in jobs]
        runs = [(each, each.computed, each.tokens[each.computed :]) for each in shadows]
        size = 1
        while runs:
            steps, sure = self._next(list(hopes), chains, *self._run(runs, size))
            going_on, runs, size = zip(list(hopes), steps, sure, strict=True), [], self.mode
            for job, step, chance in going_on:
                chains[job].append(step)
                hopes[job] *= chance
                shadow, depth = self._shadows[job], len(chains[job])
                if hopes[job] >= self._config.confidence and depth < self._deepest(job):
                    runs.append((shadow, len(shadow.tokens) + depth - 1, [next(iter(step))]))
                else:
                    del hopes[job]
        self._commit(shadows)
        return chains

    def _commit(self, shadows: Iterable[Shadow]) -> None:
        for shadow in shadows:
            shadow.computed = len(shadow.tokens)
            self._model.pool.publish(shadow)

    def _deepest(self, job: Job) -> int:
        return min(self._config.model_depth, self._context // 2, job.remaining)

    def _run(self, runs: list[tuple[Shadow, int, list[int]]], size: int) -> tuple[Tensor, Tensor]:
        """The logits and the state after each run of pieces, which starts at the given index."""
        pieces = [piece for _, _, run in runs for piece in run]
        segments = [Segment(s.pages, at, len(run), at + len(run)) for s, at, run in runs]
        last = [end - 1 for end in accumulate(segment.count for segment in segments)]
        return self._model.model.forward(pieces, segments, last, self.groups[size])

    def _next(
        self, jobs: list[Job], chains: dict[Job, list[Step]], logits: Tensor, states: Tensor
    ) -> tuple[list[Step], list[float]]:
        """Each job's next step, and the chance that its piece is right."""
        if self._config.mapping == "direct":
            logits.masked_fill_(self._unshared, -torch.inf)
        top = logits.softmax(1).nan_to_num_(0).topk(min(CONSIDERED, logits.shape[1]))
        steps = []
        for job, chances, pieces in zip(jobs, *(part.cpu().numpy() for part in top), strict=True):
            sampling, position = job.sampling, len(job.tokens) + len(chains[job])
            steps.append(
                choose(pieces, chances, self._bridge, sampling.temperature, sampling.seed, position)
            )
        sure = acceptance_logits(self._model.acceptance, states, top.values[:, 0]).sigmoid()
        return steps, sure.tolist()

    def _outline(self, job: Job, steps: list[Step]) -> Outline:
        if self._config.mapping == "string":
            return by_text(steps, self._bridge)
        runs = self._runs.get(job.request.tenant, {}) if self._config.mapping == "ngram" else {}
        return by_pieces(steps, self._bridge, runs)


def _group_sizes(ranks: int) -> tuple[int, ...]:
    return tuple(size for size in (1, 2, 4) if size <= ranks)
