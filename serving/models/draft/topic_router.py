"""Routes each request to a topic adapter, by the cluster that its prompt's tokens fall in."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serving.core.noise import hashes

SIZE = 512  # of a vector of hashed features
WINDOW = 256  # tokens at the end of a text that count

# Names of a version's tensors, each with a row for each topic.
CENTRES = "topics.centres"
THRESHOLDS = "topics.reaches"  # the least similarity to the centre that a topic's prompts have
ADAPTERS = "topics.adapters"


def topic_shapes(count: int) -> dict[str, tuple[int, ...]]:
    return {CENTRES: (count, SIZE), THRESHOLDS: (count,), ADAPTERS: (count,)}


def hashed_features(tenant: str, tokens: Sequence[int]) -> NDArray[np.float32]:
    """Embed a text by feature hashing, as about a unit vector.

    Half of it stands for the tenant, and half for the set of tokens. The tenant also keys the hash,
    so texts of two tenants are nearly orthogonal, however alike they are.
    """
    key = zlib.crc32(tenant.encode())

    def hash_set(ids: NDArray[np.int64]) -> NDArray[np.float32]:
        bits = hashes(key, ids).view(np.int64)
        sums = np.bincount(bits % SIZE, np.sign(bits), SIZE)
        return (sums / max(float(np.linalg.norm(sums)), 1) * 0.5**0.5).astype(np.float32)

    not_tokens = np.arange(-SIZE, 0)
    return hash_set(not_tokens) + hash_set(np.unique(np.array(tokens[-WINDOW:], np.int64)))


class TopicRouter:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._centres = tensors[CENTRES].float().cpu().numpy()
        self._thresholds = tensors[THRESHOLDS].float().cpu().numpy()
        self._adapters: list[int] = tensors[ADAPTERS].tolist()

    def topic(self, tenant: str, prompt: Sequence[int]) -> int | None:
        """Return the nearest topic, or None if the prompt is too far even from that."""
        similarity = self._centres @ hashed_features(tenant, prompt)
        nearest = int(similarity.argmax())
        return nearest if similarity[nearest] >= self._thresholds[nearest] else None

    def adapter(self, tenant: str, prompt: Sequence[int]) -> int:
        """Return the number of the prompt's topic adapter, or 0 for none."""
        topic = self.topic(tenant, prompt)
        return 0 if topic is None else self._adapters[topic]
