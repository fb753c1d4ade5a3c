"""What the ranking does so that a replay cannot flatter a method."""

import pytest

from conf.errors import UserError
from conf.schema import Config, DraftConfig, TrainConfig
from pipeline.bench.methods.ranking import Ranking
from pipeline.bench.methods.replay import RecordedTarget
from pipeline.traffic.request_log import RequestLog
from serving.core.batch import slots_of
from serving.drafters import catalogue
from serving.drafters.source import Opinion, Source


class Repeater(Source):
    """Written as for release 0.1. It proposes the newest token again."""

    name = "custom"

    def __init__(self, kit):
        self.kit = kit

    def propose(self, nodes):
        return [None if node.depth else Opinion({node.token: 0.9}) for node in nodes]


class CacheDamager(Repeater):
    """Overwrites the target's keys and values, which only a real pass reads."""

    def propose(self, nodes):
        seq = nodes[0].seq
        first, *others = slots_of(seq.pages, range(seq.computed))
        self.kit.target.move(self.kit.cache.kv, [(first, slot) for slot in others])
        return super().propose(nodes)


class NeedsRealPasses(Repeater):
    replays = False


@pytest.fixture(scope="module")
def ranking(model, logs):
    train_log = RequestLog("learn", str(logs / "learn.jsonl"), 4)
    eval_log = RequestLog("eval", str(logs / "eval.jsonl"), None)
    return Ranking(Config(model=str(model)), train_log, eval_log)


@pytest.fixture
def screen(ranking, monkeypatch):
    def screen_source(source_class):
        monkeypatch.setitem(catalogue.SOURCES, "custom", source_class)
        draft = DraftConfig(("custom",), tune=False)
        _, result = ranking.screen("custom", Config(draft=draft, train=TrainConfig(enabled=False)))
        return result

    return screen_source


def test_a_sound_source_is_replayed(screen):
    result = screen(Repeater)
    assert result["replayed"]
    assert result["rows_per_pass"] > 1


def test_a_replayed_source_that_changes_the_text_is_caught(screen):
    with pytest.raises(UserError, match="the text of 'custom' differed"):
        screen(CacheDamager)


def test_the_replay_alone_would_not_catch_it(screen, monkeypatch):
    monkeypatch.setattr(Ranking, "_check_real_run", lambda *arguments: None)
    assert screen(CacheDamager)["replayed"]


def test_a_source_that_sets_replays_to_false_is_only_run_for_real(screen, monkeypatch):
    monkeypatch.delattr(RecordedTarget, "forward")
    result = screen(NeedsRealPasses)
    assert not result["replayed"]
    assert result["rows_per_pass"] > 1
    with pytest.raises(AttributeError, match="forward"):
        screen(Repeater)
