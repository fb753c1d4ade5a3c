"""One suite for both stores."""

import os
import random
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from conf.errors import UserError
from conf.schema import StoreConfig
from datastore.records import Acceptance, Trace, decode
from datastore.traces.feature_ring import FeatureRing
from datastore.traces.features import FeatureStore
from datastore.traces.redis_server import private_redis
from datastore.traces.store import StoreAddress, TraceStore
from datastore.traces.writer import TokenBucket, TraceWriter
from tests.support.servers import wait_for

FEATURES = torch.ones(10, 100, dtype=torch.bfloat16)


def trace(number, length=20):
    return Trace(
        id=f"t{number}",
        tenant="é tenant",
        conversation=number,
        tokens=[number] * length,
        prompt_length=5,
        temperature=0.7,
        seed=2**63,
    )


@pytest.fixture(params=["redis", "sqlite"])
def open_store(request, tmp_path):
    """Opening it again restarts the server, if there is one."""
    with ExitStack() as server:

        def open_(fingerprint="model", **limits):
            url = None
            if request.param == "redis":
                server.close()
                url = server.enter_context(private_redis(tmp_path / "re dis"))
            config = StoreConfig(**limits)
            return TraceStore(StoreAddress(tmp_path, url, fingerprint, config, private=True))

        yield open_


def test_traces_come_back_in_order_from_a_cursor_after_a_restart(open_store):
    store = open_store()
    for number in range(5):
        acceptance = Acceptance(passes=number, by_source={"head": 2})
        store.add(trace(number), acceptance, FEATURES * number)
    store = open_store()
    first = store.read(None, limit=2)
    assert [t for _, t in first + store.read(first[-1].cursor)] == [trace(n) for n in range(5)]
    assert store.newest(2) == [trace(4), trace(3)]
    assert torch.equal(store.features.get("t3"), FEATURES * 3)
    stats = decode(store.stats.read(None, 9)[4].payload)
    assert (stats["trace"], stats["passes"], stats["by_source"]) == ("t4", 4, {"head": 2})
    assert store.read_stats(None)[4].acceptance == Acceptance(passes=4, by_source={"head": 2})
    assert open_store("another model").read(None) == []


def test_streams_and_features_are_bounded_in_bytes(open_store, tmp_path):
    for batch in range(2):
        store = open_store(trace_mb=0.01, feature_mb=0.01)
        for number in range(batch * 60, batch * 60 + 60):
            store.add(trace(number, 10 + number % 7 * 50), Acceptance(), FEATURES)
            assert store.traces.size().payload_bytes + store.stats.size().payload_bytes <= 10_000
            assert sum(file.stat().st_size for file in (tmp_path / "features").iterdir()) <= 10_000
    payloads = [payload for _, payload in store.traces.read(None, 999)]
    assert store.traces.size() == (len(payloads), sum(map(len, payloads)))
    assert store.traces.size().payload_bytes > 6000
    assert [t.conversation for _, t in store.read(None)] == list(range(120 - len(payloads), 120))
    assert store.features.get("t119") is not None
    assert store.features.get("t100") is None


def test_an_entry_over_the_bound_is_not_held_and_readers_carry_on(open_store):
    store = open_store(trace_mb=0.01)
    store.add(trace(1), Acceptance(), FEATURES)
    cursor = store.read(None)[0].cursor
    store.add(trace(2, 9000), Acceptance(), FEATURES)
    assert store.traces.size() == (0, 0)
    store.add(trace(3), Acceptance(), FEATURES)
    assert [t for _, t in store.read(cursor)] == [trace(3)]


def test_a_later_format_is_not_misread(open_store):
    store = open_store()
    store.traces.append(b'{"format": 2}')
    with pytest.raises(UserError, match="format 2"):
        store.read(None)


def test_damaged_features_are_missing_features(tmp_path):
    store = FeatureStore(tmp_path, 10**6)
    store.put("a", FEATURES)
    next(tmp_path.iterdir()).write_bytes(b"")
    assert store.get("a") is None


def test_the_writer_drops_and_counts_when_the_store_hangs_or_fails(tmp_path):
    store = TraceStore(StoreAddress(tmp_path, None, "model", StoreConfig()))
    release = threading.Event()
    add = store.add

    def add_when_released(*request):
        release.wait()
        add(*request)

    store.add = add_when_released
    writer = TraceWriter(store, max_bytes=3 * FEATURES.nbytes, expires=False)
    for number in range(10):
        writer.offer(trace(number), Acceptance(), FEATURES)
    release.set()
    assert writer.flush(10)
    assert (writer.dropped, store.traces.size().entries) == (7, 3)
    store.add = lambda *request: 1 / 0
    writer.offer(trace(11), Acceptance(), FEATURES)
    assert writer.flush(10)
    assert (writer.dropped, writer.error) == (8, "ZeroDivisionError: division by zero")


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_old_traces_expire_from_the_stream_and_from_the_disk(open_store, tmp_path):
    store = open_store(days=1)
    for number, days in ((7771, 3), (7772, 1.1), (7773, 0.9)):
        then = time.time() - days * 86400
        store.add(replace(trace(number), finished=then), Acceptance(), FEATURES)
        os.utime(tmp_path / "features" / f"t{number}.v1.safetensors", (then, then))
    assert b"7772,7772" in on_disk(tmp_path)
    TraceWriter(store)
    wait_for(lambda: b"7772,7772" not in on_disk(tmp_path), 10, "the expiry")
    ((_, payload),) = store.traces.read(None, 9)
    assert store.traces.size() == (1, len(payload))
    assert store.stats.size().entries == 1
    assert [store.features.has(f"t{n}") for n in (7771, 7772, 7773)] == [False, False, True]


def test_erasing_takes_one_tenants_traces_and_keeps_cursors_valid(open_store, tmp_path):
    store = open_store()
    for number in range(7770, 7776):
        store.add(replace(trace(number), tenant=["a", "ab"][number % 2]), Acceptance(), FEATURES)
    store.features.put("orphan", FEATURES)
    cursor = store.read(None)[2].cursor
    store.erase(["a"])
    assert [t.conversation for _, t in store.read(cursor)] == [7773, 7775]
    assert store.traces.size() == (3, sum(len(p) for _, p in store.traces.read(None, 9)))
    assert len(list((tmp_path / "features").iterdir())) == 3
    held = on_disk(tmp_path)
    assert b"7771,7771" in held
    assert b"7772,7772" not in held
    assert b'"tenant":"a"' not in held


@pytest.mark.parametrize("replicas", [1, 4])
def test_sampling_keeps_to_the_rate_and_does_not_favour_short_traces(replicas):
    rng = random.Random(0)
    now = 0.0
    rate_limit = TokenBucket(400, clock=lambda: now)
    rate_limit.replicas = replicas
    kept = []
    while now < 2000:
        now += rng.expovariate(10)
        length = rng.choice([20, 500])
        if rate_limit.try_acquire(length):
            kept.append(length)
    assert 0.99 * 400 < sum(kept) * replicas / 2000 <= 400 + 1
    assert kept.count(500) == pytest.approx(len(kept) / 2, rel=0.15)


def test_a_trace_beyond_the_rate_is_counted_and_not_stored(open_store):
    writer = TraceWriter(open_store(tokens_per_second=0.01))
    sampled = [writer.offer(trace(number), Acceptance(), FEATURES) for number in range(3)]
    assert sampled == [True, False, False]
    assert writer.flush(10)
    status = writer.status(10)
    assert (status["stored"], status["unsampled"], status["dropped"]) == (1, 2, 0)


def test_a_replicas_ring_keeps_the_newest_features_and_no_trace_of_the_rest():
    ring, rng, written = FeatureRing(20_000), random.Random(0), {}
    for number in range(200):
        written[str(number)] = torch.full([rng.randint(1, 40), 32], 1.5 + number)
        ring.put(str(number), written[str(number)])
        held = ring.trace_ids()
        assert held == list(written)[-len(held) :]
        assert all(ring.get(id_).equal(written[id_]) for id_ in held)
    assert 3 <= len(held) < 20 and ring.get("0") is None
    ring.put("large", torch.ones(200, 32))
    assert ring.trace_ids() == held
    ring.keep_only(held[-1:])
    assert ring.trace_ids() == held[-1:]
    ring.expire(time.time() + 1)
    ring._file.seek(0)
    assert set(ring._file.read()) == {0}
