"""The benchmarks of the engine alone, at a tiny size."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from conf.errors import UserError
from conf.schema import DraftConfig, EngineConfig
from pipeline.bench.engine import (
    draft_cost,
    fairness,
    floor,
    history,
    perplexity,
    practice,
    precision,
    step,
)
from pipeline.bench.engine.random_weights import RandomCheckpoint
from serving.llm import LLM
from serving.spec_decode.cost_model import CostModel

TINY_GRID = ["--clients", "1", "2", "--context", "20", "999", "--rows", "1", "4", "--steps", "2"]
TINY_GRID += ["--probe-mb", "1"]


def assert_is_the_tiny_grid(lines):
    assert lines[-7].startswith("clients context rows")
    table = [line.split() for line in lines[-6:]]
    shapes = [" ".join(row[:3]) for row in table[:4]]
    assert shapes == ["1 20 1", "1 20 4", "2 20 1", "2 20 4"]
    assert [table[0][4], table[2][4]] == ["1.00", "1.00"], "one row is the unit"
    assert [" ".join(row) for row in table[4:]] == [
        "1 999 does not fit the cache",
        "2 999 does not fit the cache",
    ]


def test_step_reports_each_shape_that_fits(bench, model):
    lines = bench(step, model, *TINY_GRID, "--int8")
    assert re.search(r"the target -?\d+ MB \(-?[\d.]+ times its files\)", lines[1])
    assert "The cache may grow to" in lines[2]
    assert_is_the_tiny_grid(lines)


def test_step_times_passes_of_the_rows_that_it_names_on_random_weights(tiny):
    checkpoint = RandomCheckpoint.of(tiny.spec, torch.device("cpu"))
    draft = DraftConfig(max_rows=4, tune=False)
    config = EngineConfig("cpu", cache_tokens=512)
    llm = LLM(checkpoint, config, draft, decode=lambda tokens: "", costs=CostModel([1], [1.0]))
    grid = step.Grid(clients=[2], contexts=[20], rows=[1, 4], steps=2)
    times = step.time_steps(llm, 2, 20, grid)
    assert list(times.seconds_by_rows) == [1, 4]
    counts = llm.engine.counts
    assert counts["passes"] == 2 * 3 * 2  # clients, rounds with the warm-up, shapes
    assert counts["drafted"] == 2 * 3 * 3
    assert not llm.engine.seqs


def test_step_does_not_make_8b_weights_on_a_cpu():
    with pytest.raises(UserError, match="name a model"):
        step.main(["--backend", "cpu"])


@pytest.mark.long
def test_the_gpu_check_runs_every_stage_with_only_the_packages_that_it_names(tmp_path):
    python = tmp_path / "python"
    module = "tests.integration.bench.few_packages"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -m {module} "$@"\n')
    python.chmod(0o755)
    script = Path(__file__).parents[3] / "deploy" / "gpu-check.sh"
    done = subprocess.run(
        [script, "--cpu", "--report", tmp_path / "report"],
        env=os.environ | {"PYTHON": str(python)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (tmp_path / "report").read_text()
    report = (tmp_path / "report").read_text()
    assert len(re.findall(r"(?m)^[a-z ]+: passed in", report)) == 8
    assert "clients context rows" in report
    control = subprocess.run(
        [python, "-m", "pipeline.cli.config"], cwd=script.parents[1], capture_output=True, text=True
    )
    assert "ModuleNotFoundError" in control.stderr


def test_the_gpu_check_goes_on_past_a_failure_and_reports_it(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "ran $2"\ntest "$2" != tests.gpu.collectives\n')
    python.chmod(0o755)
    command = [sys.executable, "-m", "tests.gpu.check", "--report", tmp_path / "report"]
    done = subprocess.run(command, env=os.environ | {"PYTHON": str(python)}, capture_output=True)
    report = (tmp_path / "report").read_text()
    assert done.returncode == 1
    assert "collectives: FAILED" in report
    assert "ran pipeline.bench.engine.step" in report


def test_floor_reports_each_case_at_each_load(bench, model, logs):
    _, *lines = bench(floor, logs / "eval.jsonl", "--max-requests", 2, f"model={model}")
    rows = [line.rsplit(maxsplit=4) for line in lines]
    cases = ["control", "cold", "unpredictable", "useless head"]
    assert [row[:2] for row in rows] == [[case, n] for case in cases for n in ("1", "4", "16")]
    for case, _, tokens_per_pass, rows_per_pass, _ in rows:
        assert 1 <= float(tokens_per_pass) <= float(rows_per_pass)
        if case == "control":
            assert rows_per_pass == "1.00"


def test_history_shows_the_indexes_growing_up_to_their_caps(bench, model, logs):
    caps = ["draft.history_tokens=2000", "draft.table_entries=2000"]
    _, *lines = bench(history, logs / "eval.jsonl", "--tokens", 300, 5000, f"model={model}", *caps)
    small, large = ([int(cell) for cell in line.split()[:3]] for line in lines)
    assert 300 <= small[0] < 400
    assert small[0] <= small[1] < 500
    assert 300 < small[2] < 1000
    assert large[0] >= 5000
    assert 1000 <= large[1] <= 2000
    assert 1000 <= large[2] <= 2000


def test_precision_compares_each_with_float32(bench, model):
    lines = bench(precision, "--windows", 2, "--window-length", 64, f"model={model}")
    rows = [re.fullmatch(r"(.+?) +([\d.]+), the same best token ([\d.]+)%", each) for each in lines]
    assert rows[0][3] == "100.0"
    assert rows[-1][1].endswith(", int8")
    reference, int8 = float(rows[0][2]), float(rows[-1][2])
    assert reference > 512, "a random model is worse than a uniform guess"
    assert int8 != reference
    assert int8 == pytest.approx(reference, rel=0.1)


def test_perplexity_scores_the_second_half_of_each_chunk_as_transformers_does(
    bench, model, tmp_path
):
    text = precision.language_reference()[:2000]
    file = tmp_path / "text.txt"
    file.write_text(text)
    options = ["--context", 32, "--chunks", 3, f"model={model}", "engine.backend=torch"]
    options.append("engine.threads=1")
    (line,) = bench(perplexity, file, *options)
    found = re.fullmatch(r"Perplexity ([\d.]+) over 45 tokens, in 3 chunks of 32", line)

    chunks = torch.tensor(AutoTokenizer.from_pretrained(model).encode(text)[:96]).view(3, 32)
    labels = chunks.clone()
    labels[:, :17] = -100  # which transformers leaves out of the loss
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = oracle(chunks, labels=labels).loss.exp().item()
    assert float(found[1]) == pytest.approx(expected, rel=1e-3)

    file.write_text("Too short.")
    with pytest.raises(UserError, match="fewer tokens than one context"):
        bench(perplexity, file, *options)


def test_perplexity_begins_each_chunk_with_a_models_start_token():
    class WithStartToken:
        def encode(self, text, add_special_tokens):
            return [9, *map(int, text)] if add_special_tokens else [*map(int, text)]

    assert perplexity.chunks_of("1234567", WithStartToken(), 3) == [[9, 1, 2], [9, 4, 5]]


def test_draft_cost_is_the_time_of_a_draft_token_over_that_of_a_pass(bench, model, logs):
    options = ["--requests", 2, "--tokens", 20, f"model={model}", f"draft.model={model}"]
    (line,) = bench(draft_cost, logs / "eval.jsonl", *options)
    draft_ms, pass_ms, share, *_ = map(float, re.findall(r"\d+\.\d+", line))
    assert share == pytest.approx(draft_ms / pass_ms, rel=0.1)


def test_practice_delays_a_request_by_the_pass_that_is_under_way(bench, model, logs):
    (line,) = bench(practice, logs / "eval.jsonl", "--requests", 2, f"model={model}")
    arrivals, median, most = map(int, re.findall(r"-?\d+", line))
    assert arrivals >= 1 and median <= most


def test_fairness_times_short_requests_behind_each_load(bench, model):
    *lines, lone = bench(fairness, "--lone-requests=12", f"model={model}", "engine.context=256")
    assert float(re.search(r"One tenant alone has (\S+) of", lone)[1]) > 0
    assert [line.partition(",")[0] for line in lines] == [
        "Behind a prompt of the whole context",
        "Behind 128 choices",
    ]
    for line in lines:
        median, most = map(float, re.findall(r"\d+\.\d+", line))
        assert 0 < median <= most
