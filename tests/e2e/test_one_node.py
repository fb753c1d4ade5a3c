"""Ranks and replicas on a private Ray."""

import pytest

from tests.support.servers import TIMEOUT, UNTUNED, Server, alive, steady_traffic, wait_for

pytestmark = pytest.mark.long

BODY = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 12}


def test_easyspec_on_two_ranks_comes_back_after_one_is_killed(tiny_bigram, tmp_path):
    options = ["tensor_parallel=2", "method=easyspec", f"draft.model={tiny_bigram}", UNTUNED]
    options += ["draft.layer_groups=2", "train.enabled=false"]
    with Server(tiny_bigram, tmp_path / "home", *options) as server:
        plain = server.chat(BODY, speculation=False)
        assert server.chat(BODY) == plain
        assert server.status()["speculation"]["accepted"] > 2

        first, second = server.actor("EngineActor"), server.actor("RankActor")
        second.kill()
        wait_for(lambda: not alive([first, second]), 30, "the first rank to end, though it is idle")
        assert server.chat(BODY) == plain
        assert server.status()["engine"]["restarts"] == 1
    assert "Traceback" not in server.log


def test_replicas_are_added_under_load_and_removed_after_it(tiny_bigram, tmp_path):
    options = ["placement.replicas=1", "placement.max_replicas=2", "placement.scale_seconds=1"]
    options += ["engine.max_requests=1", "train.enabled=false"]
    body = BODY | {"max_tokens": 200, "ignore_eos": True}  # long enough for requests to queue
    with Server(tiny_bigram, tmp_path / "home", *options) as server:

        def generated_tokens():
            return [replica["generated_tokens"] for replica in server.status()["replicas"]]

        def both_have_served():
            tokens = generated_tokens()
            return len(tokens) == 2 and all(tokens)

        plain = server.chat(body, speculation=False)
        with steady_traffic(server.chat, [body], [plain], pause=0, clients=3):
            wait_for(both_have_served, TIMEOUT, "a second replica to serve")
        total = sum(generated_tokens())
        wait_for(lambda: len(generated_tokens()) == 1, TIMEOUT, "one replica to be removed")
        engine = server.status()["engine"]
        assert engine["generated_tokens"] == total
        assert not engine["restarts"]
        assert server.stop() == 0
    assert "Traceback" not in server.log
