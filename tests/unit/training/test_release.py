"""Promotion and rollback, between a real engine, a real store and a real registry."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from conf.errors import UserError
from conf.schema import Config, DraftConfig, StoreConfig
from datastore.registry.model_registry import RESERVE, Registry
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.learning.exporter import Exporter
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, drafter_of, random_head
from tests.support.training import eagle3_recipe, traffic, with_empty_registry
from training.release.canary import CanaryMonitor
from training.release.deployment import DeploymentManager
from training.release.erasure import erase_tenants


class Deployment:
    """An engine and a registry, with the parts of the trainer that are between them."""

    def __init__(self, checkpoint, home):
        self.home = home
        self.llm = CheckedLLM(
            checkpoint, draft=DraftConfig(("head",), max_rows=4), costs=CostModel([1, 99], [1, 1])
        )
        self.versions_served = []
        self.registry = Registry(None, home, checkpoint.fingerprint)
        self.run = self.registry.start_run("head", {})
        self.store = TraceStore(StoreAddress(home, None, checkpoint.fingerprint, StoreConfig()))
        self.restart()

    def restart(self):
        recipe = eagle3_recipe(self.llm.checkpoint)
        self.manager = DeploymentManager(self.registry, self.llm.drafter_spec, self.serve)
        self.canary = CanaryMonitor(self.manager, [recipe], self.store, self.drafter_status)

    def serve(self, drafter):
        self.versions_served.append(drafter.version if drafter else None)
        self.last_served = drafter
        if drafter:
            self.llm.swap(drafter, drafter.version)
        else:
            self.llm.core.swap(None, None)

    def drafter_status(self):
        return self.llm.core.status()["drafter"]

    def promote(self, weights, parent=None, tenants=("default",)):
        return self.manager.promote(
            weights,
            parent=parent or self.manager.active,
            run=self.run,
            step=len(self.registry.versions()),
            tags={},
            tenants=tenants,
        )

    def force(self, drafter, alias="champion"):
        """Give a drafter an alias without the gate, as someone might in MLflow."""
        step = len(self.registry.versions())
        tags = {"format": 1, "target": drafter.target}
        version = self.registry.register(self.run, step, drafter.weights, tags)
        self.registry.set_alias(alias, version.number)
        return version

    def play(self, requests):
        """Serve requests one at a time, with a check by the canary monitor after each."""
        self.canary.check()
        for request in requests:
            assert self.llm.run(replace(request, learn=True)) == [self.llm.plain(request)]
            self.store.add(*self.llm.traces.pop())
            self.canary.check()


@pytest.fixture
def deployment(tiny, trained_head, tmp_path):
    """With the trained head as version 1."""
    deployment = Deployment(tiny, with_empty_registry(tmp_path / "home"))
    deployment.promote(trained_head)
    deployment.canary.check()
    return deployment


def test_a_harmful_head_forced_past_the_gate_is_rolled_back_within_50_requests(tiny, deployment):
    deployment.play(traffic(10, 5))
    deployment.force(drafter_of(tiny, random_head(tiny)))
    deployment.play(traffic(50, 6))
    assert deployment.versions_served == [1, 2, 1]
    assert deployment.registry.serving() == ("champion", 1)
    assert "live tokens" in deployment.registry.version(2).tags["rejected"]


@pytest.mark.long
def test_a_sound_head_that_is_served_wrongly_is_rolled_back_too(tiny, trained_head, deployment):
    deployment.promote(trained_head)
    deployment.llm.swap(drafter_of(tiny, random_head(tiny)), 2)
    deployment.play(traffic(50, 6))
    assert deployment.versions_served == [1, 2, 1]


@pytest.mark.long
def test_a_shift_in_traffic_is_not_blamed_on_the_new_head(trained_head, deployment):
    deployment.promote(trained_head)
    unseen_tokens = dict.fromkeys(range(90, 101), 30.0)
    deployment.play(traffic(30, 7, temperature=1, logit_bias=unseen_tokens))
    live = deployment.drafter_status()
    assert live["right"] < 0.2 * live["asked"]
    assert deployment.versions_served == [1, 2]


def test_a_head_that_cannot_be_served_never_is(tiny, trained_head, deployment):
    good = drafter_of(tiny, trained_head)
    damaged = replace(good, weights=good.weights[:-9])
    not_finite = drafter_of(tiny, trained_head | {"norm.weight": torch.full((64,), torch.nan)})
    for reason, drafter, alias in [
        ("not finite", not_finite, "champion"),
        ("damaged", damaged, "pinned"),
        ("trained for model other", DrafterWeights(good.weights, "other"), "champion"),
        ("missing", good, "pinned"),
    ]:
        version = deployment.force(drafter, alias)
        if reason == "missing":
            shutil.rmtree(next(deployment.home.rglob(version.tags["artifact"])))
        deployment.canary.check()
        assert reason in deployment.registry.version(version.number).tags["rejected"]
        assert deployment.versions_served == [1]
        assert deployment.registry.aliases() == {"champion": 1}
    deployment.force(damaged)
    deployment.restart()  # it finds the newest that it can serve
    assert deployment.versions_served == [1, 1]


@pytest.mark.long
def test_neither_the_gate_nor_the_canary_overrules_an_operator(tiny, trained_head, deployment):
    parent = deployment.manager.active
    deployment.registry.reject(1, "rolled back by hand", None)
    assert deployment.promote(trained_head, parent) is None
    assert deployment.promote(trained_head).version == 2
    deployment.force(drafter_of(tiny, random_head(tiny)), "pinned")
    deployment.play(traffic(20, 6))
    assert deployment.promote(trained_head) is None
    assert deployment.versions_served == [1, None, 2, 3]


def test_the_engines_hear_of_a_pin_even_of_the_version_that_they_have(trained_head, deployment):
    for _ in range(2):
        deployment.promote(trained_head)
    assert not deployment.last_served.pinned
    for number in (2, 1):
        deployment.manager.change("pin", number)
        assert (deployment.last_served.version, deployment.last_served.pinned) == (number, True)


def test_a_rejected_version_that_is_champion_again_is_no_longer_skipped(trained_head, deployment):
    deployment.promote(trained_head)
    deployment.registry.reject(2, "rolled back by hand", 1)
    deployment.registry.reject(1, "rolled back by hand", 2)
    assert deployment.promote(trained_head) is not None
    assert deployment.registry.previous_version(3) == 2


def test_exports_follow_the_champion_and_only_our_own_are_pruned(
    trained_head, deployment, tmp_path
):
    out = tmp_path / "out"
    model = SimpleNamespace(drafter_spec=deployment.llm.drafter_spec)
    exporter = Exporter(Config(), model, SimpleNamespace(home=deployment.home), out)
    exporter.export_version(1)
    (out / "v7").mkdir()
    shutil.copytree(out / "v1", out / "v2")
    for _ in range(3):
        deployment.promote(trained_head)
    with pytest.raises(UserError, match="not this home's export"):
        exporter.export_version(2)
    deployment.registry.prune(1)
    exporter.export_version(4)
    assert sorted(path.name for path in out.iterdir()) == ["latest", "v2", "v4", "v7"]
    assert (out / "latest" / "model.safetensors").resolve().parent == out / "v4"


def test_an_export_for_another_server_follows_reserves_until_a_rollback(
    trained_head, deployment, tmp_path, monkeypatch
):
    drafter_spec = deployment.llm.drafter_spec
    model = SimpleNamespace(drafter_spec=replace(drafter_spec, sibling=drafter_spec.target))
    exporter = Exporter(
        Config(format="vllm"), model, SimpleNamespace(home=deployment.home), tmp_path
    )
    exported = []
    monkeypatch.setattr(exporter, "export_version", exported.append)
    registry = deployment.registry

    def add_reserve():
        registry.register(deployment.run, len(registry.versions()) + 100, b"", {RESERVE: "slower"})

    add_reserve()
    exporter.follow(1)
    exporter.follow(1)
    assert exported == [1, 2]
    deployment.promote(trained_head)
    exporter.follow(3)
    add_reserve()
    registry.reject(3, "rolled back by hand", 1)
    exporter.follow(1)
    assert exported == [1, 2, 3, 1]


def test_erasure_deletes_a_tenants_versions_their_descendants_and_stray_weights(
    tiny, trained_head, deployment
):
    home = deployment.home
    deployment.promote(trained_head, tenants=["a"])
    deployment.promote(trained_head, tenants=["b"])
    assert deployment.registry.version(3).tenants == {"default", "a", "b"}
    small = Registry(None, home, f"{tiny.fingerprint}-small")
    for step, tenants in enumerate(["b", "a,b", "b"], 10):
        small.register(deployment.run, step, b"weights", {"tenants": tenants})
    small._client.delete_model_version(small.name, "3")  # as though a kill had come before it

    erase_tenants(["a"], None, home, tiny.fingerprint)
    for registry in (deployment.registry, small):
        assert [version.number for version in registry.versions()] == [1]
    assert len(list(home.rglob("*.safetensors"))) == 2
    deployment.restart()
    assert deployment.versions_served[-1] == 1
