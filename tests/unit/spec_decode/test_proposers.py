import json
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from conf.schema import DraftConfig
from serving.core.tree import Tree
from serving.models.draft.drafter import BadDrafterError, DrafterWeights
from serving.spec_decode.calibration import ProposalCalibrator
from serving.spec_decode.policy import cut
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.suffix import History
from serving.spec_decode.proposers.suffix_index import SuffixIndex
from serving.spec_decode.proposers.token_table import TokenTable
from tests.support.engines import (
    CheckedLLM,
    Oracle,
    ask,
    drafter_of,
    random_head,
    sequence_of,
)

PROMPT = list(range(3, 43))


def test_the_index_counts_what_a_scan_would():
    text = random.Random(0).choices(range(3), k=600)
    index = SuffixIndex()
    index.extend(text)
    for end in range(40, 600, 7):
        matches = list(index.matches(tuple(text[end - 32 : end])))
        assert matches[-1][0] == 32
        for length, counts in matches:
            suffix = text[end - length : end]
            assert counts == Counter(
                text[i] for i in range(length, 600) if text[i - length : i] == suffix
            )


def test_history_is_bounded_and_keeps_the_newest():
    history = History(200)
    for i in range(100):
        history.add([i], [i] * 19)
        assert sum(len(index) for index in history.indexes) <= 200
    assert [reply[:2] for reply in history.replies()[-5:]] == [
        ([i], [i] * 19) for i in range(95, 100)
    ]


def test_past_replies_are_drafted_only_with_consent_and_for_their_tenant(tiny):
    llm = CheckedLLM(tiny, draft=DraftConfig(("history",), tune=False))
    blank = llm.core.state()
    llm.run(ask(PROMPT, 40, learn=False))
    assert (llm.core.state(), llm.traces) == (blank, [])
    llm.run(ask(PROMPT, 40, learn=True))
    assert llm.counted(ask(PROMPT, 40))[1]["accepted"] > 28
    reused = llm.engine.scheduler.reused_tokens
    assert llm.counted(ask(PROMPT, 40, tenant="other"))[1]["drafted"] == 0
    assert llm.engine.scheduler.reused_tokens == reused

    restarted = CheckedLLM(tiny, draft=DraftConfig(("history",), tune=False))
    restarted.core.restore(json.loads(json.dumps(llm.core.state())))
    assert restarted.core.state() == llm.core.state()
    assert restarted.counted(ask(PROMPT, 40))[1]["accepted"] > 28


def test_the_table_keeps_mean_probabilities_and_backs_off():
    table = TokenTable(100)
    table.add((1, 2, 3), {7: 0.8, 8: 0.2})
    table.add((1, 2, 3), {8: 1.0})
    table.add((9, 9, 3), {5: 1.0})
    exact, shorter = Proposal(*table.lookup((0, 1, 2, 3))), Proposal(*table.lookup((4, 4, 3)))
    assert exact.probs[8] / exact.probs[7] == pytest.approx(1.5, rel=0.01)
    assert 5 not in exact.probs and shorter.probs.keys() == {5, 7, 8}
    assert exact.grade > shorter.grade
    assert table.lookup((4,)) == ({}, 0)
    for token in range(10, 1000):
        table.add((token,) * 3, {1: 1.0})
        table.add((1, 2, 3), {8: 1.0})
        assert len(table) <= 100
    assert Proposal(*table.lookup((1, 2, 3))).probs[8] > 0.9


def test_stored_probabilities_draft_a_sample_never_seen_before(tiny):
    """The table knows the distribution and the noise is known, where the index has only draws."""

    def accepted(source):
        draft = DraftConfig((source,), max_rows=2, tune=False)
        llm, restarted = CheckedLLM(tiny, draft=draft), CheckedLLM(tiny, draft=draft)
        llm.run(*(ask([5, 9], 4, temperature=1, top_k=6, seed=s, learn=True) for s in range(150)))
        restarted.core.restore(json.loads(json.dumps(llm.core.state())))
        unseen = [ask([5, 9], 3, temperature=1, top_k=6, seed=-s) for s in range(1, 100)]
        assert not restarted.counted(ask([5, 9], tenant="other"))[1]["drafted"]
        return restarted.counted(*unseen)[1]["accepted"]

    assert accepted("table") > max(75, 1.15 * accepted("history"))


def test_the_calibrator_learns_whom_to_trust():
    calibrator, rng = ProposalCalibrator(), random.Random(0)
    node = Tree(sequence_of(ask(PROMPT))).root
    proposals = {"boastful": Proposal({1: 0.9}), "modest": Proposal({2: 0.3})}
    for _ in range(3000):
        calibrator.observe(calibrator.score(node, proposals), rng.choices([1, 2, 3], [1, 7, 2])[0])
    probs = {candidate.token: candidate.prob for candidate in calibrator.score(node, proposals)}
    assert probs == pytest.approx({1: 0.1, 2: 0.7}, abs=0.06)


@pytest.mark.parametrize(("row_seconds", "kept"), [(0.0, [3, 2]), (0.15, [3, 1]), (0.6, [1, 1])])
def test_rows_go_to_the_best_nodes_of_the_batch_while_they_pay(row_seconds, kept):
    sure, unsure = (Tree(sequence_of(ask(PROMPT))) for _ in range(2))
    first = sure.root.child(1, 0.9, "")
    best = {sure: [first, first.child(2, 0.9, "")], unsure: [unsure.root.child(3, 0.2, "")]}
    cut(best, 2, lambda drafted, _: 1 + drafted * row_seconds)
    assert [len(sure.rows), len(unsure.rows)] == kept


def head_proposals(llm, request):
    seen, propose = [], llm.core.trained.propose

    def recording(nodes):
        seen.append(propose(nodes))
        return seen[-1]

    llm.core.trained.propose = recording
    llm.run(request)
    del llm.core.trained.propose
    assert any(seen)
    return seen


def test_a_prefix_hit_drafts_and_traces_as_a_miss_does(tiny):
    draft = DraftConfig(("head",), tune=False)
    llm, fresh = CheckedLLM(tiny, draft=draft), CheckedLLM(tiny, draft=draft)
    for version in (1, 2):  # the second must not draft from the first's cached rows
        for each in (llm, fresh):
            each.swap(drafter_of(tiny, random_head(tiny, version)), version)
        llm.run(ask([*PROMPT[:32], 99, 98], 5))
        reused = llm.engine.scheduler.reused_tokens
        miss = head_proposals(fresh, replace(ask(PROMPT), cache_salt=str(version)))
        assert head_proposals(llm, ask(PROMPT)) == miss
        assert llm.engine.scheduler.reused_tokens == reused + 32
    llm.run(ask(PROMPT, learn=True))
    fresh.run(ask(PROMPT, learn=True))
    assert torch.equal(llm.traces[0][2], fresh.traces[0][2])


def test_a_bad_drafter_is_refused_whole(tiny):
    good = random_head(tiny)
    bad = {
        "damaged": DrafterWeights(drafter_of(tiny, good).weights[:-9], tiny.fingerprint),
        "trained for model other": DrafterWeights.of(good, "other"),
        "format 2": replace(drafter_of(tiny, good), format=2),
        "is (missing|unknown)": drafter_of(tiny, {name: tiny.tensor(name) for name in tiny.files}),
        "fc.weight has shape": drafter_of(tiny, good | {"fc.weight": torch.zeros(64, 64)}),
        "not finite": drafter_of(tiny, good | {"norm.weight": torch.full((64,), torch.nan)}),
        "outside the target's": drafter_of(tiny, good | {"d2t": good["d2t"] + 60}),
    }
    llm = CheckedLLM(tiny, draft=DraftConfig(("head",), tune=False))
    llm.swap(drafter_of(tiny, good), 7)
    before = head_proposals(llm, ask(PROMPT))
    for reason, drafter in bad.items():
        with pytest.raises(BadDrafterError, match=reason):
            llm.swap(drafter, 8)
    assert llm.core.trained.version == 7
    assert head_proposals(llm, ask(PROMPT)) == before


def test_no_reply_outlives_the_retention_time_and_recent_ones_stay():
    history = History(10**6, lifetime=100)
    for now in range(1, 500, 7):
        history.add([1], [now], now)
        history.expire(now - 100)
        held = [when for *_, when in history.replies()]
        assert now - 100 <= min(held) <= max(now - 45, 1)
    history.expire(999)
    assert history.replies() == []


def test_an_erased_tenant_leaves_no_state_and_its_open_requests_add_none(tiny):
    llm, erased = CheckedLLM(tiny), []
    llm.run(*(ask(PROMPT, 20, learn=True, tenant=name) for name in ("gone", "kept")))
    open_ = ask(PROMPT, 20, learn=True, tenant="gone")
    llm.run(open_, between_steps=lambda: erased or erased.append(llm.core.erase("gone")))
    state = llm.core.state()
    assert ([*state["history"]], [*state["table"]], len(llm.traces)) == (["kept"], ["kept"], 2)
    reused = llm.engine.scheduler.reused_tokens
    llm.run(open_)
    assert llm.engine.scheduler.reused_tokens == reused


@pytest.mark.parametrize(("decoy", "deepest"), [(False, 0), (True, 1)])
def test_the_head_runs_deeper_only_where_cheaper_proposers_are_unsure(tiny, decoy, deepest):
    llm, request, depths = CheckedLLM(tiny), ask(PROMPT, 4), set()
    llm.swap(drafter_of(tiny, random_head(tiny)))
    head, propose = llm.core.trained, llm.core.trained.propose

    def note(nodes):
        depths.update(n.depth for n, found in zip(nodes, propose(nodes), strict=True) if found)
        return [None] * len(nodes)

    head.propose = note
    llm.use(Oracle({request.id: llm.plain(request).tokens}, 4, decoy=decoy), head)
    llm.run(request)
    assert max(depths) == deepest
