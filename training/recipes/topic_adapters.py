"""Finds the kinds of traffic, trains an adapter for each, and lets replay choose among them."""

import random
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datastore.records import Trace
from serving.models.draft.topic_router import (
    ADAPTERS,
    CENTRES,
    SIZE,
    THRESHOLDS,
    TopicRouter,
    hashed_features,
)
from training.data.replay_buffer import Example, ReplayBuffer
from training.evaluation import CHAIN_DEPTH
from training.recipes.base import AcceptanceEvaluator, Tensors

SAMPLE = 512  # prompts that topics are found in
FEWEST = 16  # of those, for a topic
DISTINCT = 0.1  # the least silhouette at which prompts count as several topics
UNUSED, ANY_PROMPT = 2.0, 0.3  # reaches: of no prompt, and of every one from the same tenant
MOVED = 0.97  # a centre less like its last place than this is a new topic
ALONE = 0.2  # of the examples train the base without an adapter, as unrouted requests run it
FEWEST_HELD_OUT = 16  # with fewer, the gate needs them all
HEDGE_RATE, HEDGE_MEMORY = 8.0, 0.7  # for each trace; of past losses, at each round
OWN_PRIOR = 1.0  # the log-weight that a topic's own adapter starts ahead by


class TopicAdapters:
    """Topic i trains adapter i + 1, together with the base. A topic is within one tenant, and an
    adapter stays with the tenant that first had it. Their centres tell tenants apart."""

    def __init__(self, count: int, route: str) -> None:
        self._count, self._route, self._random = count, route, random.Random(0)
        self._losses = np.zeros((count, count + 1))  # Hedge's, by topic and adapter

    def topics(self, old: Tensors, replay: ReplayBuffer) -> dict[str, Tensor]:
        """A topic that is much like an old one takes over its adapter."""
        if not self._count:
            return {}
        from scipy.optimize import linear_sum_assignment  # most trainers need not spend the second

        traces = [entry.trace for entry in replay.training]
        traces = self._random.sample(traces, min(len(traces), SAMPLE))
        points = np.stack([hashed_features(trace.tenant, trace.prompt) for trace in traces])
        groups = [points[members] for members in self._groups(traces, points)]
        found = np.array([group.mean(0) / np.linalg.norm(group.mean(0)) for group in groups])
        before = old.get(CENTRES, torch.zeros(self._count, SIZE)).numpy()
        likeness = found.reshape(-1, SIZE) @ before.T
        likeness[(likeness < ANY_PROMPT) & before.any(1)] = -1  # another tenant's
        centres, reaches = before.copy(), np.full(self._count, UNUSED, np.float32)
        for new, slot in zip(*linear_sum_assignment(likeness, maximize=True), strict=True):
            if likeness[new, slot] < 0:
                continue
            centres[slot] = found[new]
            nearly_all = np.quantile(groups[new] @ found[new], 0.02) - 0.02
            reaches[slot] = ANY_PROMPT if self._route == "tenant" else nearly_all
            self._losses[slot] *= likeness[new, slot] > MOVED
        return {
            CENTRES: torch.from_numpy(centres),
            THRESHOLDS: torch.from_numpy(reaches),
            ADAPTERS: torch.arange(1, self._count + 1),
        }

    def assign(self, fixed: Tensors, examples: list[Example]) -> list[Example]:
        if not self._count:
            return examples
        router = TopicRouter(fixed)
        return [
            replace(example, adapter=router.adapter(example.trace.tenant, example.trace.prompt))
            if self._random.random() > ALONE or not example.trace.shared
            else example
            for example in examples
        ]

    def choose(
        self, candidate: dict[str, Tensor], replay: ReplayBuffer, accepted: AcceptanceEvaluator
    ) -> Iterable[Example]:
        """HedgeSpec: verified text scores every adapter, with no exploring. Each topic gets the
        heaviest. This uses a quarter of the held-out conversations, and returns the others."""
        used = np.flatnonzero(candidate[THRESHOLDS].float() < UNUSED) + 1 if self._count else ()
        if not len(used) or len(replay.held_out) < FEWEST_HELD_OUT:
            return replay.held_out_examples()
        router, experts = TopicRouter(candidate), np.array([0, *used])
        self._losses *= HEDGE_MEMORY
        for example in replay.held_out_examples(_chooses):
            if (topic := router.topic(example.trace.tenant, example.trace.prompt)) is not None:
                gains = [accepted(replace(example, adapter=int(e)), CHAIN_DEPTH) for e in experts]
                self._losses[topic, experts] += 1 - (1 + np.array(gains) / example.size) / (
                    CHAIN_DEPTH + 1
                )
        log_weights = (
            OWN_PRIOR * np.eye(self._count, self._count + 1, 1) - HEDGE_RATE * self._losses
        )
        centres = candidate[CENTRES].float().numpy()
        log_weights[:, 1:][centres @ centres.T < ANY_PROMPT] = -np.inf  # another tenant's
        candidate[ADAPTERS] = torch.from_numpy(experts[log_weights[:, experts].argmax(1)])
        return replay.held_out_examples(lambda trace: not _chooses(trace))

    def _groups(self, traces: list[Trace], points: NDArray[np.float32]) -> list[NDArray[np.bool]]:
        tenants = np.array([trace.tenant for trace in traces])
        if self._route == "tenant":
            busiest = Counter(tenants.tolist()).most_common(self._count)
            groups = [tenants == tenant for tenant, _ in busiest]
        else:
            from sklearn.cluster import KMeans  # a second, which most trainers need not spend
            from sklearn.metrics import silhouette_score

            best, groups = DISTINCT, []
            most = min(self._count, len(np.unique(points, axis=0)), len(points) // FEWEST)
            for count in range(2, most + 1):
                labels = KMeans(count, n_init=3, random_state=0).fit_predict(points)
                if (score := silhouette_score(points, labels)) > best:
                    best, groups = score, [labels == label for label in range(count)]
            groups = [g & (tenants == statistics.mode(tenants[g])) for g in groups]
        return [members for members in groups if members.sum() >= FEWEST]


def _chooses(trace: Trace) -> bool:
    return trace.conversation % 4 == 0
