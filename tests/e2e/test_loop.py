"""The whole loop on Ray, Redis, DeepSpeed and MLflow: serve, train, promote and swap."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from conf.errors import UserError
from datastore.registry.model_registry import Registry
from pipeline.cli import entrypoint
from tests.support.models import SMALL, save_tiny_chat
from tests.support.servers import (
    QUICK,
    QUICK_TINY,
    TIMEOUT,
    UNTUNED,
    Server,
    chat_requests,
    draftloop,
    steady_traffic,
    wait_for,
)
from tests.support.strace import SocketRecorder

*TRAIN_SET, FIRST, SECOND = chat_requests(30, max_tokens=28)
GREEDY = [body | {"max_tokens": 16, "learn": False} for body in (FIRST, SECOND)]
SAMPLED = [body | {"temperature": 0.8, "seed": 7} for body in GREEDY]
EVAL_SET = [*SAMPLED, *GREEDY]

HAS_STRACE = bool(shutil.which("strace") or os.environ.get("CI"))
needs_strace = pytest.mark.skipif(not HAS_STRACE, reason="needs strace")


def assert_same_text(server, plain):
    assert [server.chat(body) for body in EVAL_SET] == plain
    assert server.chat_at_once(EVAL_SET) == plain


def learn_while_serving(server):
    """Send traffic until a drafter has been swapped in, and check the text at every stage.

    Returns the eval set's texts under plain decoding.
    """
    plain = [server.chat(body, speculation=False) for body in EVAL_SET]
    assert_same_text(server, plain)
    assert server.drafter_version() is None
    server.chat(TRAIN_SET[0])  # alone, so that the tuner learns at a load of one
    with steady_traffic(server.chat, EVAL_SET, plain, pause=0):  # so the swap is under a request
        server.chat_at_once(TRAIN_SET[1:])
        server.wait_for_promotion()
    server.wait_for_idle_trainer(traces=len(TRAIN_SET))
    assert_same_text(server, plain)
    return plain


def test_a_drafter_is_trained_promoted_and_swapped_in_and_no_text_changes(tiny_bigram, tmp_path):
    options = [*QUICK_TINY, UNTUNED, "draft.sources=head"]  # no other proposer takes the credit
    options += ["log.format=json", "log.stats_seconds=1"]
    with Server(tiny_bigram, tmp_path / "home", *options) as server:
        learn_while_serving(server)
        status = server.status()
        assert status["traces"]["stored"] == len(TRAIN_SET)
        assert status["trainer"]["decisions"]["promoted"] == status["drafter"]["version"]
        assert status["speculation"]["accepted"], "the engine drafts with it"
        assert not any(status["parts"].values())
        assert server.actor("redis-server")
        assert server.stop() == 0
    lines = {line["message"]: line for line in map(json.loads, server.log.splitlines())}
    promotion = next(line for message, line in lines.items() if "promoted as version 1" in message)
    assert promotion["logger"] == "training.promotion"
    assert any("tokens a pass" in message for message in lines)
    assert "Traceback" not in server.log


@pytest.mark.long
def test_a_sibling_drafts_at_once_and_is_distilled_from_features_computed_again(
    tiny_bigram, smol, tmp_path
):
    sibling = save_tiny_chat(tmp_path / "sibling", smol.folder, seed=1, num_hidden_layers=1)
    options = [*QUICK_TINY, UNTUNED, f"draft.sibling={sibling}", "store.feature_mb=0.01"]
    options += ["train.epochs=96", "train.patience=48"]  # so that the sibling earns a round too
    with Server(tiny_bigram, tmp_path / "home", *options) as server:
        plain = [server.chat(body, speculation=False) for body in EVAL_SET]
        server.wait_for_idle_trainer()  # which has waited for the sibling to load
        assert_same_text(server, plain)
        assert "sibling" in server.status()["tuner"]["draft_costs"]
        server.chat_at_once(TRAIN_SET)
        server.wait_for_idle_trainer(traces=len(TRAIN_SET))
        status = server.status()
        assert {each["kind"] for each in status["trainer"]["candidates"]} == {"head", "sibling"}
        assert_same_text(server, plain)
        assert not any(status["parts"].values())
        assert server.stop() == 0
    assert "starts from the sibling" in server.log
    assert "Traceback" not in server.log


@dataclass(frozen=True)
class FinishedRun:
    home: Path
    user_home: Path
    sockets: SocketRecorder
    plain: list[str]
    status: dict
    exit_code: int
    log: str


@pytest.fixture(scope="module")
def real_run(smol, tmp_path_factory):
    """The loop on real weights, with the tuner on.

    As for a new user, the model goes by its hub name and the hub's client is not in offline mode.
    """
    folder = tmp_path_factory.mktemp("real")
    user_home = folder / "user"
    user_home.mkdir()
    sockets = SocketRecorder(folder / "calls")
    with Server(
        SMALL,
        folder / "home",
        *QUICK,
        "train.share=1",
        "train.vocabulary=1024",
        "gate.confidence=0.5",  # this traffic earns one candidate, and has four requests held out
        wrapper=sockets.wrapper if HAS_STRACE else (),
        env={
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_CACHE": str(smol.folder.parents[2]),
            "HOME": str(user_home),
        },
    ) as server:
        plain = learn_while_serving(server)
        status = server.status()
        exit_code = server.stop()
    return FinishedRun(
        home=server.home,
        user_home=user_home,
        sockets=sockets,
        plain=plain,
        status=status,
        exit_code=exit_code,
        log=server.log,
    )


@pytest.fixture(scope="module")
def restarted(real_run):
    """A second server on that home, which trains no further."""
    with Server(SMALL, real_run.home, *QUICK, "train.min_traces=1000", UNTUNED) as server:
        yield server


@pytest.mark.long
def test_real_weights_learn_while_serving_and_no_text_changes(real_run):
    assert real_run.status["speculation"]["accepted"]
    assert real_run.status["traces"]["stored"] == len(TRAIN_SET)
    assert real_run.exit_code == 0
    assert "Traceback" not in real_run.log


@pytest.mark.long
@needs_strace
def test_the_recorder_catches_a_wildcard_bind_in_a_grandchild(tmp_path):
    bind = "import socket; socket.socket().bind(('0.0.0.0', 0))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {bind!r}])"
    sockets = SocketRecorder(tmp_path / "calls")
    subprocess.run([*sockets.wrapper, sys.executable, "-c", parent], check=True)
    assert sockets.calls_beyond_loopback() == {("bind", "0.0.0.0")}


@pytest.mark.long
@needs_strace
def test_the_whole_loop_stays_on_loopback(real_run):
    """The run went as far as a promotion, so every library has been used."""
    assert {call.name for call in real_run.sockets.calls()} >= {"bind", "connect"}
    assert real_run.sockets.calls_beyond_loopback() == set()
    assert not list(real_run.user_home.glob("*ray*"))  # hidden files too


@pytest.mark.long
def test_mlflow_records_how_the_champion_was_trained(real_run, smol):
    registry = Registry(None, real_run.home, smol.fingerprint)
    champion = registry.version(registry.serving()[1])
    assert champion.number == real_run.status["drafter"]["version"]
    assert int(champion.tags["traces"]) >= 12
    assert champion.tags["last_trace"] > "2026"
    assert json.loads(champion.tags["config"])["train"]["epochs"] == 8
    assert len(registry._client.get_metric_history(champion.run_id, "loss")) >= 4
    scores = registry._client.get_metric_history(champion.run_id, "candidate_tokens_per_pass")
    assert len(scores) == len(real_run.status["trainer"]["candidates"])


@pytest.mark.long
def test_a_restart_keeps_all_that_was_learned(real_run, restarted):
    restarted.wait_for_idle_trainer(traces=len(TRAIN_SET))
    before, after = real_run.status, restarted.status()
    assert after["drafter"]["version"] == before["drafter"]["version"]
    for key in ("index", "traces"):
        assert after[key] == before[key]
    for key in ("training_traces", "held_out_traces", "steps", "steps_owed", "candidates"):
        assert after["trainer"][key] == before["trainer"][key]
    assert after["trainer"]["versions"] == before["trainer"]["versions"] != []
    assert after["tuner"]["arms"] == before["tuner"]["arms"] != {}
    assert_same_text(restarted, real_run.plain)
    assert restarted.status()["speculation"]["by_source"].keys() >= {"history", "head"}


@pytest.mark.long
def test_a_running_server_follows_the_drafters_command(real_run, restarted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = f"home={real_run.home}"
    newest = real_run.status["drafter"]["version"]
    previous = newest - 1 or None

    def drafters(*arguments):
        """Run the command in this process, to spare each call its imports."""
        entrypoint.run_command("drafters", [*arguments, home])

    def assert_serves(version):
        wait_for(lambda: restarted.drafter_version() == version, TIMEOUT, f"version {version}")
        assert restarted.chat(EVAL_SET[0]) == real_run.plain[0]

    drafters("rollback")
    assert_serves(previous)

    drafters("pin", f"version={newest}")
    assert_serves(newest)
    with pytest.raises(UserError, match="is pinned"):
        drafters("rollback")
    with pytest.raises(UserError, match="there is no version 99"):
        drafters("pin", "version=99")
    assert "pinned, rolled back by hand" in draftloop("drafters", "list", home).stdout

    drafters("export", "out=my head")
    assert (tmp_path / "my head" / "model.safetensors").exists()
    with pytest.raises(UserError, match="not an empty folder"):
        drafters("export", "out=my head")
    assert restarted.drafter_version() == newest, "neither a refusal nor an export changes it"
    assert_serves(newest)

    drafters("unpin")
    assert_serves(previous)
