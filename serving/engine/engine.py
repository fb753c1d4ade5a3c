"""The engine's step: schedule, draft, one target pass, verify, emit."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from serving.core.request import Event, Request
from serving.core.sequence import Job
from serving.core.tree import Tree
from serving.engine.scheduler import Scheduler
from serving.kv_cache.target_cache import TargetCache
from serving.models.llama import Target
from serving.ops.base import Segment
from serving.sampling.base import Readout, Sampler
from serving.sampling.grammar import GrammarError, Grammars
from serving.sampling.verification import verify
from serving.spec_decode.speculator import Round, Speculator
from serving.tokenizer.detokenizer import Decode


class Engine:
    def __init__(
        self,
        target: Target,
        cache: TargetCache,
        scheduler: Scheduler,
        speculator: Speculator,
        sampler: Sampler,
        decode: Decode,
        grammars: Grammars | None,
        trace: Callable[[Job], None],
        stream_seconds: float,
    ) -> None:
        self.target, self.cache = target, cache
        self.scheduler, self.speculator = scheduler, speculator
        self.sampler, self._decode, self._trace = sampler, decode, trace
        self._grammars, self._stream_seconds = grammars, stream_seconds
        self.jobs: dict[str, Job] = {}
        self.counts: Counter[str] = Counter()
        self.drafted_by_source: Counter[str] = Counter()
        self.accepted_by_source: Counter[str] = Counter()
        self.accepted_by_position: Counter[int] = Counter()

    def fits(self, request: Request) -> bool:
        return 0 < len(request.prompt) <= self.cache.context - request.sampling.max_tokens

    def prepare(self, request: Request) -> Job:
        """Safe on any thread, so that no step waits for a grammar to compile."""
        if not self.fits(request):
            raise ValueError(f"the request does not fit a context of {self.cache.context} tokens")
        if min(request.prompt) < 0 or max(request.prompt) >= self.target.spec.vocabulary:
            raise ValueError("the prompt holds a token outside the vocabulary")
        if not (grammar := request.sampling.grammar):
            return Job(request, self._decode)
        assert self._grammars, "this engine has no tokenizer"
        return Job(request, self._decode, self._grammars(grammar, len(request.prompt)))

    def add(self, job: Job) -> None:
        self.jobs[job.request.id] = job
        self.scheduler.waiting.append(job)

    def abort(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            job.finish = "abort"
            self._retire(job)

    def step(self) -> list[Event]:
        batch = self.scheduler.schedule()
        round_ = self.speculator.draft(batch, self.scheduler.load)
        segments, features, readouts = self._run_target(batch, round_)
        paths = {job: self._verify(tree, readouts[job]) for job, tree in round_.trees.items()}
        kept = {job: _kept(segment, paths.get(job, [])) for job, segment in segments.items()}
        self.cache.commit(segments, kept, features)
        self.speculator.observe(round_, readouts, {job: len(path) for job, path in paths.items()})
        return self._emit(list(batch))

    def _run_target(
        self, batch: dict[Job, int], round_: Round
    ) -> tuple[dict[Job, Segment], Tensor, dict[Job, Readout]]:
        tokens: list[int] = []
        wanted: list[int] = []
        segments = {}
        for job, count in batch.items():
            trunk, parents = job.computed + count, []
            tokens += job.tokens[job.computed : trunk]
            if tree := round_.trees.get(job):
                wanted += range(len(tokens) - 1, len(tokens) - 1 + len(tree.rows))
                tokens += [node.token for node in tree.rows[1:]]
                parents = [trunk - 1 + row for row in tree.parents[1:]]
            segments[job] = Segment(job.pages, job.computed, count + len(parents), trunk, parents)

        def anticipate(drawn: Tensor) -> None:
            rows = features.index_select(0, self.target.backend.upload(wanted))
            self.speculator.anticipate(round_, drawn, rows)

        started = self.speculator.now()
        logits, features = self.target.forward(tokens, [*segments.values()], self.cache.kv, wanted)
        readouts = self.sampler([*round_.trees.values()], logits, anticipate) if wanted else []
        rows = {job: segment.count for job, segment in segments.items()}
        self.speculator.time_pass(round_, rows, self.speculator.now() - started)
        return segments, features, dict(zip(round_.trees, readouts, strict=True))

    def _verify(self, tree: Tree, readout: Readout) -> list[int]:
        """The rows that each gave the job a token."""
        job, decoding = tree.job, tree.job.decoding
        try:
            path = [] if job.finish else verify(tree, readout)
        except FloatingPointError as error:
            job.finish, job.error = "error", str(error)
        except GrammarError as error:
            job.refuse(error)
        if job.error:
            return []
        if decoding:
            self._count(job, tree, path)
        self.counts["generated_tokens"] += len(path)
        if job.generated == 1:
            self.counts["prompt_tokens"] += job.prompt_length
        return path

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
        self.drafted_by_source.update(node.source for node in tree.rows[1:])
        self.accepted_by_position.update(range(len(path) - 1))
        for row in path[1:]:
            source = tree.rows[row].source
            self.accepted_by_source[source] += 1
            own.by_source[source] = own.by_source.get(source, 0) + 1

    def _emit(self, jobs: list[Job]) -> list[Event]:
        events = [event for job in jobs if (event := job.event(self._stream_seconds))]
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


def _kept(segment: Segment, path: list[int]) -> list[int]:
    """A segment's text, which ends with the tree's root, and then the accepted branch."""
    text = segment.trunk - segment.start
    return [*range(text), *(text - 1 + row for row in path[1:])]
