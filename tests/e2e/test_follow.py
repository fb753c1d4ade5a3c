"""`draftloop learn follow=true`, with a small model, two workers and processes that die."""

import json
import subprocess

import psutil
import pytest
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from pipeline.traffic.demo_workload import demo_workload
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog
from serving.models.loader.loading import open_checkpoint
from tests.support.models import GPT2, save_tiny
from tests.support.servers import (
    COMMAND,
    QUICK,
    UNTUNED,
    Server,
    alive,
    environment,
    wait_for,
    write,
)


@pytest.mark.long
def test_a_followed_log_teaches_a_small_model_on_two_workers_through_a_kill(parrot, tmp_path):
    """Across two real vocabularies. Then a server starts with the result."""
    gpt2 = open_checkpoint(GPT2, drafter=True).folder
    small = save_tiny(tmp_path / "small", "gpt2", tokenizer=gpt2)
    lessons, log, latest = demo_workload(60, 2)[0], tmp_path / "log", tmp_path / "out" / "latest"
    write(log, lessons[:30])
    drafter = ["method=omnidraft", f"draft.model={small}", *QUICK, "train.loss=forward_kl"]
    drafter += ["train.learning_rate=0.02", "train.epochs=4", "gate.confidence=0.5"]
    options = ["learn", f"model={parrot}", "traffic=log", "home=home", *drafter]
    command = [COMMAND, *options, "follow=true", "out=out", "train.workers=2"]

    def progress():
        files = (tmp_path / "home").glob("trainer/*.json")
        return next((json.loads(file.read_text()) for file in files), {"owed": 99, "traces": 0})

    with subprocess.Popen(
        command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            wait_for(lambda: progress()["traces"] == 30 and progress()["owed"] < 1, 300, "training")
            before, family = progress(), psutil.Process(run.pid).children(recursive=True)
            next(p for p in alive(family) if "WorkerActor" in " ".join(p.cmdline())).kill()
            with log.open("a") as file:
                file.write(write(tmp_path / "more", lessons[30:] * 2).read_text())
            wait_for(lambda: progress()["traces"] == 90 and progress()["owed"] < 32, 300, "more")
            wait_for(latest.exists, 30, "an export")
        finally:
            run.terminate()
            print(errors := run.communicate(timeout=60)[1])
    assert run.returncode == 0 and "The trainer is being restarted" in errors
    with safe_open(next((tmp_path / "home").glob("trainer/*.safetensors")), "pt") as file:
        assert int(file.metadata()["steps"]) == progress()["steps"] > before["steps"] > 0
    assert AutoModelForCausalLM.from_pretrained(latest).config.model_type == "gpt2"
    assert LogCursor(tmp_path / "home" / "logs.json", RequestLog("", str(log), None)).played == 90

    with Server(parrot, tmp_path / "home", *drafter, UNTUNED) as server:
        for _ in range(2):  # before and after its trainer is killed
            wait_for(lambda: server.status()["trainer"]["steps"], 120, "the trainer")
            status = server.status()
            assert f"v{status['drafter']['version']}" == latest.resolve().name
            assert "draftloop:traffic_drift{" in server.http.get("/metrics").text
            if not status["trainer"]["restarts"]:
                server.actor("TrainerActor").kill()
            body = lessons[0].body | {"max_tokens": 24}
            assert server.chat(body) == server.chat(body, speculation=False)
        assert status["trainer"]["restarts"] == 1 and server.status()["drafter"]["asked"]
