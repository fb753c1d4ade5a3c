"""`kill -9` at many moments of a process that writes all that a home holds."""

import os
import random
import signal
import time
from typing import NamedTuple

import psutil
import pytest
import torch

from conf.schema import StoreConfig
from datastore.home import open_home
from datastore.records import Acceptance, Trace
from datastore.registry.model_registry import Registry
from datastore.traces.redis_server import private_redis
from datastore.traces.store import StoreAddress, TraceStore
from tests.support.servers import wait_for

WEIGHTS = b"weights" * 9999
STATE_LENGTH = 99999
OPENED, FAILED = b"1", b"0"


class Found(NamedTuple):
    traces: list  # how many, in each store
    champion: int | None


def check_and_write(path, rounds, on_open=lambda: None):
    """Check what a home holds, and then write to every part of it. Return what it held."""
    with open_home(path, "m", "f", "redis") as home, private_redis(path / "redis") as redis_url:
        stores = [
            TraceStore(StoreAddress(path, url, "f", StoreConfig(), private=True))
            for url in (redis_url, None)
        ]
        registry = Registry(None, path, "f")
        state = home.read_engine_state()
        assert state is None or len(state["filler"]) == STATE_LENGTH
        champion = registry.serving().number
        assert not champion or registry.weights(registry.version(champion)) == WEIGHTS
        found = Found([len(store.read(None)) for store in stores], champion)
        on_open()

        for step in range(rounds):
            run = registry.start_run("drafter", {})
            registry.set_champion(registry.register(run, step, WEIGHTS, {}).number)
            registry.prune(1)
            home.write_engine_state({"filler": [step] * STATE_LENGTH})
            for store in stores:
                for tenant in "ab":
                    trace = Trace(os.urandom(8).hex(), tenant, 0, [1] * 99, 5, 0, 0)
                    store.add(trace, Acceptance(), torch.ones(99))
                store.erase(["a"])
        return found


def kill_a_writer(path, seconds, once_open):
    """Fork a writer, and kill it `seconds` after it starts, or after it has opened the home."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            check_and_write(path, 10**6, on_open=lambda: os.write(writing, OPENED))
        finally:
            os.write(writing, FAILED)
            os._exit(1)
    if once_open:
        assert os.read(reading, 1) == OPENED, "the home did not open"
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    os.close(reading)
    os.close(writing)
    wait_for(lambda: not has_redis(path), 20, "its Redis to end")


def has_redis(path):
    return any(each.info["cwd"] == str(path / "redis") for each in psutil.process_iter(["cwd"]))


@pytest.mark.long
def test_a_home_opens_after_a_kill_at_any_moment(tmp_path):
    check_and_write(tmp_path / "warm", 1)  # for the imports, which every child then has
    started = time.monotonic()
    check_and_write(tmp_path / "timed", 0)
    seconds_to_create = time.monotonic() - started

    home = tmp_path / "home"
    for share in (0.02, 0.3, 0.6):
        kill_a_writer(home, seconds_to_create * share, once_open=False)
    rng = random.Random(0)
    for _ in range(8):
        kill_a_writer(home, rng.uniform(0.1, 0.8), once_open=True)
    found = check_and_write(home, 1)
    assert all(found.traces)
    assert found.champion
