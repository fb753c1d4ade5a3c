"""Faults that other servers have shipped, where test_lossless.py has no case of their kind."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from conf.schema import DraftConfig
from serving.models.draft.drafter import BadDrafterError, DrafterSpec, DrafterWeights
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, Oracle, ask, drafter_of, random_head
from tests.support.models import ONE_VOCABULARY, save_tiny


@pytest.mark.parametrize("sizes", [(104, 101), (101, 104)])
def test_vocabularies_that_are_padded_differently(tmp_path, sizes):
    target, small = (
        open_checkpoint(str(save_tiny(tmp_path / str(size), vocab_size=size))) for size in sizes
    )
    draft = DraftConfig(("model",), tune=False, confidence=0)
    llm = CheckedLLM(target, draft=draft, drafter_spec=DrafterSpec(target, small, ONE_VOCABULARY))
    last = sizes[0] - 1
    requests = [
        ask([last, 3, last], 20, temperature=temperature, logit_bias={last: 6.0})
        for temperature in (0, 1)
    ]
    replies, counts = llm.counted(*requests)
    assert replies == [llm.plain(request) for request in requests]
    assert counts["drafted"] > 20 and last in replies[1].tokens


def test_drafting_stops_under_load_and_resumes_within_one_reply(tiny):
    llm, first = CheckedLLM(tiny, draft=DraftConfig()), ask([1, 2, 3], 200, logprobs=0)
    engine, plain, steps = llm.engine, llm.plain(first), []
    crowds = {at: [ask([i + 5], 12) for i in range(15)] for at in (5, 30)}
    scripts = {r.id: llm.plain(r).tokens for r in [first, *crowds[5], *crowds[30]]}
    llm.use(Oracle(scripts, 2))
    engine.speculator.costs = CostModel([1, 8, 16, 48], [1, 1, 2, 20])
    engine.add(engine.prepare(first))
    tokens = []
    while engine.seqs:
        for request in crowds.get(len(steps), []):
            engine.add(engine.prepare(request))
        load, before = len(engine.seqs), engine.counts["drafted"]
        gained = [t for event in engine.step() if event.id == first.id for t in event.tokens]
        assert gained, "the reply stalled"
        tokens += gained
        steps.append((load, engine.counts["drafted"] - before))
    assert tokens == plain.tokens
    assert {drafted for load, drafted in steps if load == 16} == {0}
    assert all(any(n for _, n in steps[a:b]) for a, b in ((0, 5), (17, 30), (42, None)))


def test_bad_swaps_under_a_stream_and_a_reload_of_the_same_weights_change_nothing(tiny):
    llm = CheckedLLM(tiny, draft=DraftConfig(("head",), tune=False))
    good = drafter_of(tiny, weights := random_head(tiny))
    bad = [
        drafter_of(tiny, {name: tiny.tensor(name) for name in tiny.files}),
        drafter_of(tiny, weights | {"norm.weight": torch.full((64,), torch.nan)}),
        DrafterWeights(good.weights[:-9], tiny.fingerprint),
    ]
    requests = [ask([i, 7], 60, logprobs=1, logit_bias={2: 2.0, 4: 2.0}) for i in range(10)]
    plain = [llm.plain(request) for request in requests]

    def meddle():
        if bad:
            with pytest.raises(BadDrafterError):
                llm.swap(bad.pop(), 9)

    llm.swap(good, 1)
    assert llm.run(*requests, between_steps=meddle) == plain and not bad
    before = llm.counted(*requests)
    llm.swap(good, 2)
    assert llm.counted(*requests) == before and before[1]["accepted"]
    assert [llm.plain(request) for request in requests] == plain, "the target was touched"


def test_an_exact_tie_goes_to_the_lower_id_with_drafts_and_without(tmp_path):
    for shard in save_tiny(tmp_path).glob("*.safetensors"):
        if "lm_head.weight" in (tensors := {k: t.clone() for k, t in load_file(shard).items()}):
            tensors["lm_head.weight"][71] = tensors["lm_head.weight"][6]
            save_file(tensors, shard)
    llm = CheckedLLM(open_checkpoint(str(tmp_path)))
    request = ask([1, 2], 12, logit_bias={6: 64.0, 71: 64.0})
    assert llm.plain(request).tokens == [6] * 12
    for token, accepted in ((71, 0), (6, 8)):
        llm.use(Oracle({request.id: [token] * 12}, 3))
        (reply,), counts = llm.counted(request)
        assert (reply.tokens, counts["accepted"]) == ([6] * 12, accepted) and counts["drafted"]
