"""`draftloop learn follow=true` with a draft model and two workers, whose processes get killed.

The draft model has another vocabulary than the target.
"""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog
from serving.models.loader.loading import open_checkpoint
from tests.support.models import GPT2, save_tiny_chat
from tests.support.servers import (
    COMMAND,
    QUICK,
    TIMEOUT,
    UNTUNED,
    Server,
    chat_requests,
    descendants,
    environment,
    wait_for,
    write_log,
)

pytestmark = pytest.mark.long

REQUESTS = chat_requests(60, max_tokens=24)


@dataclass(frozen=True)
class FinishedRun:
    folder: Path
    exit_code: int
    stderr: str
    steps_before_kill: int


def saved_progress(home):
    """Return the trainer's progress as it last saved it, or None."""
    file = next(home.glob("trainer/*.json"), None)
    return json.loads(file.read_text()) if file else None


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    tokenizer = open_checkpoint(GPT2, drafter=True).folder
    draft_model = save_tiny_chat(tmp_path_factory.mktemp("draft-model"), tokenizer, "gpt2")
    return [
        "method=omnidraft",
        f"draft.model={draft_model}",
        *QUICK,
        "train.loss=forward_kl",
        "train.learning_rate=0.02",
        "train.epochs=4",
        "gate.confidence=0.5",
    ]


@pytest.fixture(scope="module")
def followed(tiny_bigram, options, tmp_path_factory):
    """A run that learns from 30 requests, loses its second worker, and follows 60 more."""
    folder = tmp_path_factory.mktemp("follow")
    log = write_log(folder / "log", REQUESTS[:30])
    command = [COMMAND, "learn", f"model={tiny_bigram}", "traffic=log", "home=home", *options]
    command += ["follow=true", "out=out", "train.workers=2"]

    def has_trained(traces, pending_steps):
        progress = saved_progress(folder / "home")
        return progress and progress["traces"] == traces and progress["owed"] < pending_steps

    with subprocess.Popen(
        command, cwd=folder, env=environment(), stderr=subprocess.PIPE, text=True
    ) as learn:
        try:
            wait_for(lambda: has_trained(traces=30, pending_steps=1), TIMEOUT, "training")
            steps_before_kill = saved_progress(folder / "home")["steps"]
            descendants(learn.pid, "WorkerActor")[0].kill()
            write_log(log, REQUESTS[30:] * 2)
            wait_for(lambda: has_trained(traces=90, pending_steps=32), TIMEOUT, "more training")
            wait_for((folder / "out" / "latest").exists, 30, "an export")
        finally:
            learn.terminate()
            _, stderr = learn.communicate(timeout=60)
            print(stderr)
    return FinishedRun(folder, learn.returncode, stderr, steps_before_kill)


def test_training_goes_on_from_its_checkpoint_after_a_worker_is_killed(followed):
    home = followed.folder / "home"
    assert followed.exit_code == 0
    assert "The trainer is being restarted" in followed.stderr
    with safe_open(next(home.glob("trainer/*.safetensors")), "pt") as checkpoint:
        steps = int(checkpoint.metadata()["steps"])
    assert steps == saved_progress(home)["steps"] > followed.steps_before_kill > 0


def test_the_whole_log_is_played_and_transformers_loads_the_export(followed):
    traffic = RequestLog("", str(followed.folder / "log"), None)
    assert LogCursor(followed.folder / "home" / "logs.json", traffic).played == 90
    exported = AutoModelForCausalLM.from_pretrained(followed.folder / "out" / "latest")
    assert exported.config.model_type == "gpt2"


def test_a_server_drafts_with_the_result_before_and_after_its_trainer_is_killed(
    followed, tiny_bigram, options
):
    exported = (followed.folder / "out" / "latest").resolve().name
    with Server(tiny_bigram, followed.folder / "home", *options, UNTUNED) as server:

        def assert_serves_the_export(restarts):
            def trainer_is_up():
                trainer = server.status()["trainer"]
                return trainer["steps"] and trainer["restarts"] == restarts

            wait_for(trainer_is_up, TIMEOUT, "the trainer")
            assert f"v{server.drafter_version()}" == exported
            assert "draftloop:traffic_drift{" in server.http.get("/metrics").text
            assert server.chat(REQUESTS[0]) == server.chat(REQUESTS[0], speculation=False)

        assert_serves_the_export(restarts=0)
        server.actor("TrainerActor").kill()
        assert_serves_the_export(restarts=1)
        assert server.status()["drafter"]["asked"]
