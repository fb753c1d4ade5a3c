"""Decides which sequences get how many tokens of the next pass, and gives them KV cache pages."""

import time
from collections import Counter
from collections.abc import Container

from serving.core.batch import pages_for
from serving.core.schedule import ScheduledBatch
from serving.core.sequence import SequenceState
from serving.engine.fair_share import FairShare
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.sizing import EngineLimits

# While there are clients, one pass in this many may carry a chunk of a background prompt.
BACKGROUND_INTERVAL = 48
# The most prompt tokens in a pass that need logits, each of which takes a vocabulary of floats.
MAX_SCORED_TOKENS = 128
# After giving way this often, a sequence keeps its place, so that it is sure to finish.
MAX_DISPLACEMENTS = 8
MIN_PLACES_TO_KEEP_ONE = 8  # in a smaller batch, short requests would miss the place too much


class Scheduler:
    """Continuous batching with chunked prefill and preemption, in the order of `FairShare`.

    Decoding sequences always run, and prompts get a budget of tokens beside them. Background
    sequences run when there are no others, and give up their pages to any that needs them.
    """

    def __init__(self, block_manager: BlockManager, limits: EngineLimits) -> None:
        self._block_manager = block_manager
        self.limits = limits
        self._shares = FairShare(limits)
        self._displacements: Counter[SequenceState] = Counter()
        self.waiting: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self._background: list[SequenceState] = []
        self._passes_without_background = 0
        self.preemptions = 0
        self.admitted_tokens = 0
        self.reused_tokens = 0  # those of the admitted that the prefix cache held

    def add(self, seq: SequenceState) -> None:
        if seq.request.background:
            self._background.append(seq)
        else:
            self._shares.add(seq)
            self.waiting.append(seq)

    def schedule(self, lookahead_slots: int | None) -> ScheduledBatch:
        """Choose the next batch. `lookahead_slots` is what a draft needs, or None for no drafts.

        Drafts get only the pages that are left over, so they never cause a preemption.
        """
        self._reserve_for_running()
        chunks = self._schedule_prefills()
        if not chunks and not any(seq.decoding for seq in self.running):
            chunks = self._schedule_prefills()  # the reply that prompts waited for was preempted
        decoding = [seq for seq in self.running if seq.decoding and seq not in chunks]
        self._shares.charge(decoding, chunks)
        num_tokens = dict.fromkeys(decoding, 1) | chunks
        may_draft = []
        if lookahead_slots is not None:
            may_draft = [seq for seq in decoding if self._reserve_for_draft(seq, lookahead_slots)]
        if self._background:
            num_tokens |= self._schedule_background(has_prompts=len(num_tokens) > len(decoding))
        load = min(len(self.running) + len(self.waiting), self.limits.max_requests)
        return ScheduledBatch(num_tokens, may_draft, load)

    def remove(self, seq: SequenceState) -> None:
        """Take a sequence out of its queue, and free its pages."""
        if seq.request.background:
            self._background.remove(seq)
        else:
            (self.running if seq in self.running else self.waiting).remove(seq)
            self._shares.remove(seq)
            del self._displacements[seq]
        self._block_manager.release(seq)

    def _reserve_for_running(self) -> None:
        """Give every running sequence a slot for each token.

        If need be, preempt the newest sequence of the tenant that holds the most pages.
        """
        for seq in list(self.running):
            while seq in self.running and not self._reserve(seq, len(seq.tokens)):
                pages = self._pages_by_tenant()
                self._preempt(max(reversed(self.running), key=lambda s: pages[s.request.tenant]))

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
        seqs = self._background[: self.limits.max_requests]
        if self.running or self.waiting:
            self._passes_without_background += 1
            if has_prompts or self._passes_without_background < BACKGROUND_INTERVAL:
                return {}
            seqs = [seq for seq in seqs if seq.sampling.max_tokens == 1][:1]
        self._passes_without_background = 0
        chunks: dict[SequenceState, int] = {}
        budget = self.limits.prefill_chunk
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

    def _schedule_prefills(self) -> dict[SequenceState, int]:
        """Spend a budget of tokens on prompts, and admit those that are waiting as they come up."""
        decoding = [seq for seq in self.running if seq.decoding]
        # A long pass would stall the replies under way, so beside them prompts go in small chunks.
        budget = self.limits.prefill_chunk if decoding else self.limits.max_batch_tokens
        unfinished = [seq for seq in self.running if not seq.decoding]
        if not (unfinished or self.waiting):
            return {}
        throttled = self._shares.too_far_ahead(decoding)
        may_admit = self._shares.num_tenants > 1 or len(self.running) < self.limits.max_requests
        # For each tenant, the length of the shortest sequence that could not be admitted.
        refused: dict[str, int] = {}
        chunks: dict[SequenceState, int] = {}
        queue = self._shares.in_order([*unfinished, *(self.waiting if may_admit else [])])
        long_prompt = self._long_prompt_to_admit(queue)
        for seq in queue:
            tenant = seq.request.tenant
            if not budget:
                break
            if tenant in throttled:
                continue
            if not seq.pages:
                is_hopeless = tenant in refused and len(seq.tokens) >= refused[tenant]
                if not may_admit or is_hopeless or seq in unfinished:  # that one has just given way
                    continue
                is_last_place = len(self.running) == self.limits.max_requests - 1
                if is_last_place and long_prompt and seq is not long_prompt:
                    continue
                if not self._admit(seq, keep=chunks):
                    refused[tenant] = len(seq.tokens)
                    # Smaller ones may go first, but not for ever.
                    lacks_pages = len(self.running) < self.limits.max_requests
                    may_admit = not (lacks_pages and self._shares.is_overdue(seq))
                    continue
            if seq.unscored:
                budget = min(budget, MAX_SCORED_TOKENS)
            chunks[seq] = self._block_manager.chunk(seq, budget)
            budget -= chunks[seq]
        return chunks

    def _long_prompt_to_admit(self, queue: list[SequenceState]) -> SequenceState | None:
        """Return the long prompt, if any, that a lone tenant's last free place is kept for.

        Short prompts go first, so they would fill the batch, and its passes would carry no prompt
        until a reply ends. One long prompt among them takes the budget that they leave.
        """
        if self._shares.num_tenants > 1 or self.limits.max_requests < MIN_PLACES_TO_KEEP_ONE:
            return None
        long = self.limits.max_batch_tokens
        first = next((seq for seq in queue if len(seq.tokens) - seq.computed > long), None)
        if not first or first.pages or first.request.priority > queue[0].request.priority:
            return None
        has_room = 2 * pages_for(len(first.tokens)) <= self._block_manager.available
        return first if has_room else None

    def _admit(self, seq: SequenceState, keep: Container[SequenceState]) -> bool:
        """Start a sequence if there is room, or if others that are not in `keep` must make some."""
        while not self._take_room(seq):
            victim = self._victim_for(seq, keep)
            if victim is None:
                return False
            self._displacements[victim] += 1
            self._preempt(victim)
        self.waiting.remove(seq)
        self.running.append(seq)
        self.admitted_tokens += len(seq.tokens)
        self.reused_tokens += seq.computed
        if seq.scheduled_at is None:
            seq.scheduled_at = time.monotonic()
            seq.cached_tokens = seq.computed
        return True

    def _take_room(self, seq: SequenceState) -> bool:
        """Give a waiting sequence its pages, if the batch and the cache have room for it."""
        if len(self.running) >= self.limits.max_requests:
            return False
        if not self._block_manager.has_place:
            self._release_background()
        self._block_manager.reuse_prefix(seq, before=seq.unscored.start if seq.unscored else None)
        fits = self._reserve(seq, len(seq.tokens))
        # Keep a spare page for each running sequence, or the new one would soon be preempted.
        if self._block_manager.available < len(self.running):
            self._release_background()
        if not fits or self._block_manager.available < len(self.running):
            self._block_manager.release(seq)
            return False
        return True

    def _victim_for(
        self, seq: SequenceState, keep: Container[SequenceState]
    ) -> SequenceState | None:
        """Choose a running sequence that must give way to this one, if there is any.

        That is the newest of a tenant that holds more than its share of what is lacking, or else a
        prompt of the same tenant that is larger and less urgent.
        """
        tenant = seq.request.tenant
        lacks_place = len(self.running) >= self.limits.max_requests
        if lacks_place:
            held = Counter(other.request.tenant for other in self.running)
            needed, total = 1, self.limits.max_requests
        else:
            held = self._pages_by_tenant()
            needed, total = pages_for(len(seq.tokens)), self._block_manager.size
        share = total / self._shares.num_tenants

        def gives_way(other: SequenceState) -> bool:
            if other in keep or self._displacements[other] >= MAX_DISPLACEMENTS:
                return False
            if other.request.tenant != tenant:
                return held[tenant] + needed <= share < held[other.request.tenant]
            is_later = self._shares.deadline(other) > self._shares.deadline(seq)
            return is_later and not (lacks_place or other.generated) and len(other.pages) > needed

        victims = filter(gives_way, reversed(self.running))
        return max(victims, key=lambda other: held[other.request.tenant], default=None)

    def _pages_by_tenant(self) -> Counter[str]:
        pages: Counter[str] = Counter()
        for seq in self.running:
            pages[seq.request.tenant] += len(seq.pages)
        return pages

    def _preempt(self, seq: SequenceState) -> None:
        """Free a sequence's pages and queue it again. It recomputes what the prefix cache loses."""
        self.running.remove(seq)
        self._block_manager.release(seq)
        self.waiting.insert(0, seq)
        self.preemptions += 1
