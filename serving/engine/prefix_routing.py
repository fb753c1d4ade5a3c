"""Chooses a replica by its load, and by how much of the prompt it is likely to have cached."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Set
from typing import Generic, TypeVar

from serving.core.batch import PAGE_SIZE
from serving.core.request import Request

Replica = TypeVar("Replica", bound=Hashable)

BLOCK = 2 * PAGE_SIZE
MOST_BLOCKS = 8192  # remembered for each replica
# A replica with the whole prompt is preferred until it has this many more requests than another,
# and this share more.
SLACK, SLACK_SHARE = 1.5, 0.25


def _blocks(request: Request) -> Iterator[int]:
    """A hash for each prefix of whole blocks. Tenants and salts share no cache."""
    digest = hash((request.tenant, request.cache_salt))
    for end in range(BLOCK, len(request.prompt), BLOCK):
        yield (digest := hash((digest, *request.prompt[end - BLOCK : end])))


class PrefixAwareRouter(Generic[Replica]):
    def __init__(self) -> None:
        self._seen: dict[Replica, OrderedDict[int, None]] = {}

    def rank(self, request: Request, loads: Mapping[Replica, int]) -> list[Replica]:
        """The best first. Of equals, the one that has been sent the least."""
        blocks, slack = list(_blocks(request)), SLACK + SLACK_SHARE * min(loads.values(), default=0)

        def cost(replica: Replica) -> tuple[float, int]:
            seen = self._seen.get(replica, ())
            shared = next((i for i, block in enumerate(blocks) if block not in seen), len(blocks))
            return loads[replica] - slack * shared * BLOCK / len(request.prompt), len(seen)

        return sorted(loads, key=cost)

    def note(self, request: Request, replica: Replica) -> None:
        seen = self._seen.setdefault(replica, OrderedDict())
        for block in reversed(list(_blocks(request))):  # so that a prefix is forgotten from its end
            seen[block] = None
            seen.move_to_end(block)
        while len(seen) > MOST_BLOCKS:
            seen.popitem(last=False)

    def keep_only(self, replicas: Set[Replica]) -> None:
        self._seen = {each: seen for each, seen in self._seen.items() if each in replicas}
