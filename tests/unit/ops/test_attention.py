import random

import pytest
import torch

from serving.core.batch import Segment
from serving.ops.base import AttentionLayer, RMSNorm
from serving.ops.cpu import cache as cpu_cache
from serving.ops.reference.backend import TorchBackend

CHUNK = 32


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """Give a float16 cache several chunks within a short text."""
    monkeypatch.setattr(cpu_cache, "FLOAT16_CHUNK", CHUNK)


def attention_layer(heads, kv_heads, head_dim, window, normed, float16=False):
    angles = torch.rand(200, head_dim // 2) * 6
    norms = [RMSNorm(torch.randn(head_dim), 1e-6) if normed else None for _ in range(2)]
    rotary = torch.cat([angles.cos(), angles.sin()], 1)
    return AttentionLayer(heads, kv_heads, head_dim, rotary, window, *norms, float16)


def random_qkv(layer, rows):
    return torch.randn(rows, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)


def attend(cache, qkv, *segments):
    return cache.attend(0, qkv.clone(), cache.build_metadata(segments))


@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize(
    "shape", [(6, 2, 64, 0, 0), (7, 1, 80, 0, 1), (2, 2, 16, 3, 0), (4, 2, 32, 40, 1)]
)
@pytest.mark.parametrize(("trunk", "first"), [(2, 0), (16, 1), (93, 0)])
def test_a_tree_gives_the_bits_of_plain_decoding(backend, shape, trunk, first, float16):
    layer, rng = attention_layer(*shape, float16), random.Random(trunk)
    parents = [rng.randint(max(trunk - 1, trunk + i - 4), trunk + i - 1) for i in range(25)]
    qkv = random_qkv(layer, trunk + 25)
    pages = rng.sample(range(20), 20)
    tree = Segment(pages[:10], first, len(qkv) - first, trunk, parents, first)
    cache = backend.cache([layer], 20)
    together = attend(cache, qkv[first:], tree)
    reference = attend(TorchBackend().cache([layer], 20), qkv[first:], tree)
    torch.testing.assert_close(together, reference, atol=3e-3 if float16 else 3e-5, rtol=1e-4)

    tree_alone = Segment(pages[:10], trunk - 1, 26, trunk, parents, first)
    assert attend(cache, qkv[trunk - 1 :], tree_alone).equal(together[-26:])

    for leaf in (trunk + 24, trunk + 11):
        path = [leaf]
        while path[0] >= trunk:
            path.insert(0, parents[path[0] - trunk])
        for position, index in enumerate([*range(first, trunk - 1), *path], first):
            step = Segment(pages[10:], position, 1, position + 1, first=first)
            assert attend(cache, qkv[index : index + 1], step)[0].equal(together[index - first])


def test_a_shared_prefix_is_read_once_and_changes_no_bit(kernels):
    layer = attention_layer(4, 2, 16, 0, 0, float16=True)
    cache = kernels.cache([layer], 40)
    prefix = [0, 1, 2, 3, 4]  # two chunks and a half
    attend(cache, random_qkv(layer, 80), Segment(prefix, 0, 80, 80))
    segments = [Segment([*prefix, page], 80, 3, 81, [80, 80]) for page in range(5, 15)]
    qkv = random_qkv(layer, 30)

    alone = [attend(cache, *each) for each in zip(qkv.split(3), segments, strict=True)]
    assert attend(cache, qkv, *segments).equal(torch.cat(alone))
    assert cache.build_metadata(segments).task_count == 2 + len(segments)


@pytest.mark.parametrize("float16", [False, True])
def test_moved_slots_attend_as_if_they_had_been_stored_there(backend, float16):
    layer = attention_layer(4, 2, 16, 0, 0, float16)
    cache, qkv = backend.cache([layer], 4), random_qkv(layer, 21)
    expected = attend(cache, qkv, Segment([0, 1], 0, 21, 21))[-1]
    cache.move([(slot, 32 + slot) for slot in range(20)])
    assert attend(cache, qkv[-1:], Segment([2, 3], 20, 1, 21))[0].equal(expected)


def test_a_float16_cache_saturates(backend):
    layer = attention_layer(1, 1, 16, 0, 0, float16=True)
    qkv = torch.cat([torch.ones(1, 32), torch.tensor([[1e6, -1e6] * 8])], 1)
    out = attend(backend.cache([layer], 1), qkv, Segment([0], 0, 1, 1))
    assert out.tolist() == [[65504, -65504] * 8]


def test_the_cache_refuses_what_would_overrun_memory(kernels):
    layer = attention_layer(2, 2, 16, 0, 0)
    cache = kernels.cache([layer], 4)
    for segment in (Segment([4], 0, 1, 1), Segment([0] * 13, 200, 1, 201)):
        with pytest.raises(ValueError, match="outside the cache"):
            cache.build_metadata([segment])
    with pytest.raises(ValueError, match="outside the cache"):
        cache.move([(64, 0)])
    with pytest.raises(ValueError, match="expected 2 rows"):
        attend(cache, random_qkv(layer, 1), Segment([0], 0, 2, 2))
