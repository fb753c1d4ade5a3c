import itertools
import json
import queue
import random
from collections import Counter
from dataclasses import replace

import pytest

from conf.schema import DraftConfig
from serving.engine.loop import EngineLoop
from serving.spec_decode.cost_model import CostModel, Work
from serving.spec_decode.speculator import DraftStep
from serving.spec_decode.tuner import PLAIN, TUNERS, Arm
from tests.support.engines import CheckedLLM, Oracle, ask, drafter_of, random_head

WIDE, NARROW = Arm(("head",), 8), Arm(("head",), 4)
ARMS = [WIDE, NARROW, PLAIN]
SECONDS = {WIDE: 0.04, NARROW: 0.025, PLAIN: 0.02}


@pytest.fixture(params=TUNERS)
def tuner(request):
    return TUNERS[request.param]()


class Decoding:
    """What the cost model reads of a sequence."""

    decoding = True
    computed = 0


def play(tuner, accept, load=1, steps=3000):
    rng, chosen = random.Random(0), Counter()
    for _ in range(steps):
        arm, tokens = tuner.choose(ARMS, load, explore=True), 1
        while tokens < arm.rows and rng.random() < accept:
            tokens += 1
        tuner.observe(arm, load, tokens * load, SECONDS[arm])
        chosen[arm] += 1
    return chosen


@pytest.mark.parametrize(("accept", "best"), [(0.0, PLAIN), (0.6, NARROW), (0.99, WIDE)])
def test_the_fastest_arm_wins_not_the_one_with_most_tokens(tuner, accept, best):
    assert play(tuner, accept)[best] > 2000
    assert tuner.choose(ARMS, 1, explore=False) == best


def test_drafting_resumes_when_the_drafter_improves(tuner):
    play(tuner, 0.0)
    assert play(tuner, 0.6)[PLAIN] < 1000


def test_trying_a_useless_drafter_costs_a_hundredth(tuner):
    chosen = play(tuner, 0.0, steps=1000)
    seconds = sum(SECONDS[arm] * steps for arm, steps in chosen.items())
    assert chosen[WIDE] and 1 < seconds / (1000 * SECONDS[PLAIN]) < 1.015


def test_a_costly_arms_warm_up_does_not_keep_a_cheap_one_from_being_tried(tuner):
    for _ in range(32):
        tuner.observe(tuner.choose([WIDE], 1, explore=True), 1, 1, 100 * SECONDS[WIDE])
    assert play(tuner, 0.6, steps=200)[NARROW] > 150


def test_a_new_drafter_is_not_held_to_the_record_of_the_old(tuner):
    play(tuner, 0.99)
    tuner.forget("head")
    assert play(tuner, 0.0, steps=1000)[PLAIN] > 500


def test_each_load_has_its_own_choice_and_a_restart_keeps_them(tuner):
    restarted = type(tuner)()
    play(tuner, 0.6, load=1)
    play(tuner, 0.0, load=16)
    restarted.restore(json.loads(json.dumps(tuner.state())))
    assert [restarted.choose(ARMS, n, explore=False) for n in (1, 16, 4)] == [NARROW, PLAIN, WIDE]


def test_the_cost_model_follows_the_machine():
    costs = CostModel([1, 4, 8], [0.02, 0.02, 0.04])
    assert [costs.seconds(Work(n)) for n in (6, 16)] == pytest.approx([0.03, 0.08])
    for _ in range(1000):
        costs.observe(Work(1), 0.03)
        costs.observe(Work(4), 0.05)
    assert [costs.seconds(Work(n)) for n in (1, 4)] == pytest.approx([0.03, 0.05], rel=0.02)


def test_it_does_so_even_where_no_request_allows_learning(tiny):
    ticks = itertools.count()  # so each pass takes one second
    costs = CostModel([1, 48], [60, 60])
    llm = CheckedLLM(tiny, draft=DraftConfig(), costs=costs, clock=lambda: next(ticks))
    llm.run(ask([1, 2, 3], 100, learn=False))
    assert llm.engine.speculator.costs.seconds(Work(1)) < 50
    assert not llm.engine.speculator.tuner.state()


@pytest.mark.parametrize(("drafting", "waiting", "slowdown"), [(20, 0, 1), (2, 10, 2), (8, 10, 3)])
def test_drafting_that_outlasts_a_gpus_pass_is_not_taken_for_a_slow_pass(
    tiny, drafting, waiting, slowdown
):
    times = [drafting, drafting + waiting]
    llm = CheckedLLM(tiny, costs=CostModel([1, 8], [6, 6]), clock=lambda: times.pop(0))
    speculator, step = llm.engine.speculator, DraftStep({}, started_at=0)
    speculator.anticipate(step, drawn=None, features=None)
    speculator.time_pass(step, {Decoding(): 1}, started_at=0)
    assert step.slowdown == pytest.approx(slowdown)


def test_the_cost_model_finds_the_price_of_rows_and_of_context():
    def truth(rows, cached):
        return max(0.02, rows * 0.002) + cached * 2e-6 + rows * cached * 1e-6

    passes = []
    costs = CostModel.measure(
        lambda rows, cached: passes.append(truth(rows, cached)), 4096, clock=lambda: sum(passes)
    )
    for rows, cached in [(1, 0), (7, 3000), (100, 500)]:
        found = costs.seconds(Work(rows, cached, rows * cached))
        assert found == pytest.approx(truth(rows, cached), rel=0.01)


@pytest.mark.parametrize(("curve", "drafts"), [([1, 1, 1], True), ([1, 2, 48], False)])
def test_the_engine_buys_rows_only_where_they_are_cheap(tiny, curve, drafts):
    llm, request = CheckedLLM(tiny, draft=DraftConfig()), ask([1, 2, 3], 30)
    llm.use(Oracle({request.id: llm.plain(request).tokens}, 7))
    llm.engine.speculator.costs = CostModel([1, 2, 48], curve)
    assert bool(llm.counted(request)[1]["accepted"]) == drafts


@pytest.mark.parametrize(("queued", "drafts"), [(0, True), (15, False)])
def test_doubtful_rows_are_not_bought_while_prompts_wait(tiny, queued, drafts):
    llm = CheckedLLM(tiny, draft=DraftConfig(), prefill_chunk=8)
    engine, first = llm.engine, ask([1, 2, 3], 30)
    llm.use(Oracle({first.id: [0] * 30}, 1, decoy=True))  # probabilities of about a half
    engine.speculator.costs = CostModel([1, 8, 48], [1, 1, 6])
    engine.add(engine.prepare(first))
    engine.step()
    for _ in range(queued):
        engine.add(engine.prepare(ask([5] * 50)))
    engine.step()
    assert bool(engine.counts["drafted"]) == drafts


def test_a_failed_step_fails_its_requests_and_not_the_next_unless_all_fail(tiny):
    llm, emitted = CheckedLLM(tiny), queue.SimpleQueue()
    engine, runner = llm.engine, EngineLoop(llm.engine, lambda events: [*map(emitted.put, events)])

    def finish():
        runner.between_steps(lambda: engine.add(engine.prepare(ask([1, 2], stream=False))))
        return emitted.get(timeout=20).finish

    engine.target.forward = None
    assert finish() == "error"
    del engine.target.forward
    assert finish() == "length"
    assert engine.cache.block_manager.available == engine.cache.block_manager.size
    engine.target.forward = None
    assert [finish() for _ in range(3)] == ["error"] * 3
    runner.thread.join(5)
    assert not runner.thread.is_alive()


def test_a_proposer_that_fails_is_set_aside_and_reported_and_the_others_go_on(tiny):
    llm, request = CheckedLLM(tiny), ask([1, 2] * 9, 40)
    llm.may_fail = True
    llm.use(Oracle({}, 3), *llm.engine.speculator.proposers)  # the oracle raises KeyError
    replies, counts = llm.counted(request)
    assert replies == [llm.plain(request)]
    assert counts["drafted"]
    assert list(llm.core.status()["tuner"]["set_aside"]) == ["oracle"]


def test_a_predicted_token_beyond_the_embedding_is_ignored(tiny):
    llm, request = CheckedLLM(tiny), ask([1, 2], 8)
    expected = llm.plain(request)
    assert llm.run(replace(request, prediction=(expected.tokens[0], 5000) * 4)) == [expected]


def test_a_request_that_opts_out_does_not_keep_the_tuner_from_learning_from_others(tiny):
    llm = CheckedLLM(tiny, draft=DraftConfig())
    llm.run(ask([1, 2], 60, learn=False), ask([3, 4], 40, learn=True))
    (load,) = llm.engine.speculator.tuner.state()
    assert load == "2"


def test_a_new_drafters_warm_up_counts_in_its_statistics(tiny):
    llm = CheckedLLM(tiny, draft=DraftConfig(("head",)))
    llm.run(ask([1, 2], 3))
    llm.swap(drafter_of(tiny, random_head(tiny)))
    llm.run(ask([1, 2], 40, learn=True))
    ((arm, record),) = llm.engine.speculator.tuner.state()["1"].items()
    assert arm == "head:16" and record["steps"] > 20
