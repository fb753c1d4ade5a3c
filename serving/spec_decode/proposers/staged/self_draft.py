"""Drafts with the target's own weights at 4 bits.

The copy reads the target's KV cache. So it never prefills, and only the draft's own keys and values
are inexact. It writes those past the text's end, where the target's pass then overwrites them.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from serving.core.batch import ForwardBatch
from serving.core.sequence import SequenceState
from serving.core.tree import Branch
from serving.models.causal_lm import CausalLM
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.drafter_cost import PassCost
from serving.spec_decode.proposers.draft_slots import DraftLayout
from serving.spec_decode.proposers.staged.base import Rows, StagedModelProposer


class RoundedCopyProposer(StagedModelProposer):
    name = "self"
    cost = 3
    answer_value = 1.35
    logit_gain = 2.0
    reads_accepted_tokens = False

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx, PassCost(fixed=0.35, per_row=0.03))
        self._model: CausalLM | None = None
        self._drafts: dict[SequenceState, DraftLayout] = {}  # of this step

    @property
    def ready(self) -> bool:
        return self._model is not None

    def load(self) -> Callable[[], None]:
        executor = self._ctx.target.executor
        checkpoint = self._ctx.drafter_spec.target.draft_copy()
        int8 = False  # `build` passes no keywords
        model = executor.build(CausalLM, checkpoint, executor.backend, int8, executor)

        def use() -> None:
            self._model = model

        return use

    def begin_step(self, mode: int) -> None:
        super().begin_step(mode)
        self._drafts.clear()

    def release(self, seq: SequenceState) -> None:
        super().release(seq)
        self._drafts.pop(seq, None)

    def _prepare_sequence(self, seq: SequenceState) -> bool:
        self._drafts[seq] = DraftLayout(seq.pages, seq.computed + 1)
        return True

    def _lay_out(self, seq: SequenceState, branches: Sequence[Branch]) -> Rows | None:
        """Use the slots that are reserved for the target's own rows of this step."""
        draft = self._drafts[seq]
        fitting = []
        for branch in branches:
            if branch and len(draft.indices) == self._ctx.config.max_rows:
                break
            if branch:  # the root has its slot already
                draft.add(branch)
            fitting.append(branch)
        tokens = [branch[-1] if branch else seq.tokens[-1] for branch in fitting]
        return Rows(tokens, draft.segment(len(tokens)), fitting) if tokens else None

    def _forward(self, batch: ForwardBatch, seqs: Sequence[SequenceState]) -> NDArray[np.float32]:
        assert self._model is not None
        if loras := self._model.loras:
            batch = batch.with_loras(loras.get(seq.request.lora, 0) for seq in seqs)
        logits, _ = self._model.forward(batch, self._ctx.cache.kv)
        scores: NDArray[np.float32] = logits.cpu().numpy()
        scores *= self.logit_gain
        return scores
