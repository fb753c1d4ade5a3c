"""The engine's step: schedule, draft, one target pass, verify, emit."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from serving.drafters.tree import Tree
from serving.engine.cache import TargetCache
from serving.engine.job import Job
from serving.engine.messages import Event, Request
from serving.engine.scheduler import Scheduler
from serving.engine.speculator import Speculator
from serving.engine.text import Decode
from serving.engine.verifier import verify
from serving.models.target import Target
from serving.ops.base import Segment


@dataclass(frozen=True)
class Result:
    """One job's part of a pass."""

    segment: Segment
    features: Tensor  # for each row of the segment
    logits: Tensor  # for each row of the job's tree, which are the segment's last


class Engine:
    def __init__(
        self,
        target: Target,
        cache: TargetCache,
        scheduler: Scheduler,
        speculator: Speculator,
        decode: Decode,
        trace: Callable[[Job], None],
    ) -> None:
        self.target, self.cache = target, cache
        self.scheduler, self.speculator = scheduler, speculator
        self._decode, self._trace = decode, trace
        self.jobs: dict[str, Job] = {}
        self.counts: Counter[str] = Counter()
        self.accepted_by_source: Counter[str] = Counter()

    def add(self, request: Request) -> None:
        if not 0 < len(request.prompt) <= self.cache.context - request.sampling.max_tokens:
            raise ValueError(f"the request does not fit a context of {self.cache.context} tokens")
        if min(request.prompt) < 0 or max(request.prompt) >= self.target.spec.vocabulary:
            raise ValueError("the prompt holds a token outside the vocabulary")
        self.jobs[request.id] = job = Job(request, self._decode)
        self.scheduler.waiting.append(job)

    def abort(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            job.finish = "abort"
            self._retire(job)

    def step(self) -> list[Event]:
        batch = self.scheduler.schedule()
        for job in batch:
            if not job.decoding:  # new or preempted: what the sources hold for it is gone
                self.speculator.release(job)
        round_ = self.speculator.draft(batch)
        results = self._run_target(batch, round_.trees)
        gained = {job: self._verify(job, round_.trees.get(job), results[job]) for job in batch}
        self.speculator.observe(round_, gained)
        return self._emit(list(batch))

    def _run_target(self, batch: dict[Job, int], trees: dict[Job, Tree]) -> dict[Job, Result]:
        tokens: list[int] = []
        wanted: list[int] = []
        segments, logit_rows = [], []
        for job, count in batch.items():
            trunk, tree = job.computed + count, trees.get(job)
            tokens += job.tokens[job.computed : trunk]
            parents = []
            if tree:
                wanted += range(len(tokens) - 1, len(tokens) - 1 + len(tree.rows))
                tokens += [node.token for node in tree.rows[1:]]
                parents = [trunk - 1 + row for row in tree.parents[1:]]
            logit_rows.append(len(tree.rows) if tree else 0)
            segments.append(Segment(job.pages, job.computed, count + len(parents), trunk, parents))
        started = time.perf_counter()
        logits, features = self.target.forward(tokens, segments, self.cache.kv, wanted)
        if len(wanted) == len(tokens) and all(job.request.learn for job in batch):
            self.speculator.costs.observe(len(tokens), time.perf_counter() - started)
        parts = features.split([segment.count for segment in segments]), logits.split(logit_rows)
        return dict(zip(batch, map(Result, segments, *parts), strict=True))

    def _verify(self, job: Job, tree: Tree | None, result: Result) -> int:
        """Commits what the pass settled for a job, and returns how many tokens it gained."""
        kept = list(range(result.segment.trunk - result.segment.start))
        before, decoding = job.generated, job.decoding
        if tree:
            try:
                path = verify(tree, result.logits.numpy())
            except FloatingPointError as error:
                job.finish, job.error = "error", str(error)
                return 0
            kept += [len(kept) - 1 + row for row in path[1:]]
            if decoding:
                self._count(job, tree, path)
        self.cache.commit(job, result.segment, kept, result.features)
        self.counts["generated_tokens"] += job.generated - before
        if job.generated and not before:
            self.counts["prompt_tokens"] += job.prompt_length
        return job.generated - before

    def _count(self, job: Job, tree: Tree, path: list[int]) -> None:
        outcome = {
            "passes": 1,
            "tokens": len(path),
            "drafts": int(len(tree.rows) > 1),
            "drafted": len(tree.rows) - 1,
            "accepted": len(path) - 1,
        }
        self.counts.update(outcome)
        own = job.acceptance
        for name, count in outcome.items():
            setattr(own, name, getattr(own, name) + count)
        for row in path[1:]:
            source = tree.rows[row].source
            self.accepted_by_source[source] += 1
            own.by_source[source] = own.by_source.get(source, 0) + 1

    def _emit(self, jobs: list[Job]) -> list[Event]:
        events = [event for job in jobs if (event := job.event())]
        for job in jobs:
            if job.finish:
                self._retire(job)
        return events

    def _retire(self, job: Job) -> None:
        if job.request.learn and job.finish in ("stop", "length"):
            for source in self.speculator.sources:
                source.learn(job)
            self._trace(job)
        self.speculator.release(job)
        self.scheduler.remove(job)
        del self.jobs[job.request.id]
