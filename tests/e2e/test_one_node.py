"""Ranks and replicas on a private Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import UNTUNED, Server, alive, wait_for

pytestmark = pytest.mark.long

BODY = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 12}


def test_easyspec_on_two_ranks_comes_back_after_one_is_killed(parrot, tmp_path):
    options = ["tensor_parallel=2", "method=easyspec", f"draft.model={parrot}", UNTUNED]
    options += ["draft.layer_groups=2", "train.enabled=false"]
    with Server(parrot, tmp_path / "home", *options) as server:
        plain = server.chat(BODY, speculation=False)
        assert server.chat(BODY) == plain and server.status()["speculation"]["accepted"] > 2
        ranks = [server.actor(name) for name in ("EngineActor", "RankActor")]
        ranks[1].kill()
        wait_for(lambda: not alive(ranks), 10, "the first rank to end too, though it is idle")
        assert server.chat(BODY) == plain
        assert server.status()["engine"]["restarts"] == 1
    assert "Traceback" not in server.log


def test_replicas_are_added_under_load_and_removed_after_it(parrot, tmp_path):
    options = ["placement.replicas=1", "placement.max_replicas=2", "placement.scale_seconds=1"]
    options += ["engine.max_requests=1", "train.enabled=false"]
    with Server(parrot, tmp_path / "home", *options) as server, ThreadPoolExecutor() as pool:
        plain, done = server.chat(BODY, speculation=False), threading.Event()

        def client():
            while not done.is_set():
                assert server.chat(BODY) == plain

        def generated():
            return [replica["generated_tokens"] for replica in server.status()["replicas"]]

        clients = [pool.submit(client) for _ in range(3)]
        try:
            wait_for(lambda: sum(map(bool, generated())) == 2, 300, "a second replica to serve")
        finally:
            done.set()
        assert not any(each.exception() for each in clients)
        total = sum(generated())
        wait_for(lambda: len(generated()) == 1, 120, "one to go")
        engine = server.status()["engine"]
        assert engine["generated_tokens"] == total and not engine["restarts"]
        assert server.stop() == 0
    assert "Traceback" not in server.log
