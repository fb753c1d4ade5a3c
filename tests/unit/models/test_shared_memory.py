"""Collectives through shared memory, against gloo's."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import distributed

from serving.core.batch import ForwardBatch, Segment
from serving.distributed.group import RankGroup
from serving.distributed.numa import cpus_for_rank
from serving.models.draft.sibling.model import SiblingBuilder
from serving.models.loader.loading import open_checkpoint
from tests.support.models import save_tiny
from tests.support.ranks import sharded, threaded_ranks

BATCH = ForwardBatch(list(range(20)), [Segment(range(2), 0, 20, 20)], range(20))


def collectives(executor, rows):
    rank = executor.group.rank
    own = torch.randn(rows, 700, generator=torch.Generator().manual_seed(rank)) * 10**rank
    widths = [700, 0, 333]
    joined = executor.group.all_gather_columns(own[:, : widths[rank]], widths)
    return executor.group.all_reduce(own), joined


@pytest.mark.parametrize("rows", [0, 1, 301])  # the last takes several rounds
def test_it_gives_the_bits_that_gloo_does(rows):
    results = []
    for share_memory in (True, False):
        with threaded_ranks(3, share_memory) as (first, *_):
            assert first.group.shares_memory == share_memory
            assert first.call(len, b"x" * 300_001) == 300_001
            results.append(first.call(collectives, first, rows))
    assert all(map(torch.equal, *results))
    assert not list(Path("/dev/shm").glob("draftloop-*"))


def test_a_sharded_pass_is_one_recorded_call_with_gloos_logits(tiny):
    logits = []
    for share_memory in (True, False):
        with threaded_ranks(2, share_memory) as (first, _):
            target = sharded(tiny, first)
            cache = target.new_cache(2, 32)
            logits.append(target.forward(BATCH, cache)[0])
            assert (cache._programs[0] is not None) == share_memory
    assert torch.equal(*logits)


def test_a_rank_that_has_gone_is_noticed(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: RankGroup(store, 1, 2, torch.device("cpu")) and None)
        group = RankGroup(store, 0, 2, torch.device("cpu"))
    gc.collect()
    with pytest.raises(ConnectionError, match="rank 1 has gone"):
        group.all_reduce(torch.ones(1, 4))


def test_a_sibling_split_over_two_ranks_drafts_as_on_one(tmp_path):
    small = open_checkpoint(str(save_tiny(tmp_path, intermediate_size=128)))
    with threaded_ranks(2) as (first, _):
        models = [
            SiblingBuilder(small, first.backend, 101, ranks).build({}, 2, 32)
            for ranks in (first, None)
        ]
        split, whole = (torch.from_numpy(model.forward(BATCH)) for model in models)
        assert [model.executor.group.size for model in models] == [2, 1]
    assert torch.cosine_similarity(split, whole).mean() > 0.95


def test_ranks_take_the_numa_nodes_in_turn(tmp_path):
    for node, cpus in {0: (0, 1), 1: (), 2: (2, 3), 10: (4,)}.items():
        for name in ["cpulist", *(f"cpu{cpu}" for cpu in cpus)]:
            (tmp_path / f"node{node}" / name).mkdir(parents=True)
    assert [cpus_for_rank(rank, {1, 2, 3}, tmp_path) for rank in range(3)] == [{1}, {2, 3}, {1}]
    assert cpus_for_rank(1, {7}, tmp_path / "none") == {7}
