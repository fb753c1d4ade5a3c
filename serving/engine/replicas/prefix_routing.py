"""Chooses a replica by its load, and by how much of the prompt it is likely to have cached."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Set
from typing import Generic, TypeVar

from serving.core.batch import PAGE_SIZE
from serving.core.request import Request

Replica = TypeVar("Replica", bound=Hashable)

BLOCK_SIZE = 2 * PAGE_SIZE
MAX_BLOCKS = 8192  # remembered for each replica
# A replica that has the whole prompt is preferred until its load exceeds the lowest by this many
# requests, plus this share of the lowest.
ABSOLUTE_SLACK = 1.5
RELATIVE_SLACK = 0.25


class PrefixAwareRouter(Generic[Replica]):
    """Estimates each replica's prefix cache from the prompts that were sent to it."""

    def __init__(self) -> None:
        self._blocks: dict[Replica, OrderedDict[int, None]] = {}  # least recently used first

    def rank(self, request: Request, loads: Mapping[Replica, int]) -> list[Replica]:
        """Order the replicas, the best first. A tie goes to the one that has been sent least."""
        hashes = _block_hashes(request)
        slack = ABSOLUTE_SLACK + RELATIVE_SLACK * min(loads.values(), default=0)

        def cost(replica: Replica) -> tuple[float, int]:
            cached = self._blocks.get(replica, ())
            hits = next((i for i, block in enumerate(hashes) if block not in cached), len(hashes))
            hit_rate = hits * BLOCK_SIZE / len(request.prompt)
            return loads[replica] - slack * hit_rate, len(cached)

        return sorted(loads, key=cost)

    def record(self, request: Request, replica: Replica) -> None:
        """Remember that the request's prompt went to this replica."""
        cached = self._blocks.setdefault(replica, OrderedDict())
        for block in reversed(_block_hashes(request)):  # so that a prefix is evicted from its end
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > MAX_BLOCKS:
            cached.popitem(last=False)

    def keep_only(self, replicas: Set[Replica]) -> None:
        for replica in self._blocks.keys() - replicas:
            del self._blocks[replica]


def _block_hashes(request: Request) -> list[int]:
    """Return a hash of each prefix of whole blocks. Tenants and salts share no cache."""
    digest = hash((request.scope, request.cache_salt))
    hashes = []
    for end in range(BLOCK_SIZE, len(request.prompt), BLOCK_SIZE):
        digest = hash((digest, *request.prompt[end - BLOCK_SIZE : end]))
        hashes.append(digest)
    return hashes
