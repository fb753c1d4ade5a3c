"""DReSD: what followed the places in past replies where the target's state was most like this."""

import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from serving.core.sequence import SequenceState
from serving.spec_decode.baselines.retrieval.base import Continuations, RetrievalProposer
from serving.spec_decode.context import ProposerContext

KEY, NEIGHBOURS, LENGTH = 64, 8, 10
MOST_TOKENS = 1 << 16  # for each tenant


@dataclass(frozen=True)
class Reply:
    keys: NDArray[np.float32]  # of the state that gave each token
    tokens: list[int]
    when: float


class Store:
    def __init__(self, replies: deque[Reply]) -> None:
        self.replies = replies

    @cached_property
    def table(self) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.float32]]:
        """Keys and tokens, with a gap after each reply, and the keys' mean."""
        keys = np.concatenate([part for r in self.replies for part in (r.keys, r.keys[-1:])])
        return keys, np.concatenate([[*r.tokens, -1] for r in self.replies]), keys.mean(0)


class DresdProposer(RetrievalProposer):
    """The newest token has no state yet. So the state that gave it is compared, among the places
    where the same token was given."""

    name = "nearest"

    def __init__(self, ctx: ProposerContext) -> None:
        super().__init__(ctx)
        self._stores: dict[str, Store] = {}
        spec, generator = ctx.target.spec, torch.Generator().manual_seed(0)
        gain = ctx.drafter_spec.target.tensor(f"{spec.final_norm_module}.weight").float()
        self._projection = gain[:, None] * torch.randn(spec.hidden_size, KEY, generator=generator)

    def continuations(self, seq: SequenceState) -> Continuations:
        if not (store := self._stores.get(seq.request.tenant)):
            return []
        keys, tokens, mean = store.table
        places = np.flatnonzero(tokens == seq.tokens[-1])
        found, query = keys[places] - mean, self._keys(seq, seq.computed - 1)[0] - mean
        likeness = found @ query / (np.linalg.norm(found, axis=1) * np.linalg.norm(query) + 1e-9)
        return [
            (tokens[places[i] + 1 :][:LENGTH].tolist(), float(np.exp(10 * likeness[i])))
            for i in likeness.argsort()[-NEIGHBOURS:]
        ]

    def learn(self, seq: SequenceState) -> None:
        keys, tenant = self._keys(seq, seq.prompt_length - 1), seq.request.tenant
        replies = self._stores[tenant].replies if tenant in self._stores else deque()
        replies.append(Reply(keys, seq.tokens[seq.prompt_length :][: len(keys)], time.time()))
        while len(replies) > 1 and sum(len(reply.tokens) for reply in replies) > MOST_TOKENS:
            replies.popleft()
        self._stores[tenant] = Store(replies)

    def erase(self, tenant: str) -> None:
        self._stores.pop(tenant, None)

    def expire(self, before: float) -> None:
        for tenant, store in list(self._stores.items()):
            if store.replies[0].when < before:
                self._stores[tenant] = Store(deque(r for r in store.replies if r.when >= before))
            if not self._stores[tenant].replies:
                self.erase(tenant)

    def _keys(self, seq: SequenceState, start: int) -> NDArray[np.float32]:
        width = self.ctx.target.spec.hidden_size
        states = (
            self.ctx.target.spec.last_hidden_state(
                self.ctx.cache.features((seq, start, seq.computed))
            )
            .float()
            .cpu()
        )
        return (torch.rms_norm(states, [width]) @ self._projection).nan_to_num().numpy()
