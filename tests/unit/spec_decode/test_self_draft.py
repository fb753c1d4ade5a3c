"""The target's 4-bit copy as a proposer. It writes to the target's KV cache."""

from dataclasses import replace

import pytest

from conf.schema import Config, DraftConfig
from pipeline.launch.model import open_model
from serving.models import footprint
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.sibling.finding import can_self_draft
from serving.models.loader.loading import open_checkpoint
from serving.models.loader.lora import open_lora
from tests.support.adapters import save_adapter
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head
from tests.support.families import FAMILIES
from tests.support.models import DEFAULT, ONE_VOCABULARY, SMALL, save_tiny
from tests.support.ranks import sharded, threaded_ranks


def with_copy(target, **settings):
    return CheckedLLM(target, drafter_spec=DrafterSpec(target, self_drafts=True), **settings)


def check_it_drafts_and_changes_no_logit(llm, lora=""):
    requests = [
        replace(ask([*range(3, 40), seed], 40, logprobs=2, temperature=seed / 4), lora=lora)
        for seed in range(3)
    ]
    expected = [llm.plain(request) for request in requests]
    for _ in range(2):  # the second time, they share cached pages
        assert llm.run(*requests) == expected
    stats = llm.engine.stats
    assert stats.accepted_by_source["self"] > 0.15 * stats.counts["tokens"]


@pytest.mark.parametrize("name", [name for name in FAMILIES if "qwen3.5" not in name])
def test_it_drafts_for_each_family_without_recurrent_layers(tmp_path, name):
    target = open_checkpoint(str(save_tiny(tmp_path, **FAMILIES[name])))
    check_it_drafts_and_changes_no_logit(with_copy(target, max_requests=3))


def test_it_drafts_on_two_ranks(tiny):
    with threaded_ranks(2) as (first, _):
        check_it_drafts_and_changes_no_logit(with_copy(tiny, on=sharded(tiny, first)))


def test_it_drafts_with_the_requests_lora_adapter(tiny, tmp_path):
    save_adapter(tiny.folder, tmp_path, r=8, lora_alpha=64, target_modules="all-linear")
    lora = open_lora(str(tmp_path), tiny.spec)
    check_it_drafts_and_changes_no_logit(with_copy(replace(tiny, loras=(lora,))), lora.fingerprint)


def test_a_head_drafts_beside_it_and_runs_once_for_each_depth(tiny):
    llm = with_copy(tiny)
    llm.swap(drafter_of(tiny, random_head(tiny)))
    check_it_drafts_and_changes_no_logit(llm)
    llm = with_copy(tiny, draft=DraftConfig(tune=False, head_depth=1))
    llm.swap(drafter_of(tiny, random_head(tiny)))
    _, counts = llm.counted(ask([1, 2, 3], 40))
    assert 0 < llm.core.trained.passes <= counts["passes"]


def test_beside_a_sibling_it_is_an_arm_of_its_own_and_the_first_once_a_head_is_served(tiny):
    spec = DrafterSpec(tiny, tokenizers=ONE_VOCABULARY, sibling=tiny, self_drafts=True)
    llm = CheckedLLM(tiny, drafter_spec=spec, draft=DraftConfig())

    def arms():
        return [arm.name.removeprefix("request+history") for arm in llm.engine.speculator._arms()]

    assert arms() == ["+table+sibling:16", "+table+self:16", "+table:16", ":16", "plain"]
    requests = [ask([1, 2, seed], 100, learn=True, logprobs=1) for seed in range(12)]
    assert [llm.run(request)[0] for request in requests] == [*map(llm.plain, requests)]
    assert {"sibling", "self"} <= llm.engine.stats.accepted_by_source.keys()
    llm.swap(drafter_of(tiny, random_head(tiny)))
    assert arms()[:2] == ["+table+head+self:16", "+table+head:16"]


def test_a_far_smaller_sibling_leaves_it_out(tiny, smol):
    default = open_checkpoint(DEFAULT)
    assert can_self_draft(default, smol, int8=False)
    assert not can_self_draft(default, tiny, int8=False)


def test_it_is_left_out_where_memory_is_short(tiny, monkeypatch):
    assert with_copy(tiny).core.staged[0].ready
    monkeypatch.setattr(footprint, "_available_memory", lambda: 10_000)
    assert with_copy(tiny).core.staged == []


@pytest.mark.parametrize(
    ("settings", "draft", "expected"),
    [
        ({}, {"sibling": "none"}, True),
        ({}, {}, True),
        ({}, {"sibling": "none", "self_draft": False}, False),
        ({}, {"sources": ("head",)}, False),
        ({"weights": "int8"}, {"sibling": "none"}, False),
        ({"weights": "int4"}, {}, False),
        ({"model": SMALL}, {}, False),
    ],
)
def test_the_default_method_uses_it_for_a_16_bit_model(smol, settings, draft, expected):
    config = Config(**{"model": DEFAULT} | settings, draft=DraftConfig(**draft))
    assert open_model(config).drafter_spec.self_drafts == expected
