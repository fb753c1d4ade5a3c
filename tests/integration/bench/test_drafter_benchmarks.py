"""The benchmarks of trained drafters, at a tiny size."""

import json
import pickle
import re
from contextlib import nullcontext
from pathlib import Path

import pytest

from conf.errors import UserError
from conf.schema import Config
from datastore.records import Trace
from pipeline.bench.cluster import host_step
from pipeline.bench.drafters import easyspec, learning, sources, step_cost
from pipeline.bench.drafters.recordings import SavedDrafter, recorded_examples
from pipeline.bench.model import BenchModel
from pipeline.forecast import accuracy
from serving.distributed.executor import TensorParallelExecutor
from serving.models.draft.drafter import DrafterWeights
from serving.ops.select import select_backend


@pytest.mark.long
def test_a_head_that_learning_saves_is_accepted_in_sources(
    bench, easy_model, logs, quick_training, tmp_path
):
    settings = [f"model={easy_model}", *quick_training]
    saved = tmp_path / "saved"
    stage = f"{logs}/learn.jsonl:0-48"
    trained, scored = bench(
        learning, tmp_path, logs / "eval.jsonl", stage, f"out={saved}", *settings
    )
    assert re.match(r"\d+ s of training: .*'promoted': 1", trained)
    pattern = r"learn.jsonl:0-48, on eval: first token (.+), tokens a pass of a chain (.+)"
    first_token, chain = map(float, re.fullmatch(pattern, scored).groups())
    assert 0.2 < first_token <= 1
    assert 1 + first_token <= chain <= 5
    assert len(SavedDrafter.load(saved).traces) == 48

    files = [saved, logs / "eval.jsonl", logs / "learn.jsonl"]
    lines = bench(sources, *files, *settings, "draft.tune=false", "limit=2")
    found = dict(re.findall(r"temperature 0, (.+): (.+) tokens a pass", "\n".join(lines)))
    assert list(found) == ["no head", "default", "head alone"]
    assert all(float(tokens_per_pass) > 1.1 for tokens_per_pass in found.values())

    lines = bench(sources, *files, *settings, "temperature=[0,0.7]", "limit=2", "eval_limit=2")
    assert len(lines) == 6
    assert "temperature 0.7, plain: 1.00 tokens a pass in 1.0 rows, 1.00 times" in lines[3]


def test_learning_scores_a_draft_model_by_the_targets_tokens(
    bench, model, easy_model, logs, tmp_path
):
    def untrained(draft_model):
        settings = [f"model={model}", "method=osd", f"draft.model={draft_model}", "eval_limit=2"]
        (line,) = bench(learning, tmp_path, logs / "eval.jsonl", *settings)
        return float(line.removeprefix("untrained, direct, on eval: first token "))

    assert untrained(model) > 0.8
    assert untrained(easy_model) < 0.2


def test_easyspec_shows_what_groups_and_calibration_change(
    bench, model, logs, tmp_path, monkeypatch
):
    # Eight random layers amplify the drafter's rounding, which would hide what the groups change.
    monkeypatch.setattr("serving.spec_decode.proposers.draft_model.RoundedWeights", lambda w: w)
    settings = [f"model={model}", "method=osd", f"draft.model={model}", "draft.group_error=1"]
    pairs, fours, *lines = bench(easyspec, tmp_path, logs / "eval.jsonl", *settings)
    assert re.fullmatch(r"2 \[\d.*\]", pairs)
    assert re.fullmatch(r"4 \[\d.*\]", fours)
    shares = {line.partition(":")[0]: float(line.rpartition("all ")[2]) for line in lines}
    assert len(shares) == 5
    exact = shares["groups of 1, calibrated True"]
    assert exact > 0.95, "the target drafts for itself"
    for size in (2, 4):
        calibrated = shares[f"groups of {size}, calibrated True"]
        assert shares[f"groups of {size}, calibrated False"] < calibrated < exact


def test_easyspec_times_each_size_of_group(bench, model, logs, tmp_path, monkeypatch):
    """On one rank in this process. The test of `ranks` starts real ones."""

    def run_here(config, head_dim, measure):
        backend = select_backend(config.engine, head_dim)
        return pickle.loads(pickle.dumps(measure))(TensorParallelExecutor(backend))

    monkeypatch.setattr(easyspec, "open_cluster", lambda config: nullcontext())
    monkeypatch.setattr(easyspec, "run_on_ranks", run_here)
    settings = [f"model={model}", "method=osd", f"draft.model={model}", "tensor_parallel=2"]
    lines = bench(easyspec, tmp_path, logs / "eval.jsonl", *settings)
    assert re.findall(r"groups of (\d): [\d.]+ ms a chain", "\n".join(lines)) == ["1", "2", "4"]


def test_traces_are_generated_only_once(model, logs, tmp_path):
    def recorded(count):
        bench_model = BenchModel(Config(model=str(model)))
        examples = recorded_examples(bench_model, tmp_path, str(logs / "eval.jsonl"), count)
        return [example.trace for example in examples]

    first, more = recorded(2), recorded(4)
    assert more[:2] == first
    assert len({tuple(trace.prompt) for trace in more}) == 4


def test_a_drafter_saved_by_release_0_1_loads_and_other_pickles_do_not(tmp_path):
    saved = DrafterWeights(b"weights", "target"), [Trace("id", "default", 1, [1, 2], 1, 0, 0)]
    today = f"{DrafterWeights.__module__}\nDrafterWeights".encode()
    content = pickle.dumps(saved, protocol=3)  # which spells a class in two lines of text
    assert today in content
    file = tmp_path / "saved"
    file.write_bytes(content.replace(today, b"serving.models.drafter\nDrafter"))
    assert SavedDrafter.load(file) == saved
    file.write_bytes(pickle.dumps((Path("elsewhere"), [])))
    with pytest.raises(UserError, match="holds a pathlib"):
        SavedDrafter.load(file)


def test_step_cost_times_each_way_of_drafting_at_each_load(bench, model, logs, tmp_path):
    state = tmp_path / "state.json"
    arguments = [logs / "learn.jsonl", logs / "eval.jsonl", "--state", state, f"model={model}"]
    _, *lines = bench(step_cost, *arguments, "--clients", 1, 4, "limit=8")
    table = [line.split() for line in lines]
    assert [row[1:3] for row in table] == [
        [n, way] for n in "14" for way in ("C", "Python", "none")
    ]
    assert table[2][3] == "1.0", "plain decoding has one row for each client"
    for *_, draft, learn, rest, drafter, forward in table:
        assert min(map(float, [draft, learn, rest, forward])) > 0 == float(drafter)
    assert json.loads(state.read_text())["history"]["default"]
    state.write_text("[]")
    with pytest.raises(UserError, match="not a state"):
        bench(step_cost, *arguments)


@pytest.mark.long
def test_host_step_serves_recordings_from_a_stub_device(bench, model, logs):
    files, options = [logs / "learn.jsonl", logs / "eval.jsonl"], ["--clients", 2, "limit=8"]
    _, line = bench(host_step, *files, *options, "--pass-ms=20", f"model={model}")
    clients, rows, tokens, _ = map(float, line.split())
    assert rows >= tokens >= clients == 2


@pytest.mark.long
def test_forecast_is_near_the_engine(bench, parrot, logs):
    (line,) = bench(accuracy, logs / "learn.jsonl", f"model={parrot}", "limit=32")
    found = re.fullmatch(r"learn.jsonl: engine (.+), forecast (.+), .+%", line)
    assert float(found[1]) > 1.2
    assert float(found[2]) == pytest.approx(float(found[1]), rel=0.1)
