"""Who waits for whom, counted in passes. No order of service may change a reply."""

import random
from dataclasses import replace

import pytest

from conf.schema import DraftConfig
from tests.support.engines import CheckedLLM, ask

LIMITS = {"cache_tokens": 256, "max_requests": 4, "max_batch_tokens": 16, "prefill_chunk": 8}


def request(length, reply, seed=0, **fields):
    return replace(ask(random.Random(seed).choices(range(100), k=length), reply), **fields)


def finishing_passes(llm, arrivals):
    """Serve requests that arrive before given passes. Return the pass in which each one ended."""
    engine, ended, texts = llm.engine, {}, {}
    for step in range(5000):
        for each in arrivals.get(step, []):
            engine.add(engine.prepare(each))
        if not engine.seqs and step > max(arrivals):
            break
        for output in engine.step() if engine.seqs else []:
            texts.setdefault(output.id, []).extend(output.tokens)
            ended[output.id] = step
    assert not engine.seqs
    for each in (each for batch in arrivals.values() for each in batch):
        assert texts[each.id] == llm.plain(each).tokens
    return ended


@pytest.mark.parametrize("tenant", ["default", "other"])
def test_a_short_request_does_not_wait_for_a_prompt_that_fills_the_cache(tiny, tenant):
    long, short = request(250, 4), request(6, 4, seed=1, tenant=tenant)
    ended = finishing_passes(CheckedLLM(tiny, **LIMITS), {0: [long], 2: [short]})
    assert ended[short.id] <= 2 + 4


def test_another_tenant_gets_a_place_among_many_choices(tiny):
    many, short = [request(6, 30) for _ in range(12)], request(6, 4, seed=1, tenant="other")
    ended = finishing_passes(CheckedLLM(tiny, **LIMITS), {0: many, 6: [short]})
    assert ended[short.id] <= 6 + 4


def test_a_long_prompt_gets_one_chunk_for_every_four_passes_of_anothers_reply(tiny):
    llm = CheckedLLM(tiny, **LIMITS)
    long, other = request(150, 1), request(6, 41, seed=1, tenant="other", speculate=False)
    seqs = [llm.engine.prepare(each) for each in (other, long)]
    for seq in seqs:
        llm.engine.add(seq)
    while not seqs[0].finish:
        llm.engine.step()
    assert 10 * 8 <= seqs[1].computed <= 13 * 8


def test_a_long_prompt_uses_the_budget_that_a_lone_tenants_short_ones_leave(tiny):
    llm = CheckedLLM(tiny, **LIMITS | {"cache_tokens": 1024, "max_requests": 8})
    long = request(100, 1)
    short = [request(2, 30, seed=seed, speculate=False) for seed in range(16)]
    ended = finishing_passes(llm, {0: [long, *short]})
    assert ended[long.id] < min(ended[each.id] for each in short)


def test_a_lower_priority_goes_first(tiny):
    requests = [request(6, 3, priority=priority) for priority in (1, 0, -1)]
    ended = finishing_passes(CheckedLLM(tiny, **LIMITS | {"max_requests": 1}), {0: requests})
    assert sorted(ended, key=ended.get) == [each.id for each in reversed(requests)]


@pytest.mark.parametrize("tenant", ["default", "other"])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_an_endless_stream_of_short_requests_starves_no_long_one(tiny, tenant, prefix_cache):
    long = request(250, 4)
    arrivals = {step: [request(12, 4, seed=step, tenant=tenant)] for step in range(0, 600, 3)}
    arrivals[3].append(long)
    ended = finishing_passes(CheckedLLM(tiny, **LIMITS, prefix_cache=prefix_cache), arrivals)
    assert ended[long.id] < 500


def test_the_idlest_tenants_indexes_go_when_all_together_are_full(tiny):
    draft = DraftConfig(history_tokens=128, table_entries=64, full_indexes=2, tune=False)
    llm = CheckedLLM(tiny, draft=draft)
    for seed in range(12):
        for tenant in "busy", f"t{seed}":
            llm.run(request(20, 20, seed=seed, tenant=tenant, learn=True))
    assert 128 < llm.core.history.tokens <= 2 * 128
    assert 0 < llm.core.table.entries <= 2 * 64
    kept = llm.core.state()["history"].keys()
    assert {"busy", "t11"} <= kept and "t0" not in kept


def test_a_request_that_was_waiting_at_its_tenants_erasure_leaves_no_prefix(tiny):
    llm = CheckedLLM(tiny, **LIMITS)
    llm.engine.add(llm.engine.prepare(request(40, 2)))
    llm.core.erase("default")
    while llm.engine.seqs:
        llm.engine.step()
    for reused in 0, 32:
        finishing_passes(llm, {0: [request(40, 2, id=f"again{reused}")]})
        assert llm.engine.scheduler.reused_tokens >= reused
        assert reused or not llm.core.status()["engine"]["reused_tokens"]
