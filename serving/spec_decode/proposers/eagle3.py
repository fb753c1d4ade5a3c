"""What any drafting with the EAGLE-3 head needs: its weights, and a cache that is up to date."""

from collections.abc import Sequence

from torch import Tensor

from serving.core.batch import PAGE_SIZE, Segment
from serving.core.sequence import SequenceState
from serving.models.draft.drafter import DrafterWeights
from serving.models.draft.eagle3 import Eagle3Head
from serving.ops.base import AttentionLayer
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.proposer import TrainedProposer

CATCH_UP_ROWS = 512


class Eagle3Proposer(TrainedProposer[Eagle3Head | None]):
    """Its cache uses the target's page numbers. The row for token i, which reads the features of
    token i - 1, is stored at index i. A page then depends only on its prefix and can be shared,
    and index 0 is never used.

    Rows are built when they are first needed, so a step without the head costs it nothing, and a
    swap only has to forget which rows are built.
    """

    name = "head"

    def __init__(self, ctx: ProposerContext, scratch_slots: int) -> None:
        target, cache = ctx.target, ctx.cache
        self._target = target
        self._cache = cache
        self._drafter_spec = ctx.drafter_spec
        self._depth = ctx.config.head_depth
        self.scratch_slots = scratch_slots
        spec = target.spec
        rotary = spec.rotary(cache.context + scratch_slots).to(target.backend.device)
        layer = AttentionLayer(spec.heads, spec.kv_heads, spec.head_dim, rotary)
        self._kv = target.backend.cache([layer], cache.block_manager.size)
        self._head: Eagle3Head | None = None
        self._adapter_of: dict[SequenceState, int] = {}
        self._built: dict[SequenceState, int] = {}  # indices below this hold true features
        self._built_pages: dict[int, int] = {}  # full page -> its serial when it was built

    @property
    def ready(self) -> bool:
        return self._head is not None

    def prepare(self, drafter: DrafterWeights | None) -> Eagle3Head | None:
        if drafter is None:
            return None
        spec, backend = self._target.spec, self._target.backend
        tensors = self._drafter_spec.open(drafter)
        tensors = {name: tensor.to(backend.device) for name, tensor in tensors.items()}
        return Eagle3Head(tensors, spec, backend.linears(int8=True))

    def swap(self, prepared: Eagle3Head | None, version: int | None) -> None:
        self._head, self.version = prepared, version
        self._adapter_of.clear()
        self._built.clear()
        self._built_pages.clear()

    def release(self, seq: SequenceState) -> None:
        self._built.pop(seq, None)
        self._adapter_of.pop(seq, None)

    def _adapters(self, head: Eagle3Head, seqs: Sequence[SequenceState]) -> Tensor | None:
        if head.router is None:
            return None
        for seq in seqs:
            if seq not in self._adapter_of:
                self._adapter_of[seq] = head.router.adapter(seq.request.tenant, seq.request.prompt)
        return self._target.backend.upload([self._adapter_of[seq] for seq in seqs])

    def _missing_rows(
        self, head: Eagle3Head, seqs: Sequence[SequenceState]
    ) -> tuple[Tensor, Tensor, list[Segment]]:
        """The states, projections and segments that bring each job up to its newest token. The
        caller must store them."""
        spans = [(seq, self._catch_up(head, seq), len(seq.tokens)) for seq in seqs]
        return self._true_rows(head, spans)

    def _catch_up(self, head: Eagle3Head, seq: SequenceState) -> int:
        """Stores all but a few of the job's missing rows, and returns where those start."""
        start, end = self._built.get(seq, 0), len(seq.tokens) - 1
        serials = self._cache.block_manager.serials
        while (boundary := (start // PAGE_SIZE + 1) * PAGE_SIZE) <= end:
            page = seq.pages[start // PAGE_SIZE]
            if self._built_pages.get(page) != serials[page]:
                break
            start = boundary
        start = max(start, 1)
        while end - start > PAGE_SIZE:
            stop = min(start + CATCH_UP_ROWS, end)
            _, qkv, segments = self._true_rows(head, [(seq, start, stop)])
            self._kv.store(0, qkv, self._kv.build_metadata(segments))
            start = stop
        return start

    def _true_rows(
        self, head: Eagle3Head, spans: Sequence[tuple[SequenceState, int, int]]
    ) -> tuple[Tensor, Tensor, list[Segment]]:
        states = self._fuse(head, self._cache.features(*((j, a - 1, b - 1) for j, a, b in spans)))
        tokens = [token for seq, a, b in spans for token in seq.tokens[a:b]]
        segments = [Segment(seq.pages, a, b - a, b, first=1) for seq, a, b in spans]
        for seq, start, end in spans:
            self._built[seq] = end
            for page in seq.pages[start // PAGE_SIZE : end // PAGE_SIZE]:
                self._built_pages[page] = self._cache.block_manager.serials[page]
        return states, head.qkv(self._target.embed(tokens), states), segments

    def _fuse(self, head: Eagle3Head, features: Tensor) -> Tensor:
        return head.fuse(self._target.spec.aux_hidden_states(features).bfloat16().float())
