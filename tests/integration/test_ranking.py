"""`bench methods=…`, and the files that it and the retrieval methods read."""

import json

import pytest

from conf.errors import UserError
from pipeline.bench.methods.leaderboard import winner
from pipeline.bench.methods.presets import choose_presets
from pipeline.cli import entrypoint
from pipeline.cli.config import load_config
from pipeline.traffic.corpus import read_corpus
from pipeline.traffic.demo_workload import demo_workload
from serving.tokenizer.tokenizer import Tokenizer
from tests.support.servers import write


@pytest.mark.long
def test_it_ranks_methods_on_spec_benchs_questions(parrot, tmp_path, capsys):
    train_set, eval_set = demo_workload(48, 4)
    questions = [
        {"question_id": n, "turns": [r.body["messages"][-1]["content"], "And?"], "max_tokens": 24}
        for n, r in enumerate(eval_set)
    ]
    (tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, questions)))
    files = [f"learn={write(tmp_path / 'log', train_set)}", f"eval={tmp_path}/question.jsonl"]
    options = [
        f"model={parrot}",
        f"out={tmp_path}/out.json",
        "train_seconds=0.5",
        "gate.hold_out=0.3",
    ]
    entrypoint.run_command(
        "bench", ["methods=rest,medusa,prompt-lookup,aded,dresd", *files, *options]
    )
    report = json.loads((tmp_path / "out.json").read_text())
    results = report["methods"]
    assert {name for name, result in results.items() if not result["replayed"]} == {"auto", "aded"}
    assert ["speed_up" in result for result in results.values()] == [True] * 4 + [False] * 2
    assert all(results[name]["tokens_per_pass"] > 1 for name in ("rest", "aded", "dresd"))
    assert {name for name, result in results.items() if result["train_seconds"]} == {
        "auto",
        "medusa",
    }
    assert 0 < results["prompt-lookup"]["bytes"] < 10_000 < results["aded"]["bytes"] < 1_000_000
    printed = capsys.readouterr().out
    assert all(f"~{result['estimate']:.2f}" in printed for result in results.values())
    assert f"draftloop serve {' '.join(report['use'])}" in printed
    load_config(report["use"])
    with pytest.raises(UserError, match="with methods needs at least three"):
        entrypoint.run_command("bench", ["methods=rest", "eval_limit=2", *files])


@pytest.mark.long
def test_all_means_every_preset_that_can_run():
    alone = choose_presets(load_config(["methods=all"]))
    assert {"auto", "swift", "rest"} <= alone.keys()
    assert "pearl" not in alone
    with_model = choose_presets(load_config(["methods=pearl", "draft.model=small"]))
    assert [preset.draft.model for preset in with_model.values()] == [None, "small"]
    for settings, message in [
        ("methods=pearl", "draft.model=NAME is needed"),
        ("methods=magic draft.model=x", "unknown method"),
        ("methods=rest clients=4", "takes no clients"),
    ]:
        with pytest.raises(UserError, match=message):
            choose_presets(load_config(settings.split()))


def test_the_default_stands_unless_it_is_beaten_beyond_the_noise():
    results = {"auto": {}, "lucky": {"against_auto": {"ratio": 1.3, "low": 0.9}}}
    assert winner(results) == "auto"
    assert winner(results | {"sure": {"against_auto": {"ratio": 1.1, "low": 1.05}}}) == "sure"


def test_a_corpus_reads_alike_however_it_was_saved(smol, tmp_path):
    text = "def café():\n    return 1\n"
    tokenizer = Tokenizer(smol.folder)
    (tmp_path / "a.py").write_text(text)
    clean = read_corpus(str(tmp_path / "a.py"), tokenizer).tolist()
    (tmp_path / "b.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "c.py").write_bytes(text.encode("utf-16"))
    (tmp_path / ".env").write_text("KEY=secret")
    (tmp_path / "d.so").write_bytes(b"\x7fELF\0\0")
    (tmp_path / "e").symlink_to("nowhere")
    (tmp_path / "empty").mkdir()
    assert read_corpus(str(tmp_path), tokenizer).tolist() == [-1, *clean[1:] * 3]
    for name, message in [
        ("d.so", "is not text"),
        ("empty", "holds no text"),
        ("x", "there is no"),
    ]:
        with pytest.raises(UserError, match=message):
            read_corpus(str(tmp_path / name), tokenizer)
