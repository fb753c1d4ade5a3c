"""A damaged file is set aside whole, and the rest goes on."""

import os
import shutil
import time

import pytest
import torch

from conf.errors import UserError
from conf.schema import StoreConfig
from datastore import damaged
from datastore.home import open_home
from datastore.records import Acceptance, Trace
from datastore.silence import SilenceTimer
from datastore.traces import redis_server, writer
from datastore.traces.redis_server import find_server, private_redis
from datastore.traces.redis_stream import UnsupportedRedisError, check_reachable, connect
from datastore.traces.store import StoreAddress, TraceStore
from tests.support.servers import wait_for
from training.state_store import TrainerStateStore

needs_redis = pytest.mark.skipif(not find_server(), reason="needs Redis or Valkey")


def store_in(home, url=None, **limits):
    return TraceStore(StoreAddress(home, url, "f", StoreConfig(**limits), private=True))


def record(name):
    return Trace(name, "a", 0, [1] * 99, 5, 0, 0, time.time()), Acceptance(), torch.ones(9)


def ids(store, after=None):
    return [trace.id for _, trace in store.read(after)]


def set_aside_in(home):
    return {file.name: file.read_bytes() for file in home.glob("damaged/**/*") if file.is_file()}


def test_what_was_only_learned_is_set_aside_and_expires(tmp_path):
    with open_home(tmp_path, "m", "f", "sqlite"):
        (tmp_path / "trainer").mkdir()
    names = ["engine.json", "trainer/f.json", "trainer/f.safetensors", "traces.db"]
    for name in [*names, "erasures.json"]:
        (tmp_path / name).write_bytes(b'{"format": 1, "a' + bytes(200))
    with open_home(tmp_path, "m", "f", "sqlite") as home:
        assert home.read_engine_state() is None
        state = TrainerStateStore(tmp_path, "f")
        assert (state.read_progress(), state.read_checkpoint("")) == (None, None)
        damaged.check_database(tmp_path, tmp_path / "traces.db")
        with pytest.raises(UserError, match=r"erasures\.json is damaged"):
            home.read_erasures()
    assert list(set_aside_in(tmp_path).values()) == [b'{"format": 1, "a' + bytes(200)] * len(names)
    os.utime(next(tmp_path.glob("damaged/*/engine.json")), (0, 0))
    store_in(tmp_path).expire()
    assert set_aside_in(tmp_path).keys() == {"f.json", "f.safetensors", "traces.db"}


def test_a_reader_passes_damaged_entries_and_a_deleted_store(tmp_path):
    store = store_in(tmp_path)
    for _ in range(3):
        store.traces.append(bytes(9))
    store.add(*record("one"))
    ((cursor, _),) = store.read(None, limit=2)
    assert [trace.id for trace in store.newest(9)] == ["one"]
    (tmp_path / "traces.db").unlink()
    shutil.rmtree(tmp_path / "features")
    store.add(*record("two"))
    assert ids(store, cursor) == ["two"]
    assert store.features.has("two")


@needs_redis
@pytest.mark.parametrize(("damage", "kept"), [("zeros", ["one"]), ("no manifest", []), ("x", [])])
def test_the_private_redis_starts_with_what_can_be_read(tmp_path, damage, kept):
    with private_redis(tmp_path / "redis") as url:
        store_in(tmp_path, url).add(*record("one"))
    log = max(tmp_path.rglob("*.aof"), key=lambda file: file.stat().st_size)
    if damage == "zeros":
        log.write_bytes(log.read_bytes() + bytes(999))
    elif manifest := next(tmp_path.rglob("*.manifest"), None):
        manifest.unlink() if damage == "no manifest" else manifest.write_text(damage)
    else:
        pytest.skip("Redis 6 has no manifest")
    content = log.read_bytes()
    with private_redis(tmp_path / "redis") as url:
        store = store_in(tmp_path, url)
        store.add(*record("two"))
        assert ids(store) == [*kept, "two"]
    assert set_aside_in(tmp_path)[log.name] == content


@needs_redis
def test_the_private_redis_outlives_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(redis_server, "POLL_SECONDS", 0.1)
    with private_redis(tmp_path / "redis"):
        time.sleep(0.2)
        shutil.rmtree(tmp_path / "redis")
        wait_for(lambda: list(tmp_path.rglob("*.aof")), 20, "a new Redis")


@needs_redis
def test_an_evicted_count_keeps_the_bound_and_a_redis_without_scripts_is_refused(tmp_path):
    with private_redis(tmp_path / "redis") as url:
        stream = store_in(tmp_path, url, trace_mb=0.01).traces
        for _ in range(20):
            connect(url).delete("draftloop:f:traces:bytes")
            stream.append(bytes(1000))
        assert stream.size() == (8, 8000)
        check_reachable(url)
        connect(url).execute_command("ACL SETUSER default -eval")
        with pytest.raises(UnsupportedRedisError, match=r"6\.2 or later"):
            check_reachable(url)


def test_an_error_ends_with_its_cause_even_without_traffic(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RECHECK_SECONDS", 0)
    (tmp_path / "features").write_text("in the way")
    traces = writer.TraceWriter(store_in(tmp_path))
    traces.offer(*record("one"))
    traces.flush(9)
    assert "FileExistsError" in traces.status(9)["error"]
    (tmp_path / "features").unlink()
    assert traces.status(9)["error"] is None


def test_time_for_which_the_watcher_was_stopped_is_not_silence():
    readings = iter([0, 1, 1, 999, 999, 1000, 1000])
    timer = SilenceTimer(max_gap=2, clock=lambda: next(readings))
    assert [timer.read() for _ in range(3)] == [1, 3, 4]
