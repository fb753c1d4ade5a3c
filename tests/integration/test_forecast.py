"""`draftloop forecast`, against the engine."""

import json
import shutil

import pytest

from conf.errors import UserError
from conf.schema import DraftConfig
from pipeline.bench.workload import to_engine_request
from pipeline.cli.config import load_config
from pipeline.cli.entrypoint import run_command
from pipeline.forecast import curves
from pipeline.launch.model import open_model
from tests.support.engines import CheckedLLM
from tests.support.servers import chat_requests, write_log

SYSTEM = {"role": "system", "content": "[bold]$x^$ is\x1b text"}


@pytest.fixture(scope="module")
def served(parrot, tmp_path_factory):
    """A log of an engine's replies, and its tokens a pass over the second half."""
    model = open_model(load_config([f"model={parrot}"]))
    llm = CheckedLLM(model.checkpoint, draft=DraftConfig(("request", "history"), 8, tune=False))
    records = []
    for number, body in enumerate(chat_requests(40, max_tokens=24)):
        if number == 20:
            before = llm.engine.counts.copy()
        if number % 4 == 0:
            body["messages"] = [SYSTEM, body["messages"][-1]]
        sampled = body | {"temperature": 0, "repetition_penalty": 1.5}
        (reply,) = llm.run(to_engine_request(sampled, model.served))
        records.append({"request": body, "response": model.served.tokenizer.decode(reply.tokens)})
    counts = llm.engine.counts - before
    log = write_log(tmp_path_factory.mktemp("forecast") / "log", [*records, {"prompt": "alone"}])
    return log, counts["tokens"] / counts["passes"]


def forecast(model, log, tmp_path, *options):
    arguments = [f"traffic={log}", f"out={tmp_path}/f.json", "draft.max_rows=8", *options]
    run_command("forecast", [str(model), *arguments])
    return json.loads((tmp_path / "f.json").read_text())


def test_the_tokenizer_alone_foretells_the_engines_tokens_a_pass(served, parrot, tmp_path, capsys):
    log, tokens_per_pass = served
    (tokenizer := tmp_path / "tokenizer").mkdir()
    for file in [*parrot.glob("tokenizer*"), parrot / "config.json"]:
        shutil.copy(file, tokenizer)
    report = forecast(tokenizer, log, tmp_path)
    last = report["kinds"]["all traffic"]["curve"][-1]
    assert tokens_per_pass > 1.3
    assert last["tokens_per_pass"] == pytest.approx(tokens_per_pass, rel=0.1)
    assert last["tokens_per_pass"] > last["speed_up"]["a GPU"] > last["speed_up"]["a CPU"] > 1
    printed = capsys.readouterr().out
    assert 'chat: "[bold]$x^$ is text…"' in printed
    assert "1 skipped: it has no logged reply" in printed
    assert (tmp_path / "f.png").stat().st_size


def test_the_weights_add_this_machines_costs_and_the_drafter(served, parrot, tmp_path, capsys):
    report = forecast(parrot, served[0], tmp_path, "row_costs=[10,90]")
    assert list(report["row_costs"]) == ["your server", "this machine"]
    assert report["kinds"]["all traffic"]["curve"][-1]["speed_up"]["your server"] == 1
    assert "would also draft with a new head" in capsys.readouterr().out


def test_a_long_logs_last_stage_is_its_second_half():
    assert curves.stage_ends(100_000)[-3:] == [25_000, 50_000, 100_000]
    assert curves.stage_ends(5) == [5]


def test_a_log_without_replies_is_refused_at_once(tmp_path):
    with pytest.raises(UserError, match="holds no reply"):
        forecast("a/b", write_log(tmp_path / "log", chat_requests(2)), tmp_path)
