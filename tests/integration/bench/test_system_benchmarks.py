"""The benchmarks that start Ray, Redis or a server, at the smallest size that proves them."""

import ast
import re
import subprocess
import sys

import psutil
import pytest

from conf.errors import UserError
from datastore.traces.redis_server import find_server
from pipeline.bench.system import overhead, replicas, soak, trainer
from pipeline.bench.system.server_process import ServerProcess

RATIO = r"[\d.]+ \([\d.]+-[\d.]+\)"


def in_own_process(name, *arguments):
    """Run a benchmark that joins Ray itself, which a process can set up only once."""
    command = [sys.executable, "-m", f"pipeline.bench.{name}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_server_that_cannot_start_is_reported_with_its_log():
    with ServerProcess(["no.such=key"]) as server, pytest.raises(UserError, match=r"no\.such"):
        server.wait_until_ready()
    assert not server.home.parent.exists()


def test_the_trainers_cost_is_the_slowdown_from_its_quiet_passes():
    quiet, busy = [trainer.Times(0.01, 0)] * 12, [trainer.Times(0.03, 0.02)] * 4
    assert trainer.describe_cost(quiet + busy).splitlines() == [
        "While it had work, the trainer used 0.33 of a core,",
        "and cost 33.3% of the decoding speed.",
    ]
    assert "unknown" in trainer.describe_cost(busy * 2)
    assert "Too few passes" in trainer.describe_cost(busy)


@pytest.mark.long
def test_overhead_compares_a_server_with_a_bare_engine(bench, model, logs):
    lines = bench(overhead, logs / "eval.jsonl", 2, f"model={model}")
    for line, speculation in zip(lines, (False, True), strict=True):
        assert re.fullmatch(rf"speculation {speculation}: {RATIO} of the bare engine's speed", line)


@pytest.mark.long
def test_replicas_are_compared_with_separate_servers(bench, model, logs, monkeypatch):
    monkeypatch.setattr(replicas, "WAKE_SECONDS", 0)
    *rounds, endpoint, ratio = bench(
        replicas, logs / "learn.jsonl", 2, "--round-size", 8, f"model={model}"
    )
    assert [len(ast.literal_eval(line)) for line in rounds] == [2, 2]
    assert re.fullmatch(
        r"The endpoint streamed [1-9]\d* tokens for each second on a core", endpoint
    )
    assert re.fullmatch(rf"{RATIO} of the two servers' throughput", ratio)


@pytest.mark.long
def test_a_soak_compares_replies_and_reports_memory(bench, easy_model, logs, monkeypatch):
    monkeypatch.setattr(soak, "REPEATED_REQUESTS", 4)
    load = ["--clients", 4, "--period", 1]
    *periods, outcomes, _, speculation, _ = bench(
        soak, 0.05, logs / "learn.jsonl", *load, f"model={easy_model}"
    )
    assert [line.split()[0] for line in periods] == ["1", "2", "3"]
    memory = ast.literal_eval(re.search(r"{.*?}", periods[-1])[0])
    assert all(memory[role] > 10 for role in ("http", "EngineActor", "TrainerActor", "Ray"))
    outcomes = ast.literal_eval(outcomes)
    assert outcomes.keys() <= {200, "same", "hang-ups"}
    assert outcomes["same"] > 0
    assert ast.literal_eval(speculation)["accepted"] > 0


@pytest.mark.long
def test_trainer_runs_until_a_head_is_promoted(bench, easy_model, logs, quick_training):
    settings = [f"model={easy_model}", *quick_training, "train.round_steps=16", "train.share=0.9"]
    promoted, cost, *_, memory = bench(trainer, logs / "learn.jsonl", *settings)
    found = re.fullmatch(r"Promoted after \d+ s, (\d+) requests and (\d+) steps.", promoted)
    assert int(found[1]) >= 12
    assert int(found[2]) > 0
    assert cost.startswith("While it had work, the trainer used")
    assert re.fullmatch(r"All processes together hold [\d.]+ GB.", memory)


@pytest.mark.long
@pytest.mark.skipif(not find_server(), reason="needs Redis or Valkey")
def test_capacity_measures_each_part(model, logs, quick_training, tmp_path):
    options = ["--requests", 24, "--seconds", 0.1, f"model={model}", *quick_training]
    printed = in_own_process("system.capacity", tmp_path, logs / "learn.jsonl", *options)
    parts = re.findall(r"(?m)^(\w+): [1-9]\d* tokens a second", printed)
    assert parts == ["index", "Redis", "coordinator", "trainer"]
    assert "tokens a second of 512 bytes" in printed  # four hidden states of 64, in bfloat16
    assert 2 < float(re.search(r"bytes a token: (\S+) of payload", printed)[1]) < 20
    assert re.search(r"in [1-9]\d* steps", printed)


@pytest.mark.long
def test_ranks_reports_each_ranks_memory(model):
    printed = in_own_process("system.ranks", "--ranks", 2, f"model={model}")
    assert re.search(r"(?m)^-?\d+, -?\d+ MB; \d+ ms$", printed)


@pytest.mark.long
def test_easyspec_times_each_size_of_group_on_two_ranks(model, logs, tmp_path):
    settings = [f"model={model}", "method=osd", f"draft.model={model}", "tensor_parallel=2"]
    printed = in_own_process(
        "drafters.easyspec", tmp_path, logs / "eval.jsonl", *settings, "eval_limit=2"
    )
    assert re.findall(r"groups of (\d): \d+ ms a chain", printed) == ["1", "2", "4"]
