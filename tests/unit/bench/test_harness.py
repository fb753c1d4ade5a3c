"""Contestants take fair turns, and a changed text is noticed."""

from collections import Counter

import pytest

from conf.errors import UserError
from conf.schema import DraftConfig
from pipeline.bench.harness import EngineRun, TextMatch, interleave, keeps_text, race, run_alone
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, Oracle, ask


def test_every_contestant_has_one_turn_a_round_and_none_is_always_first():
    rounds = list(interleave("abc", range(300)))
    assert [workload for workload, _ in rounds] == list(range(300))
    assert all(sorted(order) == ["a", "b", "c"] for _, order in rounds)
    firsts = Counter(order[0] for _, order in rounds)
    assert all(70 < firsts[name] < 130 for name in "abc")


def test_a_race_keeps_a_fast_engine_level_with_a_slow_one(tiny):
    requests = [ask([1, 2, 3], 21), ask([4, 5], 21)]
    plain_llm = CheckedLLM(tiny, draft=DraftConfig(()))
    replies = [plain_llm.plain(request).tokens for request in requests]
    fast_llm = CheckedLLM(tiny)
    fast_llm.use(Oracle({r.id: reply for r, reply in zip(requests, replies, strict=True)}, depth=3))
    leads = []

    class WatchedRun(EngineRun):
        def step(self):
            super().step()
            leads.append(fast.generated_tokens - plain.generated_tokens)

    plain, fast = WatchedRun(plain_llm, requests), WatchedRun(fast_llm, requests)
    race(plain, fast)
    assert min(leads) >= -1
    assert max(leads) <= 4
    assert plain.replies == fast.replies == replies
    assert plain.counts == (40, 40, 0), "what the engine did before the run is left out"
    assert fast.counts.tokens_per_pass == fast.counts.rows_per_pass == 4


def test_decoding_time_leaves_out_prefill(tiny):
    one_second_a_pass = CostModel([1, 99], [1.0, 1.0])
    llm = CheckedLLM(tiny, draft=DraftConfig(()), costs=one_second_a_pass)
    run = run_alone(llm, [ask([1, 2, 3], 5), ask([4, 5], 5)])
    assert run.seconds == pytest.approx(10)
    assert run.decoding == pytest.approx((8, 8))


def test_a_run_holds_to_its_number_of_clients(tiny):
    llm = CheckedLLM(tiny)
    run = EngineRun(llm, [ask([token], 3 + token) for token in range(5)], clients=2)
    running = set()
    while not run.done:
        run.step()
        running.add(len(llm.engine.seqs))
    assert max(running) == 2
    assert [len(reply) for reply in run.replies] == [3, 4, 5, 6, 7]


def test_one_changed_reply_fails_the_check():
    TextMatch.of(["a", "b"], ["a", "b"]).require_all("sound")
    match = TextMatch.of(["a", "b"], ["a", "c"])
    assert match == (1, 2)
    with pytest.raises(UserError, match="'faulty' differed from plain decoding's"):
        match.require_all("faulty")


def test_only_rejection_sampling_at_a_temperature_may_change_the_text():
    rejection = DraftConfig(verifier="rejection", policy="sampled", tune=False)
    assert keeps_text(DraftConfig(), 0.7)
    assert keeps_text(rejection, 0)
    assert not keeps_text(rejection, 0.7)
