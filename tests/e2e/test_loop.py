"""The whole loop, on real weights, Ray, Redis, DeepSpeed and MLflow."""

import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from conf.errors import UserError
from datastore.registry.model_registry import Registry
from pipeline.cli import entrypoint
from pipeline.traffic.demo_workload import demo_workload
from tests.support.models import SMALL
from tests.support.servers import (
    COMMAND,
    QUICK,
    UNTUNED,
    Server,
    draftloop,
    environment,
    wait_for,
    write,
)


def test_it_learns_while_serving_and_a_restart_keeps_it_all(tmp_path, smol, capsys, monkeypatch):
    lessons, exam = ([r.body | {"max_tokens": 32} for r in part] for part in demo_workload(40, 3))
    exam = [body | {"learn": False} for body in exam]
    exam += [body | {"temperature": 0.8, "seed": 7} for body in exam]
    home = tmp_path / "home"
    with Server(SMALL, home, *QUICK, "train.share=0.5") as server, ThreadPoolExecutor(9) as pool:

        def sit_exam():
            assert [server.chat(body) for body in exam] == plain
            assert list(pool.map(server.chat, exam)) == plain

        plain = [server.chat(body, speculation=False) for body in exam]
        sit_exam()
        server.chat(lessons[0])  # alone: the tuner learns nothing beside a request that opts out
        promoted = threading.Event()

        def keep_busy():
            while not promoted.is_set():
                assert server.chat(exam[3]) == plain[3]

        busy = pool.submit(keep_busy)  # so the swap happens under a request, and never when idle
        try:
            list(pool.map(server.chat, lessons[1:]))
            wait_for(lambda: server.status()["drafter"]["version"], 500, "a promotion")
        finally:
            promoted.set()
        busy.result()
        wait_for(lambda: server.status()["trainer"]["state"] == "waiting", 200, "training to end")
        sit_exam()
        before = server.status()
        assert before["speculation"]["accepted"]
        assert before["traces"]["stored"] == 40
        assert server.stop() == 0
    assert "Traceback" not in server.log

    registry = Registry(None, home, smol.fingerprint)
    champion = registry.version(registry.serving()[1])
    assert int(champion.tags["traces"]) >= 12 and champion.tags["last_trace"] > "2026"
    assert json.loads(champion.tags["config"])["train"]["epochs"] == 8
    assert champion.number == before["drafter"]["version"]
    assert len(registry._client.get_metric_history(champion.run_id, "loss")) >= 4
    scores = registry._client.get_metric_history(champion.run_id, "candidate_tokens_per_pass")
    assert len(scores) == len(before["trainer"]["candidates"])

    with (
        Server(SMALL, home, *QUICK, "train.min_traces=1000", UNTUNED) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        read = before["trainer"]["training_traces"]
        wait_for(
            lambda: server.status()["trainer"].get("training_traces") == read, 60, "the traces"
        )
        time.sleep(1)  # for any held-out ones after those
        after = server.status()
        assert after["drafter"]["version"] == champion.number
        for key in ("index", "traces"):
            assert after[key] == before[key]
        for key in ("steps", "steps_owed"):
            assert after["trainer"][key] == before["trainer"][key]
        assert after["tuner"]["arms"] == before["tuner"]["arms"] != {}
        sit_exam()
        assert server.status()["speculation"]["by_source"].keys() >= {"history", "head"}

        def drafters(*arguments, serves):
            """In this process, to spare each call its imports."""
            try:
                said = (
                    entrypoint.run_command("drafters", [*arguments, f"home={home}"])
                    or capsys.readouterr().out
                )
            except UserError as error:
                said = str(error)
            wait_for(lambda: server.status()["drafter"]["version"] == serves, 30, arguments)
            assert server.chat(exam[3]) == plain[3]
            return said

        monkeypatch.chdir(tmp_path)
        newest = champion.number
        drafters("rollback", serves=newest - 1 or None)
        drafters("pin", f"version={newest}", serves=newest)
        assert "is pinned" in drafters("rollback", serves=newest)
        assert "there is no version 99" in drafters("pin", "version=99", serves=newest)
        assert "pinned, rolled back by hand" in draftloop("drafters", "list", f"home={home}").stdout
        drafters("export", "out=my head", serves=newest)
        assert (tmp_path / "my head" / "model.safetensors").exists()
        assert "not an empty folder" in drafters("export", "out=my head", serves=newest)
        drafters("unpin", serves=newest - 1 or None)


@pytest.mark.long
def test_learn_then_bench_on_that_home(tmp_path, smol):
    lessons, exam = demo_workload(32, 3)
    traffic = write(tmp_path / "Données (mai).jsonl", lessons)
    with traffic.open("a") as file:
        file.write('{"broken\n{"messages": [{"role": "wizard", "content": "hi"}]}\n')
    common = [f"model={SMALL}", "home=my home", *QUICK]
    learned = draftloop("learn", f"traffic={traffic.name}", *common, cwd=tmp_path)
    assert learned.returncode == 0, learned.stderr
    assert "Skipped line 33" in learned.stderr and "Skipped line 34" in learned.stderr
    assert "promoted as version 1" in learned.stdout

    peers = ["transformers", "transformers:lookup", f"transformers:assisted:{SMALL}"]
    options = [f"eval={write(tmp_path / 'eval.jsonl', exam)}", "eval_limit=3", "clients=[1,2]"]
    options += [UNTUNED, "temperature=0", f"peers=[{','.join(peers)}]"]
    bench = draftloop("bench", *options, *common, cwd=tmp_path)
    assert bench.returncode == 0, bench.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    rows, in_pairs = (cell["contestants"] for cell in report["cells"])
    assert rows["learned"]["tokens_per_pass"] > rows["cold"]["tokens_per_pass"] >= 1
    assert rows["plain"]["tokens_per_pass"] == rows["plain"]["rows_per_pass"] == 1
    assert rows["plain"]["peak_bytes"] > 269e6  # the weights
    assert [row["same_text"] for row in rows.values()][:4] == [3] * 4
    assert [row["same_text"] for row in in_pairs.values()] == [6] * 4
    assert [name.split()[0] for name in rows][4:] == peers
    assert report["status"]["traces"]["stored"] == 32, "nothing may learn from the eval requests"
    run = bench.stdout.split("Logged the MLflow run ")[1].split()[0]
    client = Registry(None, tmp_path / "my home", smol.fingerprint)._client
    assert {m.step: m.value for m in client.get_metric_history(run, "cold/0/speed_up")} == {
        1: rows["cold"]["speed_up"]["ratio"],
        2: in_pairs["cold"]["speed_up"]["ratio"],
    }


@pytest.mark.long
def test_an_interrupted_demo_resumes_against_a_warmed_peer(tiny_chat, tmp_path):
    with Server(tiny_chat, tmp_path / "peer", "method=plain") as peer:
        options = ["demo", f"model={tiny_chat}", "limit=8", "eval_limit=2", "home=home"]
        options += ["temperature=[0,0.7]", f"warm_peers=[{peer.url}/v1]"]
        with subprocess.Popen([COMMAND, *options], cwd=tmp_path, env=environment()) as first:
            try:
                wait_for((tmp_path / "home" / "bench.json").exists, 200, "the learning")
            finally:
                first.terminate()
        assert first.returncode == 130
        demo = draftloop(*options, cwd=tmp_path)
        assert peer.status()["traces"]["stored"] == 8 + 1 + 4  # lessons, warm-up, exam
    assert demo.returncode == 0, demo.stderr
    assert "identical to plain decoding's in all 4 replies" in demo.stdout
    report = json.loads((tmp_path / "draftloop-demo.json").read_text())
    assert report["status"]["traces"]["stored"] == 8, "the lessons were played twice"
    assert [cell["contestants"][f"{peer.url}/v1"]["same_text"] for cell in report["cells"]] == [
        2,
        2,
    ]
    assert (tmp_path / "draftloop-demo.png").read_bytes().startswith(b"\x89PNG")
