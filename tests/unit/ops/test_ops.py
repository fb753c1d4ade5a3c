import random

import pytest
import torch

from serving.core.batch import Segment
from serving.ops.base import AttentionLayer, RMSNorm
from serving.ops.cpu.backend import CpuBackend, instruction_sets
from serving.ops.quant.int8 import round_trip
from serving.ops.reference import TorchBackend
from serving.ops.select import usable_cores


@pytest.fixture(params=[*instruction_sets(), "torch"])
def backend(request):
    torch.manual_seed(0)
    return TorchBackend() if request.param == "torch" else CpuBackend(request.param, 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (75, 37), (3, 1)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_is_right_and_the_same_in_any_batch(backend, dtype, inputs, outputs, gated):
    int8 = dtype is torch.int8
    weight = torch.randn(outputs * (1 + gated), inputs).to(torch.float32 if int8 else dtype)
    bias, norm = torch.randn(len(weight)), RMSNorm(torch.randn(inputs), 1e-5)
    x, residual = torch.randn(205, inputs), torch.randn(205, outputs)
    make = backend.linears(int8=int8)
    layer = make(*weight.chunk(1 + gated), bias=bias, norm=norm, gated=gated)

    normed, matrix = norm(x), round_trip(weight) if int8 else weight.float()
    rounds = backend.name == "avx512bf16" and dtype in (torch.bfloat16, torch.int8)
    if rounds:
        normed, matrix = normed.bfloat16().float(), matrix.bfloat16().float()
    expected = normed @ matrix.T + bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    whole = layer(x, residual)
    wrong = ~torch.isclose(whole, expected + residual, atol=3e-4, rtol=1e-4)
    assert wrong.any(1).sum() <= 2 * rounds  # an input on the edge may round either way
    for rows in range(1, 27):
        assert torch.equal(layer(x[5 : 5 + rows], residual[5 : 5 + rows]), whole[5 : 5 + rows])


def attention_layer(heads, kv_heads, head_dim, window, normed):
    angles = torch.rand(200, head_dim // 2) * 6
    norms = [RMSNorm(torch.randn(head_dim), 1e-6) for _ in range(2 * normed)]
    rotary = torch.cat([angles.cos(), angles.sin()], 1)
    return AttentionLayer(heads, kv_heads, head_dim, rotary, window, *norms)


def attend(cache, qkv, *segments):
    return cache.attend(0, qkv.clone(), cache.build_metadata(segments))


@pytest.mark.parametrize(
    "shape", [(6, 2, 64, 0, 0), (7, 1, 80, 0, 1), (2, 2, 16, 3, 0), (4, 2, 32, 40, 1)]
)
@pytest.mark.parametrize(("trunk", "first"), [(2, 0), (16, 1), (93, 0)])
def test_a_tree_gives_the_bits_of_plain_decoding(backend, shape, trunk, first):
    layer, rng = attention_layer(*shape), random.Random(trunk)
    parents = [rng.randint(max(trunk - 1, trunk + i - 4), trunk + i - 1) for i in range(25)]
    qkv = torch.randn(trunk + 25, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
    pages = rng.sample(range(20), 20)
    tree = Segment(pages[:10], first, len(qkv) - first, trunk, parents, first)
    cache = backend.cache([layer], 20)
    together = attend(cache, qkv[first:], tree)
    reference = attend(TorchBackend().cache([layer], 20), qkv[first:], tree)
    torch.testing.assert_close(together, reference, atol=3e-5, rtol=1e-4)

    for leaf in (trunk + 24, trunk + 11):
        path = [leaf]
        while path[0] >= trunk:
            path.insert(0, parents[path[0] - trunk])
        for position, index in enumerate([*range(first, trunk - 1), *path], first):
            step = Segment(pages[10:], position, 1, position + 1, first=first)
            assert torch.equal(
                attend(cache, qkv[index : index + 1], step)[0], together[index - first]
            )


@pytest.mark.parametrize("name", instruction_sets())
def test_kernels_refuse_what_would_overrun_memory(name):
    backend = CpuBackend(name, 2)
    layer = backend.linears()(torch.randn(8, 8))
    for x in (torch.randn(2, 7), torch.randn(2, 8).double(), torch.randn(8, 2).T):
        with pytest.raises(ValueError, match="expected dense float32"):
            layer(x)
    cache = backend.cache([attention_layer(2, 2, 16, 0, 0)], 4)
    with pytest.raises(ValueError, match="outside the cache"):
        cache.build_metadata([Segment([4], 0, 1, 1)])
    with pytest.raises(ValueError, match="outside the cache"):
        cache.move([(64, 0)])


@pytest.mark.parametrize(
    ("quota", "siblings", "cores"),
    [("max 100000", 1, 8), ("max 100000", 2, 4), ("250000 100000", 1, 2)],
)
def test_threads_follow_the_cores_really_available(tmp_path, monkeypatch, quota, siblings, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    files = {
        f"devices/system/cpu/cpu{i}/topology/thread_siblings_list": i // siblings for i in range(8)
    }
    for name, text in {**files, "fs/cgroup/cpu.max": quota}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(str(text))
    assert usable_cores(tmp_path) == cores
