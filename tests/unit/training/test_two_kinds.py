"""A sibling and a head in one registry: which is served, and what is exported."""

import json
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM

from conf.errors import UserError
from conf.schema import Config, TrainConfig
from datastore.registry.model_registry import Registry
from pipeline.commands.drafters import _chosen_version
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.loading import open_checkpoint
from tests.support.engines import CheckedLLM
from tests.support.models import ONE_VOCABULARY, save_tiny
from tests.support.trainers import LocalEngine, caught_up, running_trainer, store_traces
from tests.support.training import distil, replay_of, traffic
from training.evaluation import count_accepted
from training.export.folder import export
from training.recipes.base import build_recipe
from training.release.deployment import DeploymentManager

CONFIG = TrainConfig(min_traces=8, epochs=6, learning_rate=5e-3, vocabulary=96, unroll=2)


def spec_with(target, sibling):
    return DrafterSpec(target, tokenizers=ONE_VOCABULARY, sibling=sibling)


def promote(manager, kind, weights, **options):
    run = manager._registry.start_run("test", {})
    return manager.promote(
        weights,
        kind=kind,
        parent=manager.best_of(kind),
        champion=manager.active,
        run=run,
        step=0,
        tags={},
        tenants=["default"],
        **options,
    )


def test_its_evaluator_counts_what_the_verifier_accepts(tiny):
    llm = CheckedLLM(tiny)
    llm.run(*traffic(8, 0, learn=True, temperature=0.7))
    evaluate = build_recipe(spec_with(tiny, tiny).kinds[0], CONFIG).evaluator(None)

    def rate(examples):
        accepted = sum(count_accepted(evaluate(each, 1)) for each in examples)
        return accepted / sum(each.size for each in examples)

    examples = list(replay_of(llm, 1)[0].held_out_examples(features=False))
    other_noise = [replace(each, trace=replace(each.trace, seed=99)) for each in examples]
    assert rate(examples) > 0.45 > 0.3 > rate(other_noise)


@pytest.mark.long
def test_a_poor_sibling_is_distilled_and_is_then_accepted_more(tiny, traced, address, tmp_path):
    stranger = open_checkpoint(str(save_tiny(tmp_path / "stranger", seed=1)))
    drafter_spec = spec_with(tiny, stranger)
    llm = CheckedLLM(tiny, drafter_spec=drafter_spec)
    engine = LocalEngine(llm, draft_costs={"sibling": 0.01, "head": 5})
    requests = traffic(20, 1)
    untrained = llm.counted(*requests)[1]["passes"]
    store_traces(address, traced.traces)
    with running_trainer(drafter_spec, address, replace(CONFIG, epochs=12), engine) as trainer:
        status = caught_up(trainer)
    assert {each["kind"] for each in status["candidates"] if each["version"]} == {"sibling"}
    replies, counts = llm.counted(*requests)
    assert replies == [llm.plain(request) for request in requests]
    assert counts["passes"] < 0.9 * untrained
    head = Registry(None, address.home, tiny.fingerprint).newest(tiny.fingerprint)
    assert "reserve" in head.tags, "a head is trained too, though it is not served"


@pytest.mark.long
@pytest.mark.parametrize(("cost", "served"), [(0.01, "sibling"), (5, "head")])
def test_a_home_keeps_its_head_until_the_sibling_proves_faster(
    tiny, traced, trained_head, address, cost, served
):
    registry = Registry(None, address.home, tiny.fingerprint)
    promote(DeploymentManager(registry, DrafterSpec(tiny), print), DrafterSpec(tiny), trained_head)
    llm = CheckedLLM(tiny, drafter_spec=spec_with(tiny, tiny))
    engine = LocalEngine(llm, draft_costs={"sibling": cost, "head": 0.2})
    config = replace(CONFIG, epochs=1, learning_rate=1e-5)
    with running_trainer(spec_with(tiny, tiny), address, config, engine) as trainer:
        assert (llm.core.trained.name, llm.core.trained.version) == ("head", 1)
        store_traces(address, traced.traces[:120])
        caught_up(trainer)
    assert llm.core.trained.name == served
    assert registry.serving().number == llm.core.trained.version


@pytest.mark.long
@pytest.mark.parametrize("for_export", [False, True])
def test_catching_up_for_an_export_trains_the_slower_kind_in_full(
    tiny, traced, address, monkeypatch, for_export
):
    monkeypatch.setattr("training.trainer.CHALLENGER_SHARE", 0)
    drafter_spec = spec_with(tiny, tiny)
    llm = CheckedLLM(tiny, drafter_spec=drafter_spec)
    engine = LocalEngine(llm, draft_costs={"sibling": 0.01, "head": 5})
    store_traces(address, traced.traces[:120])
    with running_trainer(drafter_spec, address, CONFIG, engine, for_export=for_export) as trainer:
        caught_up(trainer)
        _, head = trainer._learners
        assert head.budget.has_work(catching_up=True) != for_export


@pytest.fixture
def two_kinds(tiny, replay, trained_head, address):
    """A registry with a sibling as version 1, a head in reserve as 2, and the champion, 3."""
    registry = Registry(None, address.home, tiny.fingerprint)
    drafter_spec = spec_with(tiny, tiny)
    manager = DeploymentManager(registry, drafter_spec, lambda drafter: None, keep=1)
    sibling, head = drafter_spec.kinds
    weights = distil(build_recipe(sibling, CONFIG), replay, 1)
    promote(manager, sibling, weights)
    promote(manager, head, trained_head, as_reserve=True)
    promote(manager, sibling, weights)
    return registry


def test_a_reserve_is_kept_but_no_rollback_goes_to_it(two_kinds):
    assert [version.number for version in two_kinds.versions()] == [1, 2, 3]
    assert two_kinds.previous_version(3) == 1


def test_without_the_sibling_the_newest_head_stands_in_and_nothing_is_rejected(tiny, two_kinds):
    served = []
    manager = DeploymentManager(two_kinds, DrafterSpec(tiny), served.append)
    manager.sync()
    manager.sync()
    assert [drafter.version for drafter in served] == [2]
    assert two_kinds.aliases() == {"champion": 3}
    assert not any("rejected" in version.tags for version in two_kinds.versions())


def test_an_export_is_a_head_unless_the_sibling_is_named(tiny, two_kinds, tmp_path):
    for name, version in [("head", None), ("sibling", 3)]:
        chosen = _chosen_version(two_kinds, Config(version=version), prefer_head=True)
        export(spec_with(tiny, tiny), two_kinds, chosen, tmp_path / name)
    config = json.loads((tmp_path / "head" / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert len({file.stat().st_mode for file in (tmp_path / "head").iterdir()}) == 1
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "sibling", output_loading_info=True
    )
    assert not any(report.values())
    assert model.lm_head.out_features == tiny.spec.vocab_size
    with pytest.raises(UserError, match=r"needs the draft\.sibling"):
        export(DrafterSpec(tiny), two_kinds, two_kinds.version(3), tmp_path / "none")
