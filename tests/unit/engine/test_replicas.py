"""What replicas decide and share, without Ray. tests/e2e/test_cluster.py runs them."""

from collections import Counter
from dataclasses import replace

from conf.schema import DraftConfig
from serving.engine.prefix_routing import PrefixAwareRouter
from serving.engine.replica_delta import ReplicaDelta, combine, counters
from serving.models.draft.drafter import DrafterWeights
from tests.support.engines import CheckedLLM, ask
from training.release.canary import CANARY_TOKENS
from training.release.rollout import Rollout


def test_a_conversation_stays_with_its_replica_until_that_is_much_the_busier():
    routes, first = PrefixAwareRouter(), ask(range(200))
    routes.note(first, "a")
    later = ask([*range(200), 7, 7, 7])
    assert routes.rank(later, {"b": 0, "a": 1}) == ["a", "b"]
    assert routes.rank(later, {"b": 0, "a": 2}) == ["b", "a"]
    assert routes.rank(later, {"b": 20, "a": 24}) == ["a", "b"]
    for other in (ask(range(1, 200)), replace(later, tenant="t"), replace(later, cache_salt="s")):
        assert routes.rank(other, {"a": 0, "b": 0}) == ["b", "a"]
    routes.keep_only({"b"})
    assert routes.rank(later, {"b": 0, "a": 1}) == ["b", "a"]


def test_one_system_prompt_does_not_draw_all_the_load():
    routes, loads = PrefixAwareRouter(), Counter(a=0, b=0, c=0)
    for number in range(30):
        request = ask([*range(400), number])
        routes.note(request, best := routes.rank(request, loads)[0])
        loads[best] += 1
    assert max(loads.values()) - min(loads.values()) <= 1


def test_a_replica_drafts_from_anothers_replies_and_takes_over_its_tuners_record(tiny):
    one, other = (CheckedLLM(tiny, draft=DraftConfig(("history",))) for _ in range(2))
    request = ask([3, 1, 4], 48, learn=True, temperature=1)
    replies, tuner = one.run(request), one.engine.speculator.tuner
    other.core.apply_delta(ReplicaDelta([trace for trace, _, _ in one.traces], tuner.take_delta()))
    heard = other.engine.speculator.tuner
    assert heard.state()["1"].keys() == tuner.state()["1"].keys() >= {"plain"}
    assert not tuner.take_delta() and not heard.take_delta(), "news is told once, and not passed on"
    other.engine.speculator.config = DraftConfig(("history",), tune=False)
    found, counts = other.counted(replace(request, learn=False))
    assert found == replies and counts["tokens"] > 3 * counts["passes"]


def test_totals_outlast_a_replica(tiny):
    (llm := CheckedLLM(tiny)).run(ask([1, 2], 8))
    status = llm.core.status()
    both, one = combine([status] * 2, {}, status), combine([status], counters(status), status)
    assert counters(both) == counters(one) and both["engine"]["generated_tokens"] == 16


def test_only_a_new_drafter_goes_on_trial():
    rollout = Rollout(seconds=300)

    def serving(version=...):
        if version is not ...:
            rollout.serve(version and DrafterWeights(b"", "", version))
        return [each and each.version for each in map(rollout.drafter_for, (True, False))]

    assert serving(3) == [3, 3], "the champion at start-up"
    assert serving(4) == serving(4) == [4, 3]
    rollout.review(3, CANARY_TOKENS), rollout.review(4, CANARY_TOKENS - 1)
    assert serving() == [4, 3]
    assert serving(3) == [3, 3], "a rollback"
    assert (serving(5), serving(6)) == ([5, 3], [6, 5])
    rollout.review(6, CANARY_TOKENS)
    assert (serving(), serving(None), serving(5)) == ([6, 6], [None, None], [5, 5])
