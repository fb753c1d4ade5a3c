"""The base of the EAGLE-3 and MTP proposers: holds a head, and keeps its KV cache filled."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.core.sequence import SequenceState
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.eagle3 import Eagle3Head
from serving.models.draft.eagle3_published import read_head
from serving.models.draft.mtp import MtpHead, untrained_tensors
from serving.ops.base import KeyValueCache
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import TrainedProposer

PREFILL_CHUNK = 512

Head = Eagle3Head | MtpHead


class Span(NamedTuple):
    """The head's rows for tokens `start` to `end` of a sequence."""

    seq: SequenceState
    start: int
    end: int


class HeadInput(NamedTuple):
    """Rows for the head to run."""

    embeddings: Tensor
    states: Tensor
    segments: list[Segment]


class Eagle3Proposer(TrainedProposer[Head | None]):
    """Fills the head's KV cache from the target's stored features.

    That cache uses the target's page numbers. The row for token i, which reads the features of
    token i - 1, is stored at index i. A page then depends only on its prefix and can be shared,
    and index 0 is never used.

    Rows are computed when they are first needed, so a step without the head costs it nothing, and
    a swap only has to forget which rows are there.
    """

    name = "head"
    _kv: KeyValueCache  # made for each head, in `swap`

    def __init__(self, ctx: ProposerContext, scratch_slots: int) -> None:
        target = ctx.target
        cache = ctx.cache
        self._target = target
        self._cache = cache
        self._drafter_spec = ctx.drafter_spec
        self._depth = ctx.config.head_depth
        self.max_depth = self._depth
        self.scratch_slots = scratch_slots
        self._head: Head | None = None
        self._adapter_of: dict[SequenceState, int] = {}
        self._computed: dict[SequenceState, int] = {}  # rows made from true features
        self._computed_pages: dict[int, int] = {}  # full page -> its serial when it was filled
        self._start: Head | None = None  # drafts while there is no version
        start = ctx.drafter_spec.start
        if ctx.drafter_spec.head == "mtp":
            self._start = self._pack(untrained_tensors(ctx.drafter_spec.target))
        elif start and start.is_dir():  # a node that lacks the folder waits for the first version
            self._start = self._pack(read_head(ctx.drafter_spec))
        self.swap(self._start, None)

    @property
    def ready(self) -> bool:
        return self._head is not None

    def prepare(self, drafter: DrafterWeights | None) -> Head | None:
        return self._pack(self._drafter_spec.open(drafter)) if drafter else self._start

    def swap(self, prepared: Head | None, version: int | None) -> None:
        self._head, self.version = prepared, version
        self._adapter_of.clear()
        self._computed.clear()
        self._computed_pages.clear()
        if prepared:
            layer = prepared.attention_layer(self._cache.context + self.scratch_slots)
            self._kv = self._target.backend.cache([layer], self._cache.block_manager.size)

    def release(self, seq: SequenceState) -> None:
        self._computed.pop(seq, None)
        self._adapter_of.pop(seq, None)

    def _pack(self, tensors: dict[str, Tensor]) -> Head:
        backend = self._target.backend
        tensors = {name: tensor.to(backend.device) for name, tensor in tensors.items()}
        if self._drafter_spec.head == "mtp":
            return MtpHead(tensors, self._drafter_spec.target, backend, int8=True)
        return Eagle3Head(tensors, self._target.spec, backend.linears(int8=True))

    def _embed(self, head: Head, tokens: Sequence[int] | Tensor) -> Tensor:
        if head.embedding is None:
            return self._target.embed(tokens)
        ids = tokens if isinstance(tokens, Tensor) else self._target.backend.upload(tokens)
        return head.embedding.index_select(0, ids).float()

    def _adapters(self, head: Head, seqs: Sequence[SequenceState]) -> Tensor | None:
        """Return each sequence's topic adapter, if the head has any."""
        if head.router is None:
            return None
        for seq in seqs:
            if seq not in self._adapter_of:
                self._adapter_of[seq] = head.router.adapter(seq.request.tenant, seq.request.prompt)
        return self._target.backend.upload([self._adapter_of[seq] for seq in seqs])

    def _missing_rows(self, head: Head, seqs: Sequence[SequenceState]) -> HeadInput:
        """Prepare the last few rows that each sequence lacks. The caller must store them."""
        spans = [Span(seq, self._prefill(head, seq), len(seq.tokens)) for seq in seqs]
        return self._rows_from_features(head, spans)

    def _prefill(self, head: Head, seq: SequenceState) -> int:
        """Store all but a few of a sequence's missing rows, and return where those start."""
        start = max(self._cached_rows(seq), 1)
        end = len(seq.tokens) - 1
        while end - start > PAGE_SIZE:
            stop = min(start + PREFILL_CHUNK, end)
            self._store(head, self._rows_from_features(head, [Span(seq, start, stop)]))
            start = stop
        return start

    def _store(self, head: Head, rows: HeadInput) -> None:
        qkv, _ = head.qkv(rows.embeddings, rows.states)
        self._kv.store(0, qkv, self._kv.build_metadata(rows.segments))

    def _cached_rows(self, seq: SequenceState) -> int:
        """Count a sequence's cached rows, with the pages that others filled for its prefix."""
        serials = self._cache.block_manager.serials
        cached = self._computed.get(seq, 0)
        for index in range(cached // PAGE_SIZE, (len(seq.tokens) - 1) // PAGE_SIZE):
            page = seq.pages[index]
            if self._computed_pages.get(page) != serials[page]:
                break
            cached = (index + 1) * PAGE_SIZE
        return cached

    def _rows_from_features(self, head: Head, spans: Sequence[Span]) -> HeadInput:
        """Prepare rows from the target's true features, and count them as cached."""
        features = self._cache.features(*((seq, start - 1, end - 1) for seq, start, end in spans))
        states = self._fuse(head, features)
        tokens = []
        segments = []
        for seq, start, end in spans:
            tokens += seq.tokens[start:end]
            segments.append(Segment(seq.pages, start, end - start, trunk=end, first=1))
            self._computed[seq] = end
            for page in seq.pages[start // PAGE_SIZE : end // PAGE_SIZE]:
                self._computed_pages[page] = self._cache.block_manager.serials[page]
        return HeadInput(self._embed(head, tokens), states, segments)

    def _fuse(self, head: Head, features: Tensor) -> Tensor:
        """Project the hidden states that the head reads, rounded as stored features are."""
        return head.fuse(head.inputs(features).bfloat16().float())
