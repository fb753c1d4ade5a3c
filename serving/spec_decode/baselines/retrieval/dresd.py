"""Dense retrieval from a tenant's past replies, keyed by the target's hidden states."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.context import ProposerContext

KEY_SIZE = 64
NEIGHBOURS = 8
CONTINUATION_LENGTH = 10
SHARPNESS = 10  # a neighbour's weight is exp(SHARPNESS * its cosine similarity)
MAX_TOKENS = 1 << 16  # for each tenant

Keys = NDArray[np.float32]


@dataclass(frozen=True)
class StoredReply:
    tokens: list[int]
    keys: Keys  # of the hidden state that gave each token
    finished_at: float


class FlatIndex(NamedTuple):
    tokens: NDArray[np.int64]  # all the replies, with -1 after each
    keys: Keys
    mean_key: Keys


class DenseStore:
    """One tenant's newest replies, the oldest first. To change them, make a new store."""

    def __init__(self, replies: Iterable[StoredReply]) -> None:
        self.replies = deque(replies)
        size = sum(len(reply.tokens) for reply in self.replies)
        while size > MAX_TOKENS and len(self.replies) > 1:
            size -= len(self.replies.popleft().tokens)

    def search(self, token: int, query: Keys) -> Continuations:
        """Return what followed the occurrences of a token whose keys are nearest to the query."""
        index = self._index
        positions = np.flatnonzero(index.tokens == token)
        keys = index.keys[positions] - index.mean_key
        query = query - index.mean_key
        similarity = keys @ query / (np.linalg.norm(keys, axis=1) * np.linalg.norm(query) + 1e-9)
        continuations = []
        for nearest in similarity.argsort()[-NEIGHBOURS:]:
            start = positions[nearest] + 1
            tokens = index.tokens[start : start + CONTINUATION_LENGTH].tolist()
            continuations.append((tokens, float(np.exp(SHARPNESS * similarity[nearest]))))
        return continuations

    @cached_property
    def _index(self) -> FlatIndex:
        tokens = np.concatenate([[*reply.tokens, -1] for reply in self.replies])
        # A reply's last key is repeated, to stand beside the -1.
        padded = [part for reply in self.replies for part in (reply.keys, reply.keys[-1:])]
        keys = np.concatenate(padded)
        return FlatIndex(tokens, keys, keys.mean(0))


class DresdProposer(RetrievalProposer):
    """Proposes what followed the most similar hidden states in past replies (DReSD).

    The newest token has no hidden state yet. So the state that gave it is compared, among the
    positions where the same token was given.
    """

    name = "nearest"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._stores: dict[str, DenseStore] = {}  # by tenant
        spec = ctx.target.spec
        norm_weight = ctx.drafter_spec.target.tensor(f"{spec.final_norm_module}.weight").float()
        generator = torch.Generator().manual_seed(0)
        projection = torch.randn(spec.hidden_size, KEY_SIZE, generator=generator)
        self._projection = norm_weight[:, None] * projection

    def continuations(self, seq: SequenceState) -> Continuations:
        store = self._stores.get(seq.request.tenant)
        if store is None:
            return []
        (query,) = self._keys(seq, seq.computed - 1)
        return store.search(seq.tokens[-1], query)

    def learn(self, seq: SequenceState) -> None:
        tenant = seq.request.tenant
        keys = self._keys(seq, seq.prompt_length - 1)
        reply = StoredReply(seq.tokens[seq.prompt_length :][: len(keys)], keys, time.time())
        earlier = self._stores[tenant].replies if tenant in self._stores else ()
        self._stores[tenant] = DenseStore([*earlier, reply])

    def erase(self, tenant: str) -> None:
        self._stores.pop(tenant, None)

    def expire(self, before: float) -> None:
        for tenant, store in list(self._stores.items()):
            kept = [reply for reply in store.replies if reply.finished_at >= before]
            if not kept:
                del self._stores[tenant]
            elif len(kept) < len(store.replies):
                self._stores[tenant] = DenseStore(kept)

    def _keys(self, seq: SequenceState, start: int) -> Keys:
        """Project the last hidden states of the cached tokens from `start` on."""
        spec = self.ctx.target.spec
        features = self.ctx.cache.features((seq, start, seq.computed))
        states = spec.last_hidden_state(features).float().cpu()
        return (torch.rms_norm(states, [spec.hidden_size]) @ self._projection).nan_to_num().numpy()
