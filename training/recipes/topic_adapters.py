"""Clusters the traffic into topics, routes examples to topic adapters, and picks each topic's best.

A topic adapter is a few more neurons in the EAGLE-3 head's MLP. It has nothing to do with LoRA.
"""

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
from training.data.example import Example
from training.data.replay_buffer import ReplayBuffer
from training.evaluation import CHAIN_DEPTH, Evaluator, count_accepted
from training.recipes.base import Tensors

# How the stored names of a head's tensors start.
TOPIC_ADAPTER_PREFIX = "adapters."
ROUTER_PREFIX = "topics."

MAX_CLUSTERED_PROMPTS = 512
MIN_TOPIC_PROMPTS = 16
MIN_SILHOUETTE = 0.1  # below this, the prompts are all one topic

# Cosine similarities of hashed features.
UNREACHABLE = 2.0  # the threshold of a slot that has no topic
SAME_TENANT = 0.3  # any two prompts of one tenant reach this, and no two of different tenants
SAME_TOPIC = 0.97  # a centre that is less like its last place is a new topic

BASE_ONLY_SHARE = 0.2  # of the examples train the base alone, which unrouted requests run
MIN_HELD_OUT_TRACES = 16  # with fewer, the gate needs them all
HEDGE_RATE = 8.0  # for each trace
HEDGE_DECAY = 0.7  # of past losses, at each round
HEDGE_PRIOR = 1.0  # the log-weight that a topic's own topic adapter starts ahead by

Mask = NDArray[np.bool]


class TopicAdapters:
    """Topic i trains topic adapter i + 1, together with the base.

    A topic lies within one tenant, and a topic adapter stays with the tenant that first had it.
    The topics' centres tell tenants apart.
    """

    def __init__(self, count: int, route_by: str) -> None:
        self._count = count
        self._route_by = route_by
        self._random = random.Random(0)
        self._hedge_losses = np.zeros((count, count + 1))  # by topic and topic adapter

    def find_topics(self, frozen: Tensors, replay: ReplayBuffer) -> dict[str, Tensor]:
        """Cluster recent prompts, and return the router's tensors.

        A topic takes over the topic adapter of the old topic in `frozen` that is most like it.
        """
        if not self._count:
            return {}
        from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

        traces = [entry.trace for entry in replay.training]
        traces = self._random.sample(traces, min(len(traces), MAX_CLUSTERED_PROMPTS))
        points = np.stack([hashed_features(trace.tenant, trace.prompt) for trace in traces])
        clusters = [points[members] for members in self._cluster(traces, points)]
        means = [cluster.mean(0) for cluster in clusters]
        new_centres = np.array([mean / np.linalg.norm(mean) for mean in means])

        centres = frozen.get(CENTRES, torch.zeros(self._count, SIZE)).numpy().copy()
        thresholds = np.full(self._count, UNREACHABLE, np.float32)
        similarity = new_centres.reshape(-1, SIZE) @ centres.T
        similarity[(similarity < SAME_TENANT) & centres.any(1)] = -1  # another tenant's slot
        for topic, slot in zip(*linear_sum_assignment(similarity, maximize=True), strict=True):
            if similarity[topic, slot] < 0:
                continue
            centres[slot] = new_centres[topic]
            if self._route_by == "tenant":
                thresholds[slot] = SAME_TENANT
            else:  # low enough for nearly all of the topic's prompts
                thresholds[slot] = np.quantile(clusters[topic] @ new_centres[topic], 0.02) - 0.02
            if similarity[topic, slot] <= SAME_TOPIC:
                self._hedge_losses[slot] = 0
        return {
            CENTRES: torch.from_numpy(centres),
            THRESHOLDS: torch.from_numpy(thresholds),
            ADAPTERS: torch.arange(1, self._count + 1),
        }

    def route(self, frozen: Tensors, examples: list[Example]) -> list[Example]:
        """Give each example its topic's topic adapter, except a few shared ones."""
        if not self._count:
            return examples
        router = TopicRouter(frozen)
        routed = []
        for example in examples:
            trace = example.trace
            if self._random.random() > BASE_ONLY_SHARE or not trace.shared:
                example = replace(example, topic_adapter=router.adapter(trace.tenant, trace.prompt))
            routed.append(example)
        return routed

    def select(
        self, candidate: dict[str, Tensor], replay: ReplayBuffer, evaluator: Evaluator
    ) -> Iterable[Example]:
        """Point each of a candidate's topics at the topic adapter that drafts best for it.

        This is HedgeSpec: verified text scores every expert, so there is no need to explore. It
        uses a quarter of the held-out conversations, and returns the others.
        """
        in_use = np.flatnonzero(candidate[THRESHOLDS].float() < UNREACHABLE) + 1
        if not len(in_use) or len(replay.held_out) < MIN_HELD_OUT_TRACES:
            return replay.held_out_examples()
        router = TopicRouter(candidate)
        experts = np.array([0, *in_use])  # 0 is the base alone

        self._hedge_losses *= HEDGE_DECAY
        for example in replay.held_out_examples(_is_for_selection):
            topic = router.topic(example.trace.tenant, example.trace.prompt)
            if topic is None:
                continue
            for expert in experts.tolist():
                ranks = evaluator(replace(example, topic_adapter=expert), CHAIN_DEPTH)
                acceptance_length = 1 + count_accepted(ranks) / example.size
                self._hedge_losses[topic, expert] += 1 - acceptance_length / (CHAIN_DEPTH + 1)

        own = np.eye(self._count, self._count + 1, 1)
        log_weights = HEDGE_PRIOR * own - HEDGE_RATE * self._hedge_losses
        centres = candidate[CENTRES].float().numpy()
        log_weights[:, 1:][centres @ centres.T < SAME_TENANT] = -np.inf  # another tenant's
        candidate[ADAPTERS] = torch.from_numpy(experts[log_weights[:, experts].argmax(1)])
        return replay.held_out_examples(lambda trace: not _is_for_selection(trace))

    def _cluster(self, traces: list[Trace], points: NDArray[np.float32]) -> list[Mask]:
        """Return the members of each topic, all of one tenant."""
        tenants = np.array([trace.tenant for trace in traces])
        if self._route_by == "tenant":
            busiest = Counter(tenants.tolist()).most_common(self._count)
            clusters = [tenants == tenant for tenant, _ in busiest]
        else:
            clusters = [
                members & (tenants == statistics.mode(tenants[members]))
                for members in _k_means(points, self._count)
            ]
        return [members for members in clusters if members.sum() >= MIN_TOPIC_PROMPTS]


def _k_means(points: NDArray[np.float32], max_clusters: int) -> list[Mask]:
    """Return the clustering with the best silhouette, or no clusters if none is distinct."""
    from sklearn.cluster import KMeans  # slow to import, and seldom needed
    from sklearn.metrics import silhouette_score

    distinct_points = len(np.unique(points, axis=0))
    max_clusters = min(max_clusters, distinct_points, len(points) // MIN_TOPIC_PROMPTS)
    best_score = MIN_SILHOUETTE
    best = []
    for count in range(2, max_clusters + 1):
        labels = KMeans(count, n_init=3, random_state=0).fit_predict(points)
        score = silhouette_score(points, labels)
        if score > best_score:
            best_score = score
            best = [labels == label for label in range(count)]
    return best


def _is_for_selection(trace: Trace) -> bool:
    return trace.conversation % 4 == 0
