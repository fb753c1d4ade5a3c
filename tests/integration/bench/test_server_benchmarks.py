"""The benchmarks of one real server. They share it, since it is slow to start."""

import ast
import re
from contextlib import nullcontext

import psutil
import pytest

from pipeline.bench.system import overhead, soak, trainer
from pipeline.bench.system.server_process import ServerProcess

pytestmark = pytest.mark.long

RATIO = r"[\d.]+ \([\d.]+-[\d.]+\)"


@pytest.fixture(scope="module")
def settings(easy_model, quick_training):
    own = [f"model={easy_model}", "train.enabled=true", "train.share=1", "train.round_steps=8"]
    return [*soak.DEFAULTS, *trainer.DEFAULTS, *quick_training, *own]


@pytest.fixture(scope="module")
def server(settings):
    with ServerProcess(settings) as server:
        yield server
        processes = server.processes()
    assert not psutil.wait_procs(processes, timeout=10)[1], "some processes were left"


@pytest.fixture
def on_server(bench, server, settings, monkeypatch):
    def run(module, *arguments):
        monkeypatch.setattr(module, "ServerProcess", lambda settings: nullcontext(server))
        return bench(module, *arguments, *settings)

    return run


def test_overhead_and_then_trainer_on_a_new_server(on_server, logs):
    without, speculating = on_server(overhead, logs / "eval.jsonl", 2)
    assert re.fullmatch(rf"speculation False: {RATIO} of the bare engine's speed", without)
    assert re.fullmatch(rf"speculation True: {RATIO} of the bare engine's speed", speculating)

    promoted, cost, *_, memory = on_server(trainer, logs / "learn.jsonl")
    found = re.fullmatch(r"Promoted after \d+ s, (\d+) requests and (\d+) steps.", promoted)
    assert int(found[1]) >= 8
    assert int(found[2]) > 0
    assert cost.startswith("While it had work, the trainer used")
    assert re.fullmatch(r"All processes together hold [\d.]+ GB.", memory)


def test_a_soak_compares_replies_and_reports_memory(on_server, logs, monkeypatch):
    monkeypatch.setattr(soak, "REPEATED_REQUESTS", 4)
    *periods, outcomes, _, speculation, _ = on_server(
        soak, 0.05, logs / "learn.jsonl", "--clients", 4, "--period", 1
    )
    assert [line.split()[0] for line in periods] == ["1", "2", "3"]
    memory = ast.literal_eval(re.search(r"{.*?}", periods[-1])[0])
    assert all(memory[role] > 10 for role in ("http", "EngineActor", "TrainerActor", "Ray"))
    outcomes = ast.literal_eval(outcomes)
    assert outcomes.keys() <= {200, "same", "hang-ups"}
    assert outcomes["same"] > 0
    assert ast.literal_eval(speculation)["accepted"] > 0
