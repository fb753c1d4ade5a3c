"""What the target leaves in each cache slot: keys, values and features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serving.engine.job import Job
from serving.engine.pages import PagePool
from serving.models.target import Target
from serving.ops.base import PAGE, Segment, slots_of


class TargetCache:
    """Features live beside the keys, so a prefix hit drafts and trains as well as a miss."""

    def __init__(self, target: Target, pool: PagePool, context: int) -> None:
        self.pool, self.context = pool, context
        self.kv = target.new_cache(pool.size, context)
        self._features = torch.empty(pool.size * PAGE, 4 * target.spec.width, dtype=torch.bfloat16)

    def features(self, job: Job, start: int, end: int) -> Tensor:
        slots = torch.tensor(slots_of(job.pages, range(start, end)), dtype=torch.int64)
        return self._features.index_select(0, slots)

    def commit(self, job: Job, segment: Segment, kept: Sequence[int], features: Tensor) -> None:
        """Keeps these rows of a job's segment as its next tokens, closing the gaps between them."""
        sources = slots_of(job.pages, [segment.start + row for row in kept])
        targets = slots_of(job.pages, range(segment.start, segment.start + len(kept)))
        if moves := [(a, b) for a, b in zip(sources, targets, strict=True) if a != b]:
            self.kv.move(moves)
        rows = features.index_select(0, torch.tensor(kept)).bfloat16()
        self._features.index_copy_(0, torch.tensor(targets), rows)
        job.computed += len(kept)
        self.pool.publish(job)
