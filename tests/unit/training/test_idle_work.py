"""Features that are computed again, practice, and what the trainer says that it waits for."""

import logging
import time
from dataclasses import replace

import pytest

from conf.schema import StoreConfig, TrainConfig
from datastore.records import Trace
from datastore.traces.features import FeatureStore
from serving.models.draft.drafter import DrafterSpec
from serving.models.target_head import TargetHead
from tests.support.engines import CheckedLLM
from tests.support.servers import wait_for
from tests.support.trainers import LocalEngine, caught_up, running_trainer, store_traces
from tests.support.training import NO_DRAFTS, eagle3_recipe
from training.data.example import count_positions
from training.data.feature_cache import FeatureCache
from training.data.hold_out import ConversationSplitter
from training.data.practice import Practice
from training.data.replay_buffer import FeaturesInMemory, ReplayBuffer
from training.worker import TrainWorker

QUICK = TrainConfig(min_traces=8, epochs=2, learning_rate=1e-2, vocabulary=96, unroll=1)


def test_few_shot_traffic_trains_with_a_feature_store_too_small_for_one_trace(
    tiny, traced, address, caplog
):
    caplog.set_level(logging.INFO)
    address = replace(address, config=StoreConfig(feature_mb=0.01))
    traces = [(replace(trace, conversation=7), *rest) for trace, *rest in traced.traces[:90]]
    engine = LocalEngine(CheckedLLM(tiny))
    with running_trainer(DrafterSpec(tiny), address, QUICK, engine) as trainer:
        assert caught_up(trainer)["waiting_for"] == "traces"
        assert "waits for more requests" in caplog.text
        store_traces(address, traces)
        assert not list(address.home.rglob("features/*"))
        status = caught_up(trainer)
    assert status["held_out_traces"] >= 4
    assert (engine.drafter.version, status["waiting_for"]) == (
        status["decisions"]["promoted"],
        "traffic",
    )


def test_a_remote_worker_reads_the_stored_features_of_its_own_batch(tiny, traced, tmp_path):
    store = FeatureStore(tmp_path, 1 << 24)
    replays = [ReplayBuffer(TargetHead(tiny), FeatureCache(store, None), 0) for _ in range(2)]
    for trace, _, features in traced.traces[:3]:
        store.put(trace.id, features)
        for replay in replays:
            replay.add(trace)
    whole = replays[0].batch(150)
    with replays[1].deferring_features():
        deferred = replays[1].batch(150)
    assert not any(example.features.numel() for example in deferred)
    worker = TrainWorker(eagle3_recipe(tiny), store)
    for example, expected in zip(deferred, whole, strict=True):
        assert worker._with_features(example).features.equal(expected.features)
    store.keep_only([])
    assert worker._with_features(deferred[0]) is None


def test_a_repeated_prompt_and_a_short_conversation_stay_whole():
    splitter = ConversationSplitter()
    traces = [Trace("", "default", 7, [1, 2, last, 0], 3, 0, 0) for last in range(20)]
    conversations = [splitter.conversation_of(trace) for trace in traces]
    assert conversations[:8] == [7] * 8
    assert len(set(conversations)) == 13
    assert [splitter.conversation_of(trace) for trace in traces] == conversations


def test_a_long_reply_earns_steps_only_for_what_can_be_trained_on():
    assert count_positions(Trace("", "default", 0, [0] * 5000, 10, 0, 0)) == 1023


def test_practice_keeps_the_frame_of_a_prompt_and_all_of_its_origin_but_the_text(tiny):
    end, system, header = 0, [50, 51, 52], [60, 61]
    prompt = [*system, end, *header, 70, 71, 72, 73, end, *header]
    origins = [
        Trace(str(i), "legal", i, [*prompt, 5, 6], len(prompt), 0, 0, finished=9.0, shared=False)
        for i in range(16)
    ]
    practice = Practice(LocalEngine(CheckedLLM(tiny)).run_background, frozenset([end]))
    made = [pair for _ in range(4) for pair in practice.generate(origins)]
    assert {(t.tenant, t.finished, t.shared) for t, _ in made} == {("legal", 9.0, False)}
    assert all(len(features) == len(trace.tokens) - 1 for trace, features in made)
    invented = [trace.prompt for trace, _ in made if trace.prompt != prompt]
    assert invented
    assert all(each[:7] == prompt[:7] and each[-3:] == prompt[-3:] for each in invented)
    assert len({tuple(trace.tokens) for trace, _ in made}) > 48

    features = FeaturesInMemory({trace.id: features for trace, features in made})
    replay = ReplayBuffer(TargetHead(tiny), features, 0.5)
    assert sum(replay.add_practice(trace) for trace, _ in made) == replay.positions()[1] > 0
    assert not replay.held_out
    replay.expire(10.0)
    assert not replay.practice


@pytest.mark.long
def test_an_idle_trainer_practises_on_the_train_set_within_its_budget(tiny, traced, address):
    engine = LocalEngine(CheckedLLM(tiny, draft=NO_DRAFTS))
    store_traces(address, traced.traces[:60])
    with running_trainer(DrafterSpec(tiny), address, replace(QUICK, practice=2), engine) as trainer:
        before = caught_up(trainer)
        time.sleep(2)
        assert trainer.status()["practice_traces"] == 0, "it has not been idle for long"
        engine.idle = 600
        wait_for(lambda: trainer.status()["steps"] > before["steps"], 60, "steps on practice")
        wait_for(lambda: trainer.status()["waiting_for"] == "traffic", 60, "the end of practice")
        replay = trainer._replay
    real, practised = replay.positions()
    assert 2 * real <= practised < 2 * real + 16 * 32
    origins = {entry.trace.conversation for entry in replay.practice}
    assert origins <= {entry.trace.conversation for entry in replay.training}
    assert len(replay.held_out) == before["held_out_traces"]
