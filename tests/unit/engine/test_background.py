"""The trainer's own requests, which give way to those of clients."""

from dataclasses import replace

from serving.engine import scheduler
from tests.support.engines import CheckedLLM, ask


def prefill_of(tokens):
    return ask(tokens[:-1], 1)


def step_until(engine, done):
    for steps in range(2000):
        if done():
            return steps
        engine.step()
    raise AssertionError("it never ended")


def test_a_prefill_gives_a_traces_features_again_and_counts_for_nothing(tiny):
    llm = CheckedLLM(tiny, prefill_chunk=7)
    llm.run(ask(range(30), 20, learn=True))
    ((trace, _, features),) = llm.traces
    counts = llm.engine.counts.copy()
    fits, too_long = llm.core.background.replace([prefill_of(trace.tokens), ask([1] * 999)])
    assert not llm.engine.has_clients
    while llm.engine.seqs:
        assert llm.engine.step() == []
    assert fits.result().features.equal(features)
    assert too_long.result() is None
    assert (llm.engine.counts, len(llm.traces)) == (counts, 1)


def test_a_client_takes_the_next_pass_and_all_the_pages_and_the_job_ends_as_it_would_have(tiny):
    llm = CheckedLLM(tiny, cache_tokens=256)
    engine, practice, client = llm.engine, ask([1, 2, 3], 200, temperature=1), ask([4] * 150, 100)
    expected = [llm.plain(request).tokens for request in (practice, client)]
    (job,) = llm.core.background.replace([practice])
    background = engine.seqs[practice.id]
    step_until(engine, lambda: background.generated == 150)
    seq = engine.prepare(client)
    engine.add(seq)
    engine.step()
    assert seq.computed
    step_until(engine, lambda: seq.finish)
    assert (background.generated, engine.scheduler.preemptions) == (150, 0)
    step_until(engine, job.done)
    assert [job.result().tokens[3:], seq.tokens[150:]] == expected


def test_under_constant_load_a_prefill_gets_a_small_share_of_the_passes(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "BACKGROUND_INTERVAL", 10)
    llm = CheckedLLM(tiny, prefill_chunk=8)
    engine = llm.engine
    engine.add(engine.prepare(replace(ask([1], 200), speculate=False)))
    (job,) = llm.core.background.replace([prefill_of([5] * 41)])
    assert step_until(engine, job.done) == 50
    assert engine.has_clients


def test_jobs_that_are_no_longer_asked_for_or_whose_tenant_is_erased_are_aborted(tiny):
    llm = CheckedLLM(tiny)
    first, second = ask([1], 50), ask([2], 50)
    dropped, kept = llm.core.background.replace([first, second])
    llm.engine.step()
    assert llm.core.background.replace([second]) == [kept]
    assert dropped.result(0) is None
    llm.core.erase("default")
    assert kept.result(0) is None
    assert llm.engine.cache.block_manager.available == llm.engine.cache.block_manager.size


def test_its_pages_are_evicted_before_those_of_clients(tiny):
    llm, client = CheckedLLM(tiny, cache_tokens=128), ask([7] * 40, 2)
    llm.run(client)
    for token in range(10, 20):
        (job,) = llm.core.background.replace([prefill_of([token] * 60)])
        step_until(llm.engine, job.done)
    llm.run(client)
    assert llm.engine.scheduler.reused_tokens == 32
