"""Decides which sequences get how many tokens of the next pass, and gives them KV cache pages."""

import time
from collections import deque

from serving.core.schedule import ScheduledBatch
from serving.core.sequence import SequenceState
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.sizing import EngineLimits

# While there are clients, one pass in this many may carry a chunk of a background prompt.
BACKGROUND_INTERVAL = 48
# The most prompt tokens in a pass that need logits, each of which takes a vocabulary of floats.
MAX_SCORED_TOKENS = 128


class Scheduler:
    """First come, first served, with continuous batching, chunked prefill and preemption.

    Decoding sequences always run, and prompts get a budget of tokens beside them. Background
    sequences run when there are no others, and give up their pages to any that needs them.
    """

    def __init__(self, block_manager: BlockManager, limits: EngineLimits) -> None:
        self._block_manager = block_manager
        self._limits = limits
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self._background: list[SequenceState] = []
        self._passes_without_background = 0
        self.preemptions = 0
        self.admitted_tokens = 0
        self.reused_tokens = 0  # those of the admitted that the prefix cache held

    def add(self, seq: SequenceState) -> None:
        (self._background if seq.request.background else self.waiting).append(seq)

    def schedule(self, lookahead_slots: int | None) -> ScheduledBatch:
        """Choose the next batch. `lookahead_slots` is what a draft needs, or None for no drafts.

        Drafts get only the pages that are left over, so they never cause a preemption.
        """
        self._reserve_for_running()
        num_tokens = {seq: 1 for seq in self.running if seq.decoding}
        decoding = list(num_tokens)
        # A long pass would stall the replies under way, so beside them prompts go in small chunks.
        budget = self._limits.prefill_chunk if decoding else self._limits.max_batch_tokens
        num_tokens |= self._schedule_prefills(budget)
        may_draft = []
        if lookahead_slots is not None:
            may_draft = [seq for seq in decoding if self._reserve_for_draft(seq, lookahead_slots)]
        if self._background:
            num_tokens |= self._schedule_background(has_prompts=len(num_tokens) > len(decoding))
        load = min(len(self.running) + len(self.waiting), self._limits.max_requests)
        return ScheduledBatch(num_tokens, may_draft, load)

    def remove(self, seq: SequenceState) -> None:
        """Take a sequence out of its queue, and free its pages."""
        if seq.request.background:
            self._background.remove(seq)
        else:
            (self.running if seq in self.running else self.waiting).remove(seq)
        self._block_manager.release(seq)

    def _reserve_for_running(self) -> None:
        """Give every running sequence a slot for each token, preempting the newest if need be."""
        for seq in list(self.running):
            while seq in self.running and not self._reserve(seq, len(seq.tokens)):
                self._preempt(self.running[-1])

    def _reserve(self, seq: SequenceState, slots: int) -> bool:
        """Grow a client's sequence, with the pages of background sequences if need be."""
        if self._block_manager.reserve(seq, slots):
            return True
        self._release_background()
        return self._block_manager.reserve(seq, slots)

    def _release_background(self, but: SequenceState | None = None) -> None:
        for seq in self._background:
            if seq is not but:
                self._block_manager.release(seq)

    def _schedule_background(self, has_prompts: bool) -> dict[SequenceState, int]:
        """Fill a short pass if there are no clients. Beside them, now and then prefill a chunk."""
        seqs = self._background[: self._limits.max_requests]
        if self.running or self.waiting:
            self._passes_without_background += 1
            if has_prompts or self._passes_without_background < BACKGROUND_INTERVAL:
                return {}
            seqs = [seq for seq in seqs if seq.sampling.max_tokens == 1][:1]
        self._passes_without_background = 0
        chunks: dict[SequenceState, int] = {}
        budget = self._limits.prefill_chunk
        for seq in seqs:
            if budget and self._reserve_for_background(seq, must_run=not chunks):
                chunks[seq] = self._block_manager.chunk(seq, budget)
                budget -= chunks[seq]
        return chunks

    def _reserve_for_background(self, seq: SequenceState, must_run: bool) -> bool:
        """Give a sequence pages. If it `must_run`, other background sequences give up theirs."""
        if not seq.pages:
            self._block_manager.reuse_prefix(seq)
        if not self._block_manager.reserve(seq, len(seq.tokens)) and must_run:
            self._release_background(but=seq)
        return self._block_manager.reserve(seq, len(seq.tokens))

    def _reserve_for_draft(self, seq: SequenceState, slots: int) -> bool:
        if not seq.request.speculate or seq.remaining <= 1:
            return False
        return self._reserve(seq, len(seq.tokens) + slots)

    def _schedule_prefills(self, budget: int) -> dict[SequenceState, int]:
        """Spend a budget of tokens on unfinished prompts, and then on newly admitted ones."""
        chunks = {}
        unfinished = deque(seq for seq in self.running if not seq.decoding)
        while budget:
            seq = unfinished.popleft() if unfinished else self._admit()
            if seq is None:
                break
            if seq.needs_prompt_logits:
                budget = min(budget, MAX_SCORED_TOKENS)
            chunks[seq] = self._block_manager.chunk(seq, budget)
            budget -= chunks[seq]
        return chunks

    def _admit(self) -> SequenceState | None:
        """Start the first waiting sequence, if the batch and the cache have room for it."""
        if not self.waiting or len(self.running) >= self._limits.max_requests:
            return None
        seq = self.waiting[0]
        if not self._block_manager.has_place:
            self._release_background()
        if not seq.needs_prompt_logits:
            self._block_manager.reuse_prefix(seq)
        fits = self._reserve(seq, len(seq.tokens))
        # Keep a spare page for each running sequence, or the new one would soon be preempted.
        if self._block_manager.available < len(self.running):
            self._release_background()
        if not fits or self._block_manager.available < len(self.running):
            self._block_manager.release(seq)
            return None
        self.running.append(self.waiting.popleft())
        self.admitted_tokens += len(seq.tokens)
        self.reused_tokens += seq.computed
        if seq.scheduled_at is None:
            seq.scheduled_at = time.monotonic()
            seq.cached_tokens = seq.computed
        return seq

    def _preempt(self, seq: SequenceState) -> None:
        """Free a sequence's pages and queue it first. It recomputes what the prefix cache loses."""
        self.remove(seq)
        self.waiting.appendleft(seq)
        self.preemptions += 1
