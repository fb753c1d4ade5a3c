"""Drafts with the EAGLE-3 head, one depth of the whole batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from serving.drafters.source import Opinion, Source
from serving.drafters.tree import Node
from serving.engine.cache import TargetCache
from serving.engine.job import Job
from serving.engine.noise import gumbels, noise_key
from serving.engine.sampler import Scores
from serving.models.head import Drafter, Head
from serving.models.target import Target
from serving.ops.base import PAGE, AttentionLayer, Segment

WIDTH = 3  # nodes of one job expanded at each depth
CHILDREN = 4
WORTH_A_PASS = 0.2  # the least total weight for which the head runs again
CATCH_UP_ROWS = 512


@dataclass
class Draft:
    """The head's rows for one job in one step."""

    trunk: int
    parents: list[int] = field(default_factory=list)
    rows: dict[Node, tuple[int, Tensor]] = field(default_factory=dict)  # index, output state


class HeadSource(Source):
    """Its cache uses the target's page numbers. The row for token i, which reads the features of
    token i - 1, is stored at index i. A page then depends only on its prefix and can be shared,
    and index 0 is never used.

    Rows are built when they are first needed, so a step without the head costs it nothing, and a
    swap only has to forget which rows are built.
    """

    name = "head"
    costly = True

    def __init__(self, target: Target, cache: TargetCache, fingerprint: str, depth: int) -> None:
        self._target, self._cache, self._fingerprint = target, cache, fingerprint
        self._depth, self.scratch_slots = depth, WIDTH * (depth - 1)
        spec = target.spec
        layer = AttentionLayer(spec.heads, spec.kv_heads, spec.head_dim, spec.rotary(cache.context))
        self._kv = target.backend.cache([layer], cache.pool.size)
        self._head: Head | None = None
        self.version: int | None = None
        self._built: dict[Job, int] = {}  # indices below this hold true features
        self._built_pages: dict[int, int] = {}  # full page -> its serial when it was built
        self._drafts: dict[Job, Draft] = {}

    @property
    def ready(self) -> bool:
        return self._head is not None

    def prepare(self, drafter: Drafter) -> Head:
        """Checks and packs a drafter. Safe on any thread, while steps go on."""
        tensors = drafter.tensors(self._target.spec, self._fingerprint)
        return Head(tensors, self._target.spec, self._target.backend.linears(int8=True))

    def swap(self, head: Head, version: int | None) -> None:
        self._head, self.version = head, version
        self._built.clear()
        self._built_pages.clear()

    def release(self, job: Job) -> None:
        self._built.pop(job, None)
        self._drafts.pop(job, None)

    def propose(self, nodes: Sequence[Node]) -> list[Opinion | None]:
        head = self._head
        assert head is not None
        if nodes[0].depth == 0:
            chosen, states = list(nodes), self._start(head, nodes)
        elif chosen := self._worthwhile(nodes):
            states = self._deepen(head, chosen)
        else:
            return [None] * len(nodes)
        logits, ids = head.logits(states).numpy(), head.token_ids.numpy()
        opinions = {
            node: _opinion(node, row, ids) for node, row in zip(chosen, logits, strict=True)
        }
        return [opinions.get(node) for node in nodes]

    def _start(self, head: Head, roots: Sequence[Node]) -> Tensor:
        spans = [(root.job, self._catch_up(head, root.job), len(root.job.tokens)) for root in roots]
        states, qkv, segments = self._true_rows(head, spans)
        attended = self._kv.attend(0, qkv, self._kv.plan(segments))
        last = torch.tensor([segment.count for segment in segments]).cumsum(0) - 1
        states = head.advance(states.index_select(0, last), attended.index_select(0, last))
        for root, (job, start, end), state in zip(roots, spans, states, strict=True):
            self._drafts[job] = Draft(end, rows={root: (end - 1, state)})
            self._mark_built(job, start, end)
        return states

    def _catch_up(self, head: Head, job: Job) -> int:
        """Stores all but a few of the job's missing rows, and returns where those start."""
        start, end = self._built.get(job, 0), len(job.tokens) - 1
        serials = self._cache.pool.serials
        while (boundary := (start // PAGE + 1) * PAGE) <= end:
            page = job.pages[start // PAGE]
            if self._built_pages.get(page) != serials[page]:
                break
            start = boundary
        start = max(start, 1)
        while end - start > PAGE:
            stop = min(start + CATCH_UP_ROWS, end)
            _, qkv, segments = self._true_rows(head, [(job, start, stop)])
            self._kv.store(0, qkv, self._kv.plan(segments))
            self._mark_built(job, start, stop)
            start = stop
        return start

    def _mark_built(self, job: Job, start: int, end: int) -> None:
        self._built[job] = end
        for page in job.pages[start // PAGE : end // PAGE]:
            self._built_pages[page] = self._cache.pool.serials[page]

    def _true_rows(
        self, head: Head, spans: Sequence[tuple[Job, int, int]]
    ) -> tuple[Tensor, Tensor, list[Segment]]:
        features = torch.cat([self._cache.features(job, a - 1, b - 1) for job, a, b in spans])
        states = head.fuse(features[:, : 3 * self._target.spec.width].float())
        tokens = [token for job, a, b in spans for token in job.tokens[a:b]]
        segments = [Segment(job.pages, a, b - a, b, first=1) for job, a, b in spans]
        return states, head.qkv(self._target.embed(tokens), states), segments

    def _worthwhile(self, nodes: Sequence[Node]) -> list[Node]:
        """The heaviest nodes of each job whose parents the head has read, grouped by job."""
        if nodes[0].depth >= self._depth:
            return []
        by_job: dict[Job, list[Node]] = {}
        for node in sorted(nodes, key=lambda node: -node.weight):
            if node.parent in self._drafts[node.job].rows:
                by_job.setdefault(node.job, []).append(node)
        chosen = [node for group in by_job.values() for node in group[:WIDTH]]
        return chosen if sum(node.weight for node in chosen) >= WORTH_A_PASS else []

    def _deepen(self, head: Head, nodes: list[Node]) -> Tensor:
        starts: dict[Job, int] = {}
        inputs, indices = [], []
        for node in nodes:
            draft = self._drafts[node.job]
            assert node.parent is not None
            parent, state = draft.rows[node.parent]
            indices.append(draft.trunk + len(draft.parents))
            starts.setdefault(node.job, indices[-1])
            draft.parents.append(parent)
            inputs.append(state)
        segments = []
        for job, start in starts.items():
            draft = self._drafts[job]
            count = draft.trunk + len(draft.parents) - start
            segments.append(Segment(job.pages, start, count, draft.trunk, draft.parents, first=1))
        states = torch.stack(inputs)
        qkv = head.qkv(self._target.embed([node.token for node in nodes]), states)
        states = head.advance(states, self._kv.attend(0, qkv, self._kv.plan(segments)))
        for node, index, state in zip(nodes, indices, states, strict=True):
            self._drafts[node.job].rows[node] = (index, state)
        return states


def _opinion(node: Node, logits: Scores, ids: np.typing.NDArray[np.int64]) -> Opinion | None:
    peak, sampling = logits.max(), node.job.sampling
    if not np.isfinite(peak):
        return None
    scores = logits - peak
    chances = np.exp(scores)
    chances /= chances.sum()
    likely = np.flatnonzero(chances > 0.002)
    ranks = scores[likely]
    if sampling.temperature:  # offer the tokens that the target's own noise favours
        noise = gumbels(noise_key(sampling.seed, node.next_position), ids[likely])
        ranks = ranks + noise * sampling.temperature
    best = likely[ranks.argsort()[-CHILDREN:]]
    return Opinion(dict(zip(ids[best].tolist(), chances[best].tolist(), strict=True)), node.depth)
