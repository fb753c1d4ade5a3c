"""Promotion and rollback, between a real engine, a real store and a real registry."""

import shutil
from dataclasses import replace

import pytest
import torch

from conf.errors import UserError
from conf.schema import Config, DraftConfig, StoreConfig
from datastore.registry.model_registry import Registry
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.learning.exporter import Exporter
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, drafter_of, random_head
from tests.support.training import eagle3_recipe, traffic
from training.release.canary import CanaryMonitor
from training.release.deployment import DeploymentManager
from training.release.erasure import erase_tenants


class Loop:
    def __init__(self, checkpoint, home):
        self.llm, self.served = CheckedLLM(checkpoint, draft=DraftConfig(("head",), max_rows=4)), []
        self.llm.engine.speculator.costs = CostModel([1, 99], [1, 1])
        self.registry = Registry(None, home, checkpoint.fingerprint)
        self.run = self.registry.start_run("head", {})
        self.store = TraceStore(StoreAddress(home, None, checkpoint.fingerprint, StoreConfig()))
        self.start()

    def start(self):
        checkpoint = self.llm.checkpoint
        self.champion = DeploymentManager(self.registry, self.llm.drafter_spec, self.serve)
        self.canary = CanaryMonitor(self.champion, eagle3_recipe(checkpoint), self.store, self.live)

    def serve(self, drafter):
        self.served.append(drafter and drafter.version)
        self.llm.swap(drafter, drafter.version) if drafter else self.llm.core.swap(None, None)

    def live(self):
        return self.llm.core.status()["drafter"]

    def promote(self, weights, beaten=None, tenants=("default",)):
        step, beaten = len(self.registry.versions()), beaten or self.champion.active
        return self.champion.promote(weights, beaten, self.run, step, {}, tenants)

    def force(self, drafter, alias="champion"):
        """Past the gate, as someone might in MLflow."""
        tags, step = {"format": 1, "target": drafter.target}, len(self.registry.versions())
        version = self.registry.register(self.run, step, drafter.weights, tags)
        self.registry.set_alias(alias, version.number)
        return version

    def play(self, requests):
        self.canary.check()
        for request in requests:
            assert self.llm.run(replace(request, learn=True)) == [self.llm.plain(request)]
            self.store.add(*self.llm.traces.pop())
            self.canary.check()


@pytest.fixture(scope="module")
def blank_registry(tmp_path_factory):
    """Making MLflow's tables takes seconds."""
    Registry(None, home := tmp_path_factory.mktemp("blank"), "none").aliases()
    return home


@pytest.fixture
def loop(tiny, trained, blank_registry, tmp_path):
    loop = Loop(tiny, shutil.copytree(blank_registry, tmp_path / "home"))
    loop.promote(trained[3])
    loop.canary.check()
    return loop


def test_a_harmful_head_forced_past_the_gate_is_rolled_back_within_50_requests(tiny, loop):
    loop.play(traffic(10, 5))
    loop.force(drafter_of(tiny, random_head(tiny)))
    loop.play(traffic(50, 6))
    assert loop.served == [1, 2, 1] and loop.registry.serving() == ("champion", 1)
    assert "live tokens" in loop.registry.version(2).tags["rejected"]


def test_a_sound_head_that_is_served_wrongly_is_rolled_back_too(tiny, trained, loop):
    loop.promote(trained[3])
    loop.llm.swap(drafter_of(tiny, random_head(tiny)), 2)
    loop.play(traffic(50, 6))
    assert loop.served == [1, 2, 1]


def test_a_shift_in_traffic_is_not_blamed_on_the_new_head(trained, loop):
    loop.promote(trained[3])
    hot = traffic(30, 7, temperature=1, logit_bias=dict.fromkeys(range(90, 101), 30.0))
    loop.play(hot)
    assert loop.live()["right"] < 0.2 * loop.live()["asked"] and loop.served == [1, 2]


def test_a_head_that_cannot_be_served_never_is(tiny, trained, loop, tmp_path):
    good = drafter_of(tiny, trained[3])
    bad = {
        "not finite": drafter_of(tiny, trained[3] | {"norm.weight": torch.full((64,), torch.nan)}),
        "damaged": replace(good, weights=good.weights[:-9]),
        "trained for model other": DrafterWeights(good.weights, "other"),
        "missing": good,
    }
    for (reason, drafter), alias in zip(bad.items(), ["champion", "pinned"] * 2, strict=True):
        version = loop.force(drafter, alias)
        if reason == "missing":
            shutil.rmtree(next(tmp_path.rglob(version.tags["artifact"])))
        loop.canary.check()
        assert reason in loop.registry.version(version.number).tags["rejected"]
        assert loop.served == [1] and loop.registry.aliases() == {"champion": 1}
    loop.force(bad["damaged"])
    loop.start()  # a restart finds the newest that it can serve
    assert loop.served == [1, 1]


def test_neither_the_gate_nor_the_watch_overrules_an_operator(tiny, trained, loop):
    beaten = loop.champion.active
    loop.registry.reject(1, "rolled back by hand", None)
    assert loop.promote(trained[3], beaten) is None
    assert loop.promote(trained[3]).version == 2
    loop.force(drafter_of(tiny, random_head(tiny)), "pinned")
    loop.play(traffic(20, 6))
    assert loop.promote(trained[3]) is None
    assert loop.served == [1, None, 2, 3]


def test_a_rejected_version_that_is_crowned_again_is_no_longer_skipped(trained, loop):
    loop.promote(trained[3])
    loop.registry.reject(2, "rolled back by hand", 1)
    loop.registry.reject(1, "rolled back by hand", 2)
    assert loop.promote(trained[3], loop.champion.active) is not None
    assert loop.registry.previous_version(3) == 2


def test_exports_follow_the_champion_and_only_our_own_are_pruned(trained, loop, tmp_path):
    out = tmp_path / "out"
    publisher = Exporter(Config(), loop.llm.drafter_spec, tmp_path / "home", out)
    publisher.export_version(1)
    (out / "v7").mkdir()
    shutil.copytree(out / "v1", out / "v2")
    for _ in range(3):
        loop.promote(trained[3])
    with pytest.raises(UserError, match="not this home's export"):
        publisher.export_version(2)
    loop.registry.prune(1)
    publisher.export_version(4)
    assert sorted(path.name for path in out.iterdir()) == ["latest", "v2", "v4", "v7"]
    assert (out / "latest" / "model.safetensors").resolve().parent == out / "v4"


def test_erasure_retires_a_tenants_versions_their_descendants_and_stray_weights(
    tiny, trained, loop, tmp_path
):
    home = tmp_path / "home"
    for tenants in (["a"], ["b"]):
        loop.promote(trained[3], tenants=tenants)
    assert loop.registry.version(3).tenants == {"default", "a", "b"}
    small = Registry(None, home, f"{tiny.fingerprint}-small")
    for step, tenants in enumerate(["b", "a,b", "b"]):
        small.register(loop.run, 10 + step, b"weights", {"tenants": tenants})
    small._client.delete_model_version(small.name, "3")  # as though a kill had come before it
    erase_tenants(["a"], None, home, tiny.fingerprint)
    assert [[v.number for v in each.versions()] for each in (loop.registry, small)] == [[1], [1]]
    assert len(list(home.rglob("*.safetensors"))) == 2
    loop.start()
    assert loop.served[-1] == 1
