"""The engine's step: schedule, draft, one pass of the target, verify, emit."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from torch import Tensor

from serving.core.batch import ForwardBatch, Segment
from serving.core.outputs import BackgroundOutput, RequestOutput
from serving.core.request import Request
from serving.core.schedule import ScheduledBatch
from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.engine.scheduler import Scheduler
from serving.engine.stats import EngineStats
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.target_cache import TargetCache
from serving.models.causal_lm import CausalLM
from serving.sampling.base import Sampler, SamplerOutput
from serving.sampling.grammar import GrammarCompiler, GrammarError
from serving.sampling.logged_reply import is_likely
from serving.sampling.prompt_logprobs import rows_to_score, score_prompts
from serving.sampling.verification import verify
from serving.spec_decode.cost_model import Work
from serving.spec_decode.speculator import DraftStep, Speculator
from serving.tokenizer.detokenizer import Decode, IncrementalDetokenizer


@dataclass(frozen=True)
class TargetOutput:
    segments: dict[SequenceState, Segment]
    features: Tensor  # of every row
    sampled: dict[SequenceState, SamplerOutput]  # for each sequence that has a tree


class Engine:
    def __init__(
        self,
        *,
        target: CausalLM,
        cache: TargetCache,
        scheduler: Scheduler,
        speculator: Speculator,
        sampler: Sampler,
        decode: Decode,
        grammars: GrammarCompiler | None,
        on_finished: Callable[[SequenceState], None],
        stream_seconds: float,
    ) -> None:
        """`on_finished` gets each reply that may be learned from, while it still has its pages."""
        self.target = target
        self.cache = cache
        self.scheduler = scheduler
        self.speculator = speculator
        self.sampler = sampler
        self.seqs: dict[str, SequenceState] = {}  # by request id
        self.stats = EngineStats()
        self.after_retiring: dict[SequenceState, Callable[[], None]] = {}
        self._decode = decode
        self._grammars = grammars
        self._on_finished = on_finished
        self._stream_seconds = stream_seconds
        self._background: dict[SequenceState, Future[BackgroundOutput | None]] = {}

    @property
    def counts(self) -> Counter[str]:
        return self.stats.counts

    @property
    def has_clients(self) -> bool:
        """Whether any request is not in the background."""
        return len(self.seqs) > len(self._background)

    def longest_pass_seconds(self) -> float:
        """Estimate a pass over the end of the longest prompt, by the cost model."""
        context = self.cache.context
        rows = min(self.scheduler.limits.max_batch_tokens, context)
        return self.speculator.costs.seconds(Work(rows, context, rows * context))

    def fits(self, request: Request) -> bool:
        return 0 < len(request.prompt) <= self.cache.context - request.sampling.max_tokens

    def prepare(self, request: Request) -> SequenceState:
        """Check a request and make its sequence, for `add`.

        Safe on any thread, so that no step waits for a grammar to compile.
        """
        if not self.fits(request):
            raise ValueError(f"the request does not fit a context of {self.cache.context} tokens")
        text = [*request.prompt, *request.logged_reply]
        if min(text) < 0 or max(text) >= self.target.spec.vocab_size:
            raise ValueError("the prompt holds a token outside the vocabulary")
        if request.lora and request.lora not in self.target.loras:
            raise ValueError("the request's LoRA adapter is not loaded")
        if max(request.prediction, default=0) >= self.target.spec.vocab_size:
            known = [token for token in request.prediction if token < self.target.spec.vocab_size]
            request = replace(request, prediction=tuple(known))
        grammar = None
        if request.sampling.grammar:
            assert self._grammars, "this engine has no tokenizer"
            grammar = self._grammars(request.sampling.grammar, len(request.prompt))
        detokenizer = IncrementalDetokenizer.for_request(request, self._decode)
        return SequenceState(request, detokenizer, grammar)

    def add(self, seq: SequenceState) -> None:
        self.seqs[seq.request.id] = seq
        self.scheduler.add(seq)

    def add_background(self, request: Request) -> Future[BackgroundOutput | None]:
        """Queue a request that gives way to all others. Its result is None if it fails."""
        result: Future[BackgroundOutput | None] = Future()
        try:
            seq = self.prepare(replace(request, background=True, speculate=False, learn=False))
        except ValueError:
            result.set_result(None)
        else:
            self._background[seq] = result
            self.add(seq)
        return result

    def abort(self, request_id: str) -> None:
        if seq := self.seqs.get(request_id):
            seq.finish = "abort"
            self._retire(seq)

    def step(self) -> list[RequestOutput]:
        """Advance the running sequences by one forward pass, and return their new outputs."""
        batch = self.scheduler.schedule(self.speculator.lookahead_slots)
        self.cache.prepare(batch, self.speculator.config.max_rows - 1)
        drafts = self.speculator.draft(batch)
        output = self._run_target(batch, drafts)
        paths = {seq: self._verify(tree, output.sampled[seq]) for seq, tree in drafts.trees.items()}
        self.cache.commit(output.segments, paths, output.features)
        new_tokens = {seq: len(path) for seq, path in paths.items()}
        self.speculator.observe(drafts, output.sampled, new_tokens)
        return self._emit(list(batch.num_tokens))

    def _run_target(self, batch: ScheduledBatch, drafts: DraftStep) -> TargetOutput:
        """Run the forward pass, and sample from its logits."""
        inputs = _forward_batch(batch, drafts.trees, self.cache.block_manager)
        segments = dict(zip(batch.num_tokens, inputs.segments, strict=True))
        if loras := self.target.loras:
            inputs = inputs.with_loras(loras.get(seq.request.lora, 0) for seq in segments)
        if self.target.keeps_own_cache:
            inputs = replace(inputs, owners=list(segments))
        tree_rows = inputs.logits_indices
        if scored := rows_to_score(segments):
            inputs = replace(inputs, logits_indices=[*tree_rows, *scored])
        started_at = self.speculator.clock()
        logits, features = self.target.forward(inputs, self.cache.kv)
        if scored:
            score_prompts(list(scored.values()), logits[len(tree_rows) :])
            logits = logits[: len(tree_rows)]
        sampled = {}
        if drafts.trees:
            pending = self.sampler.launch(list(drafts.trees.values()), logits)
            if pending.device_tokens is not None:
                rows = self.target.backend.upload(tree_rows)
                tree_features = features.index_select(0, rows)
                self.speculator.anticipate(drafts, pending.device_tokens, tree_features)
            sampled = dict(zip(drafts.trees, pending.wait(), strict=True))
        row_counts = {seq: segment.count for seq, segment in segments.items()}
        self.speculator.time_pass(drafts, row_counts, started_at)
        return TargetOutput(segments, features, sampled)

    def _verify(self, tree: Tree, sampled: SamplerOutput) -> list[int]:
        """Verify a tree and return its accepted path. A failure ends only this sequence."""
        seq = tree.seq
        if seq.finish:  # its grammar failed in the sampler
            return []
        if seq.request.logged_reply:
            seq.end_logged_reply(is_likely(seq.reply_scores))
            return []
        was_decoding = seq.decoding
        try:
            path = verify(tree, sampled)
        except FloatingPointError as error:
            seq.finish, seq.error = "error", str(error)
            return []
        except GrammarError as error:
            seq.refuse(error)
            return []
        if not seq.request.background:
            self.stats.record(tree, path, was_decoding)
        return path

    def _emit(self, seqs: list[SequenceState]) -> list[RequestOutput]:
        clients = (seq for seq in seqs if not seq.request.background)
        outputs = [output for seq in clients if (output := seq.take_output(self._stream_seconds))]
        for seq in seqs:
            if seq.finish:
                self._retire(seq)
        return outputs

    def _retire(self, seq: SequenceState) -> None:
        is_complete = seq.finish in ("stop", "length")
        if result := self._background.pop(seq, None):
            features = self.cache.traced_features(seq).cpu() if is_complete else None
            result.set_result(None if features is None else BackgroundOutput(seq.tokens, features))
        elif seq.request.learn and is_complete:
            self.speculator.learn(seq)
            self._on_finished(seq)
        self.speculator.release(seq)
        self.scheduler.remove(seq)
        del self.seqs[seq.request.id]
        if callback := self.after_retiring.pop(seq, None):
            callback()


def _forward_batch(
    batch: ScheduledBatch, trees: dict[SequenceState, Tree], block_manager: BlockManager
) -> ForwardBatch:
    """Lay out each sequence's scheduled tokens, followed by its draft tokens."""
    tokens: list[int] = []
    segments = []
    logits_indices: list[int] = []
    for seq, count in batch.num_tokens.items():
        trunk = seq.computed + count
        tokens += seq.tokens[seq.computed : trunk]
        parents = []
        if tree := trees.get(seq):
            root_row = len(tokens) - 1
            logits_indices += range(root_row, root_row + len(tree.tokens))
            tokens += tree.tokens[1:]
            parents = [trunk - 1 + row for row in tree.parents[1:]]
        rows, state = count + len(parents), block_manager.state_of(seq)
        segments.append(Segment(seq.pages, seq.computed, rows, trunk, parents, state=state))
    return ForwardBatch(tokens, segments, logits_indices)
