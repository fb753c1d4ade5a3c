"""Decides which jobs get how many tokens of the next pass."""

import time
from collections import deque

from serving.core.sequence import Job
from serving.kv_cache.block_manager import PagePool
from serving.kv_cache.sizing import Limits


class Scheduler:
    """First come, first served. Decoding jobs always run, and prompts get the rows left over."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool, self._limits = pool, limits
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.preemptions = 0
        self.admitted_tokens = self.reused_tokens = 0

    @property
    def load(self) -> int:
        """The jobs that will share a pass once their prompts are in."""
        return min(len(self.running) + len(self.waiting), self._limits.max_requests)

    def schedule(self) -> dict[Job, int]:
        for job in list(self.running):
            while job in self.running and not self._pool.reserve(job, len(job.tokens)):
                self._preempt(self.running[-1])
        batch = {job: 1 for job in self.running if job.decoding}
        # A long pass would stall the replies under way, so beside them prompts go in small chunks.
        budget = self._limits.prefill_chunk if batch else self._limits.max_batch_tokens
        unfinished = deque(job for job in self.running if not job.decoding)
        while budget and (unfinished or self._admit()):
            job = unfinished.popleft() if unfinished else self.running[-1]
            batch[job] = min(len(job.tokens) - job.computed, budget)
            budget -= batch[job]
        return batch

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self._pool.release(job)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._limits.max_requests:
            return False
        job = self.waiting[0]
        self._pool.reuse_prefix(job)
        # A spare page for each running job, so that admitting one does not at once evict it.
        fits = self._pool.reserve(job, len(job.tokens))
        if not fits or self._pool.available < len(self.running):
            self._pool.release(job)
            return False
        self.running.append(self.waiting.popleft())
        self.admitted_tokens += len(job.tokens)
        self.reused_tokens += job.computed
        job.started = job.started or time.monotonic()
        return True

    def _preempt(self, job: Job) -> None:
        """The job keeps its tokens, and recomputes what the prefix cache loses meanwhile."""
        self.remove(job)
        self.waiting.appendleft(job)
        self.preemptions += 1
