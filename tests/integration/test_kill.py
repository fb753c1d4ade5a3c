"""`kill -9` at many moments of a process that writes all that a home holds."""

import os
import random
import signal
import time

import psutil
import torch

from conf.schema import StoreConfig
from datastore.home import open_home
from datastore.records import Acceptance, Trace
from datastore.registry.model_registry import Registry
from datastore.traces.redis_server import private_redis
from datastore.traces.store import StoreAddress, TraceStore
from tests.support.servers import wait_for


def use(path, rounds, opened=lambda: None):
    """Checks what is there, then writes. Returns how many traces and versions it found."""
    with open_home(path, "m", "f", "redis") as home, private_redis(path / "redis") as url:
        stores = [TraceStore(StoreAddress(path, u, "f", StoreConfig(), True)) for u in (url, None)]
        registry = Registry(None, path, "f")
        state, champion = home.read_engine_state(), registry.serving()[1]
        assert state is None or len(state["filler"]) == 99999
        assert not champion or registry.weights(registry.version(champion)) == b"weights" * 9999
        found = [len(store.read(None)) for store in stores], champion
        opened()
        for step in range(rounds):
            run = registry.start_run("drafter", {})
            registry.set_champion(registry.register(run, step, b"weights" * 9999, {}).number)
            registry.prune(1)
            home.write_engine_state({"filler": [step] * 99999})
            for store in stores:
                for tenant in "ab":
                    trace = Trace(os.urandom(8).hex(), tenant, 0, [1] * 99, 5, 0, 0)
                    store.add(trace, Acceptance(), torch.ones(99))
                store.erase(["a"])
        return found


def redis_of(path):
    return any(p.info["cwd"] == str(path / "redis") for p in psutil.process_iter(["cwd"]))


def test_a_home_opens_after_a_kill_at_any_moment(tmp_path):
    use(tmp_path / "warm", 1)  # the imports, which every child then has
    started = time.monotonic()
    use(tmp_path / "timed", 0)
    making, rng, home = time.monotonic() - started, random.Random(0), tmp_path / "home"
    reading, writing = os.pipe()
    for delay in [making * share for share in (0.02, 0.3, 0.6)] + [None] * 8:
        if not (child := os.fork()):
            try:
                use(home, 10**6, lambda delay=delay: delay or os.write(writing, b"1"))
            finally:
                os.write(writing, b"0")
                os._exit(1)
        if delay is None:
            assert os.read(reading, 99).endswith(b"1"), "the home did not open"
        time.sleep(delay or rng.uniform(0.1, 0.8))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        wait_for(lambda: not redis_of(home), 20, "its Redis to end")
    traces, champion = use(home, 1)
    assert all(traces) and champion
