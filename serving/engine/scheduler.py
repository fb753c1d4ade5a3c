"""Decides which jobs get how many tokens of the next pass."""

import time
from collections import deque

from serving.core.sequence import SequenceState
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.sizing import EngineLimits


class Scheduler:
    """First come, first served. Decoding jobs always run, and prompts get the rows left over."""

    def __init__(self, pool: BlockManager, limits: EngineLimits) -> None:
        self._pool, self._limits = pool, limits
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self.admitted_tokens = self.reused_tokens = 0

    @property
    def load(self) -> int:
        """The jobs that will share a pass once their prompts are in."""
        return min(len(self.running) + len(self.waiting), self._limits.max_requests)

    def schedule(self) -> dict[SequenceState, int]:
        for seq in list(self.running):
            while seq in self.running and not self._pool.reserve(seq, len(seq.tokens)):
                self._preempt(self.running[-1])
        batch = {seq: 1 for seq in self.running if seq.decoding}
        # A long pass would stall the replies under way, so beside them prompts go in small chunks.
        budget = self._limits.prefill_chunk if batch else self._limits.max_batch_tokens
        unfinished = deque(seq for seq in self.running if not seq.decoding)
        while budget and (unfinished or self._admit()):
            seq = unfinished.popleft() if unfinished else self.running[-1]
            batch[seq] = min(len(seq.tokens) - seq.computed, budget)
            budget -= batch[seq]
        return batch

    def remove(self, seq: SequenceState) -> None:
        (self.running if seq in self.running else self.waiting).remove(seq)
        self._pool.release(seq)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._limits.max_requests:
            return False
        seq = self.waiting[0]
        self._pool.reuse_prefix(seq)
        # A spare page for each running job, so that admitting one does not at once evict it.
        fits = self._pool.reserve(seq, len(seq.tokens))
        if not fits or self._pool.available < len(self.running):
            self._pool.release(seq)
            return False
        self.running.append(self.waiting.popleft())
        self.admitted_tokens += len(seq.tokens)
        self.reused_tokens += seq.computed
        seq.started = seq.started or time.monotonic()
        return True

    def _preempt(self, seq: SequenceState) -> None:
        """The job keeps its tokens, and recomputes what the prefix cache loses meanwhile."""
        self.remove(seq)
        self.waiting.appendleft(seq)
        self.preemptions += 1
