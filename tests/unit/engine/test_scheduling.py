from unittest import mock

import pytest
import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.kv_cache import sizing, workspace
from serving.kv_cache.sizing import cache_that_fits
from tests.support.engines import CheckedLLM, ask


def test_a_long_prompt_goes_in_chunks_and_stalls_no_reply(tiny):
    llm = CheckedLLM(tiny, prefill_chunk=10, max_batch_tokens=100)
    llm.use()
    engine, under_way, long = llm.engine, ask([1, 2], 50), ask([3, 4] * 100, 1)
    engine.add(engine.prepare(under_way))
    engine.step()
    engine.add(engine.prepare(long))
    steps = []
    while long.id in engine.seqs:
        steps.append([event.id for event in engine.step()])
    assert steps == [[under_way.id]] * 19 + [[under_way.id, long.id]]


def test_a_devices_cache_is_what_fits_or_an_error(tiny):
    target = CheckedLLM(tiny).engine.target
    token = 4 * 2 * 2 * 16 * 4 + 4 * 64 * 2  # keys and values of 3 + 1 layers, and features
    assert cache_that_fits(target, EngineConfig(), 1000 * token) == 992
    with pytest.raises(UserError, match="room for a cache of 992 tokens, not 2000"):
        cache_that_fits(target, EngineConfig(cache_tokens=2000), 1000 * token)
    with pytest.raises(UserError, match="room for a cache of 0 tokens"):
        cache_that_fits(target, EngineConfig(), 10)


def test_a_gpus_cache_leaves_room_for_a_measured_pass_and_the_trainer(tiny, monkeypatch, caplog):
    target, megabyte = CheckedLLM(tiny).engine.target, 1 << 20
    cuda = mock.Mock(
        mem_get_info=lambda _: (90 * megabyte, 100 * megabyte),
        memory_reserved=lambda _: 10 * megabyte,
        memory_allocated=lambda _: 10 * megabyte,
        max_memory_allocated=lambda _: 15 * megabyte,
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(workspace, "SPARE_BYTES", 0)
    monkeypatch.setattr(workspace, "SAMPLER_COPIES", 0)

    def cache_megabytes(**reserved):
        config = EngineConfig(max_requests=10**4)
        limits = sizing._gpu_defaults(target, config, 16, sizing.Reserved(**reserved))
        return round(limits.cache_tokens * sizing.bytes_per_token(target) / megabyte)

    assert cache_megabytes() == 80 - 10 - 2 * 5
    assert cache_megabytes(drafter=5 * megabyte, trainer=15 * megabyte) == 55
    assert cache_megabytes(trainer=50 * megabyte) == 90 - 50 - 2 * 5
    assert not caplog.text
    assert cache_megabytes(trainer=85 * megabyte) == 60
    assert "no room for the trainer" in caplog.text
