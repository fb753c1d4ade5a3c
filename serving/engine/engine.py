"""The engine's step: schedule, draft, one target pass, verify, emit."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from serving.core.request import Request, RequestOutput
from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.engine.scheduler import Scheduler
from serving.kv_cache.target_cache import TargetCache
from serving.models.causal_lm import CausalLM
from serving.ops.base import Segment
from serving.sampling.base import Sampler, SamplerOutput
from serving.sampling.grammar import GrammarCompiler, GrammarError
from serving.sampling.verification import verify
from serving.spec_decode.speculator import DraftStep, Speculator
from serving.tokenizer.detokenizer import Decode


class Engine:
    def __init__(
        self,
        target: CausalLM,
        cache: TargetCache,
        scheduler: Scheduler,
        speculator: Speculator,
        sampler: Sampler,
        decode: Decode,
        grammars: GrammarCompiler | None,
        trace: Callable[[SequenceState], None],
        stream_seconds: float,
    ) -> None:
        self.target, self.cache = target, cache
        self.scheduler, self.speculator = scheduler, speculator
        self.sampler, self._decode, self._trace = sampler, decode, trace
        self._grammars, self._stream_seconds = grammars, stream_seconds
        self.seqs: dict[str, SequenceState] = {}
        self.counts: Counter[str] = Counter()
        self.drafted_by_source: Counter[str] = Counter()
        self.accepted_by_source: Counter[str] = Counter()
        self.accepted_by_position: Counter[int] = Counter()

    def fits(self, request: Request) -> bool:
        return 0 < len(request.prompt) <= self.cache.context - request.sampling.max_tokens

    def prepare(self, request: Request) -> SequenceState:
        """Safe on any thread, so that no step waits for a grammar to compile."""
        if not self.fits(request):
            raise ValueError(f"the request does not fit a context of {self.cache.context} tokens")
        if min(request.prompt) < 0 or max(request.prompt) >= self.target.spec.vocab_size:
            raise ValueError("the prompt holds a token outside the vocabulary")
        if not (grammar := request.sampling.grammar):
            return SequenceState(request, self._decode)
        assert self._grammars, "this engine has no tokenizer"
        return SequenceState(request, self._decode, self._grammars(grammar, len(request.prompt)))

    def add(self, seq: SequenceState) -> None:
        self.seqs[seq.request.id] = seq
        self.scheduler.waiting.append(seq)

    def abort(self, request_id: str) -> None:
        if seq := self.seqs.get(request_id):
            seq.finish = "abort"
            self._retire(seq)

    def step(self) -> list[RequestOutput]:
        batch = self.scheduler.schedule()
        step = self.speculator.draft(batch, self.scheduler.load)
        segments, features, sampled_by_seq = self._run_target(batch, step)
        paths = {seq: self._verify(tree, sampled_by_seq[seq]) for seq, tree in step.trees.items()}
        kept = {seq: _kept(segment, paths.get(seq, [])) for seq, segment in segments.items()}
        self.cache.commit(segments, kept, features)
        self.speculator.observe(
            step, sampled_by_seq, {seq: len(path) for seq, path in paths.items()}
        )
        return self._emit(list(batch))

    def _run_target(
        self, batch: dict[SequenceState, int], step: DraftStep
    ) -> tuple[dict[SequenceState, Segment], Tensor, dict[SequenceState, SamplerOutput]]:
        tokens: list[int] = []
        logits_indices: list[int] = []
        segments = {}
        for seq, count in batch.items():
            trunk, parents = seq.computed + count, []
            tokens += seq.tokens[seq.computed : trunk]
            if tree := step.trees.get(seq):
                logits_indices += range(len(tokens) - 1, len(tokens) - 1 + len(tree.rows))
                tokens += [node.token for node in tree.rows[1:]]
                parents = [trunk - 1 + row for row in tree.parents[1:]]
            segments[seq] = Segment(seq.pages, seq.computed, count + len(parents), trunk, parents)

        def anticipate(drawn: Tensor) -> None:
            rows = features.index_select(0, self.target.backend.upload(logits_indices))
            self.speculator.anticipate(step, drawn, rows)

        started = self.speculator.now()
        logits, features = self.target.forward(
            tokens, [*segments.values()], self.cache.kv, logits_indices
        )
        sampled_by_seq = (
            self.sampler([*step.trees.values()], logits, anticipate) if logits_indices else []
        )
        rows = {seq: segment.count for seq, segment in segments.items()}
        self.speculator.time_pass(step, rows, self.speculator.now() - started)
        return segments, features, dict(zip(step.trees, sampled_by_seq, strict=True))

    def _verify(self, tree: Tree, sampled: SamplerOutput) -> list[int]:
        """The rows that each gave the job a token."""
        seq, decoding = tree.seq, tree.seq.decoding
        try:
            path = [] if seq.finish else verify(tree, sampled)
        except FloatingPointError as error:
            seq.finish, seq.error = "error", str(error)
        except GrammarError as error:
            seq.refuse(error)
        if seq.error:
            return []
        if decoding:
            self._count(seq, tree, path)
        self.counts["generated_tokens"] += len(path)
        if seq.generated == 1:
            self.counts["prompt_tokens"] += seq.prompt_length
        return path

    def _count(self, seq: SequenceState, tree: Tree, path: list[int]) -> None:
        outcome = {
            "passes": 1,
            "tokens": len(path),
            "drafts": int(len(tree.rows) > 1),
            "drafted": len(tree.rows) - 1,
            "accepted": len(path) - 1,
        }
        self.counts.update(outcome)
        own = seq.acceptance
        for name, count in outcome.items():
            setattr(own, name, getattr(own, name) + count)
        self.drafted_by_source.update(node.source for node in tree.rows[1:])
        self.accepted_by_position.update(range(len(path) - 1))
        for row in path[1:]:
            source = tree.rows[row].source
            self.accepted_by_source[source] += 1
            own.by_source[source] = own.by_source.get(source, 0) + 1

    def _emit(self, seqs: list[SequenceState]) -> list[RequestOutput]:
        events = [event for seq in seqs if (event := seq.event(self._stream_seconds))]
        for seq in seqs:
            if seq.finish:
                self._retire(seq)
        return events

    def _retire(self, seq: SequenceState) -> None:
        if seq.request.learn and seq.finish in ("stop", "length"):
            for source in self.speculator.proposers:
                source.learn(seq)
            self._trace(seq)
        self.speculator.release(seq)
        self.scheduler.remove(seq)
        del self.seqs[seq.request.id]


def _kept(segment: Segment, path: list[int]) -> list[int]:
    """A segment's text, which ends with the tree's root, and then the accepted branch."""
    text = segment.trunk - segment.start
    return [*range(text), *(text - 1 + row for row in path[1:])]
