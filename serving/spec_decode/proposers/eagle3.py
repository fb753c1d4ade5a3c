"""What any drafting with the EAGLE-3 head needs: its weights, and a cache that is up to date."""

from collections.abc import Sequence

from torch import Tensor

from serving.core.sequence import Job
from serving.kv_cache.target_cache import TargetCache
from serving.models.draft.drafter import Blueprint, Drafter
from serving.models.draft.eagle3 import Head
from serving.models.llama import Target
from serving.ops.base import PAGE, AttentionLayer, Segment
from serving.spec_decode.proposer import LearnedSource

CATCH_UP_ROWS = 512


class HeadSource(LearnedSource[Head | None]):
    """Its cache uses the target's page numbers. The row for token i, which reads the features of
    token i - 1, is stored at index i. A page then depends only on its prefix and can be shared,
    and index 0 is never used.

    Rows are built when they are first needed, so a step without the head costs it nothing, and a
    swap only has to forget which rows are built.
    """

    name = "head"

    def __init__(
        self,
        target: Target,
        cache: TargetCache,
        blueprint: Blueprint,
        depth: int,
        scratch_slots: int,
    ) -> None:
        self._target, self._cache, self._blueprint = target, cache, blueprint
        self._depth, self.scratch_slots = depth, scratch_slots
        spec = target.spec
        rotary = spec.rotary(cache.context + scratch_slots).to(target.backend.device)
        layer = AttentionLayer(spec.heads, spec.kv_heads, spec.head_dim, rotary)
        self._kv = target.backend.cache([layer], cache.pool.size)
        self._head: Head | None = None
        self._adapter_of: dict[Job, int] = {}
        self._built: dict[Job, int] = {}  # indices below this hold true features
        self._built_pages: dict[int, int] = {}  # full page -> its serial when it was built

    @property
    def ready(self) -> bool:
        return self._head is not None

    def prepare(self, drafter: Drafter | None) -> Head | None:
        if drafter is None:
            return None
        spec, backend = self._target.spec, self._target.backend
        tensors = self._blueprint.open(drafter)
        tensors = {name: tensor.to(backend.device) for name, tensor in tensors.items()}
        return Head(tensors, spec, backend.linears(int8=True))

    def swap(self, prepared: Head | None, version: int | None) -> None:
        self._head, self.version = prepared, version
        self._adapter_of.clear()
        self._built.clear()
        self._built_pages.clear()

    def release(self, job: Job) -> None:
        self._built.pop(job, None)
        self._adapter_of.pop(job, None)

    def _adapters(self, head: Head, jobs: Sequence[Job]) -> Tensor | None:
        if head.router is None:
            return None
        for job in jobs:
            if job not in self._adapter_of:
                self._adapter_of[job] = head.router.adapter(job.request.tenant, job.request.prompt)
        return self._target.backend.upload([self._adapter_of[job] for job in jobs])

    def _missing_rows(
        self, head: Head, jobs: Sequence[Job]
    ) -> tuple[Tensor, Tensor, list[Segment]]:
        """The states, projections and segments that bring each job up to its newest token. The
        caller must store them."""
        spans = [(job, self._catch_up(head, job), len(job.tokens)) for job in jobs]
        return self._true_rows(head, spans)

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
            start = stop
        return start

    def _true_rows(
        self, head: Head, spans: Sequence[tuple[Job, int, int]]
    ) -> tuple[Tensor, Tensor, list[Segment]]:
        states = self._fuse(head, self._cache.features(*((j, a - 1, b - 1) for j, a, b in spans)))
        tokens = [token for job, a, b in spans for token in job.tokens[a:b]]
        segments = [Segment(job.pages, a, b - a, b, first=1) for job, a, b in spans]
        for job, start, end in spans:
            self._built[job] = end
            for page in job.pages[start // PAGE : end // PAGE]:
                self._built_pages[page] = self._cache.pool.serials[page]
        return states, head.qkv(self._target.embed(tokens), states), segments

    def _fuse(self, head: Head, features: Tensor) -> Tensor:
        return head.fuse(features[:, : 3 * self._target.spec.width].bfloat16().float())
