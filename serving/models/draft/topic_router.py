"""Tells kinds of traffic apart by their tokens, and sends each to its adapter."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serving.core.noise import hashes

SIZE = 512
WINDOW = 256  # tokens at the end of a text that count
CENTRES, THRESHOLDS, ADAPTERS = "topics.centres", "topics.reaches", "topics.adapters"


def topic_shapes(count: int) -> dict[str, tuple[int, ...]]:
    return {CENTRES: (count, SIZE), THRESHOLDS: (count,), ADAPTERS: (count,)}


def hashed_features(tenant: str, tokens: Sequence[int]) -> NDArray[np.float32]:
    """About a unit vector, half of it the tenant and half the set of tokens. The tenant keys the
    hash, so texts of two tenants are near right angles however alike they are."""

    def spread(ids: NDArray[np.int64]) -> NDArray[np.float32]:
        bits = hashes(zlib.crc32(tenant.encode()), ids).view(np.int64)
        sums = np.bincount(bits % SIZE, np.sign(bits), SIZE)
        return (sums / max(float(np.linalg.norm(sums)), 1) * 0.5**0.5).astype(np.float32)

    return spread(np.arange(-SIZE, 0)) + spread(np.unique(np.array(tokens[-WINDOW:], np.int64)))


class TopicRouter:
    """A topic is a centre, and the least likeness to it that its prompts have."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._centres, self._reaches = (
            tensors[name].float().cpu().numpy() for name in (CENTRES, THRESHOLDS)
        )
        self._adapters: list[int] = tensors[ADAPTERS].tolist()

    def topic(self, tenant: str, prompt: Sequence[int]) -> int | None:
        likeness = self._centres @ hashed_features(tenant, prompt)
        nearest = int(likeness.argmax())
        return nearest if likeness[nearest] >= self._reaches[nearest] else None

    def adapter(self, tenant: str, prompt: Sequence[int]) -> int:
        """From 1, or 0 for the base alone."""
        topic = self.topic(tenant, prompt)
        return 0 if topic is None else self._adapters[topic]
