"""What replicas decide and share, without Ray. tests/e2e/test_cluster.py runs them."""

import pickle
from collections import Counter
from dataclasses import replace

import pytest

from conf.schema import DraftConfig
from serving.engine import core
from serving.engine.replicas.delta import ReplicaDelta
from serving.engine.replicas.prefix_routing import PrefixAwareRouter
from serving.engine.replicas.totals import ReplicaTotals
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.calibration import average_states
from tests.support.engines import CheckedLLM, ask
from training.release.canary import CANARY_TOKENS
from training.release.rollout import Rollout


def test_a_conversation_stays_with_its_replica_until_that_is_much_the_busier():
    router = PrefixAwareRouter()
    router.record(ask(range(200)), "a")
    next_turn = ask([*range(200), 7, 7, 7])
    assert router.rank(next_turn, {"b": 0, "a": 1}) == ["a", "b"]
    assert router.rank(next_turn, {"b": 0, "a": 2}) == ["b", "a"]
    assert router.rank(next_turn, {"b": 20, "a": 24}) == ["a", "b"]

    misses = [
        ask(range(1, 200)),
        replace(next_turn, tenant="t"),
        replace(next_turn, cache_salt="s"),
    ]
    for request in misses:
        assert router.rank(request, {"a": 0, "b": 0}) == ["b", "a"]

    router.keep_only({"b"})
    assert router.rank(next_turn, {"b": 0, "a": 1}) == ["b", "a"]


def test_one_system_prompt_does_not_draw_all_the_load():
    router = PrefixAwareRouter()
    loads = Counter(a=0, b=0, c=0)
    for last_token in range(30):
        request = ask([*range(400), last_token])
        best = router.rank(request, loads)[0]
        router.record(request, best)
        loads[best] += 1
    assert max(loads.values()) - min(loads.values()) <= 1


def test_a_replica_drafts_from_anothers_replies_and_takes_over_its_tuners_record(tiny):
    sender = CheckedLLM(tiny, draft=DraftConfig(("history",)))
    receiver = CheckedLLM(tiny, draft=DraftConfig(("history",)))
    senders_tuner = sender.engine.speculator.tuner
    receivers_tuner = receiver.engine.speculator.tuner
    request = ask([3, 1, 4], 48, learn=True, temperature=1)
    expected = sender.run(request)

    traces = [trace for trace, _, _ in sender.traces]
    receiver.core.apply_delta(ReplicaDelta(traces, senders_tuner.take_delta()))
    assert receivers_tuner.state()["1"].keys() == senders_tuner.state()["1"].keys() >= {"plain"}
    assert not senders_tuner.take_delta(), "a delta is taken once"
    assert not receivers_tuner.take_delta(), "and is not passed on"

    receiver.engine.speculator.config = DraftConfig(("history",), tune=False)
    replies, counts = receiver.counted(replace(request, learn=False))
    assert replies == expected
    assert counts["tokens"] > 3 * counts["passes"]


def test_a_replica_takes_in_anothers_token_table_and_calibration(tiny, monkeypatch):
    monkeypatch.setattr(core, "CALIBRATION_PASSES", 20)
    draft = DraftConfig(("table",), tune=False)
    sender, receiver = CheckedLLM(tiny, draft=draft), CheckedLLM(tiny, draft=draft)
    for llm in (sender, receiver):
        llm.core.table.keep_unshared()
    request = ask([3, 1, 4], 48, learn=True, temperature=1)
    sender.run(request, replace(request, id="again"))
    receiver.core.apply_delta(pickle.loads(pickle.dumps(sender.core.take_delta([]))))
    for part in ("table", "mixer"):
        assert receiver.core.state()[part] == approx_state(sender.core.state()[part])
    for llm in (sender, receiver):
        delta = llm.core.take_delta([])
        assert not delta.trees and not delta.calibration, "taken once, and not passed on"

    sender.run(request)
    sender.core.erase("default")
    assert not sender.core.take_delta([]).trees


def approx_state(state):
    assert state
    return state if isinstance(state, dict) else [pytest.approx(entry) for entry in state]


def test_calibrations_are_averaged_by_their_evidence():
    own, other = [["a", "b", 1, 2.0, 3.0], ["a", "b", 2, 5.0, 1.0]], [["a", "b", 1, 6.0, 1.0]]
    assert average_states(own, other) == [["a", "b", 1, 3.0, 3.0]]


def test_totals_outlast_a_replica(tiny):
    llm = CheckedLLM(tiny)
    llm.run(ask([1, 2] * 4, 8))
    status = llm.core.status()
    totals = ReplicaTotals()
    assert totals.combine([]) is None

    both = totals.combine([status, status])
    assert both["engine"]["generated_tokens"] == 16
    assert both["speculation"]["drafted_by_source"]
    for source, count in status["speculation"]["drafted_by_source"].items():
        assert both["speculation"]["drafted_by_source"][source] == 2 * count

    totals.retire(status)
    assert totals.combine([status]) == both
    totals.retire(status)
    none_left = totals.combine([])
    assert none_left["speculation"] == both["speculation"]
    assert none_left["engine"]["generated_tokens"] == 16


def test_only_a_new_drafter_goes_on_trial():
    rollout = Rollout(seconds=300)

    def versions():
        """Return the versions for the canary and for the other replicas."""
        drafters = [rollout.drafter_for(True), rollout.drafter_for(False)]
        return [drafter.version if drafter else None for drafter in drafters]

    def serve(version, pinned=False):
        rollout.serve(DrafterWeights(b"", "", version, pinned=pinned) if version else None)
        return versions()

    assert serve(3) == [3, 3], "the active version at start-up"
    assert serve(4) == [4, 3]
    assert serve(4) == [4, 3], "a restarted trainer sends it again"
    rollout.review(3, CANARY_TOKENS)
    rollout.review(4, CANARY_TOKENS - 1)
    assert versions() == [4, 3]
    assert serve(3) == [3, 3], "a rollback"
    assert serve(5) == [5, 3]
    assert serve(6) == [6, 5]
    rollout.review(6, CANARY_TOKENS)
    assert versions() == [6, 6]
    assert serve(None) == [None, None]
    assert serve(5) == [5, 5]
    assert serve(7, pinned=True) == [7, 7], "though it is newer than any before"
    assert serve(8) == [8, 7]
    assert serve(8, pinned=True) == [8, 8]
