import pytest

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.kv_cache.sizing import WORKSPACE_BYTES, cache_that_fits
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
    assert cache_that_fits(target, EngineConfig(), WORKSPACE_BYTES + 1000 * token) == 992
    with pytest.raises(UserError, match="room for a cache of 992 tokens, not 2000"):
        cache_that_fits(target, EngineConfig(cache_tokens=2000), WORKSPACE_BYTES + 1000 * token)
    with pytest.raises(UserError, match="room for a cache of 0 tokens"):
        cache_that_fits(target, EngineConfig(), 10)
