"""The commands that run to an end: `learn`, `bench`, its sweeps and `demo`."""

import json
import subprocess

import pytest

from datastore.registry.model_registry import Registry
from datastore.traces.redis_server import private_redis
from datastore.traces.redis_stream import connect
from serving.models.loader.loading import open_checkpoint
from tests.support.servers import (
    COMMAND,
    QUICK_TINY,
    TIMEOUT,
    UNTUNED,
    Server,
    chat_requests,
    draftloop,
    environment,
    wait_for,
    write_log,
)

pytestmark = pytest.mark.long

REQUESTS = chat_requests(35, max_tokens=24)
TRAIN_SET, EVAL_SET = REQUESTS[:32], REQUESTS[32:]
OURS = ["plain", "plain again", "cold", "indexes", "untrained", "learned"]


def test_bench_measures_the_home_that_learn_made(tiny_bigram, tmp_path):
    traffic = write_log(tmp_path / "Données (mai).jsonl", TRAIN_SET)
    with traffic.open("a") as log:
        log.write('{"broken\n{"messages": [{"role": "wizard", "content": "hi"}]}\n')
    common = [f"model={tiny_bigram}", "home=my home", *QUICK_TINY]
    learn = draftloop("learn", f"traffic={traffic.name}", *common, cwd=tmp_path)
    assert learn.returncode == 0, learn.stderr
    assert "Skipped line 33" in learn.stderr
    assert "Skipped line 34" in learn.stderr
    assert "promoted as version 1" in learn.stdout

    peers = ["transformers", "transformers:lookup", f"transformers:assisted:{tiny_bigram}"]
    options = [f"eval={write_log(tmp_path / 'eval.jsonl', EVAL_SET)}", "eval_limit=3"]
    options += ["clients=[1,2]", "temperature=0", f"peers=[{','.join(peers)}]", UNTUNED]
    bench = draftloop("bench", *options, *common, "ablations=true", cwd=tmp_path)
    assert bench.returncode == 0, bench.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    alone, in_pairs = (cell["contestants"] for cell in report["cells"])
    assert alone["learned"]["tokens_per_pass"] > alone["cold"]["tokens_per_pass"] >= 1
    assert alone["plain"]["tokens_per_pass"] == alone["plain"]["rows_per_pass"] == 1
    assert alone["plain"]["peak_bytes"] > 100e6  # importing torch takes more than that
    assert [alone[name]["same_text"] for name in OURS] == [3] * len(OURS)
    assert [figures["same_text"] for figures in in_pairs.values()] == [6] * len(OURS)
    assert alone["untrained"]["tokens_per_pass"] > alone["cold"]["tokens_per_pass"]
    assert "Decoding against indexes" in bench.stdout
    assert [name.split()[0] for name in alone][len(OURS) :] == peers
    assert report["status"]["traces"]["stored"] == 32, "nothing may learn from the eval requests"

    run = bench.stdout.split("Logged the MLflow run ")[1].split()[0]
    registry = Registry(None, tmp_path / "my home", open_checkpoint(str(tiny_bigram)).fingerprint)
    speed_ups = registry._client.get_metric_history(run, "cold/0/speed_up")
    assert {metric.step: metric.value for metric in speed_ups} == {
        1: alone["cold"]["speed_up"]["ratio"],
        2: in_pairs["cold"]["speed_up"]["ratio"],
    }


def test_a_sweep_leaves_only_its_results_in_outside_services(tiny_bigram, tmp_path):
    uri = f"sqlite:///{tmp_path}/runs.db"
    options = [f"model={tiny_bigram}", *QUICK_TINY, f"mlflow.uri={uri}", "mlflow.experiment=ranks"]
    options += [f"learn={write_log(tmp_path / 'train.jsonl', TRAIN_SET)}", "clients=1"]
    options += [f"eval={write_log(tmp_path / 'eval.jsonl', EVAL_SET[:2])}", "eval_limit=2"]
    with private_redis(tmp_path / "redis") as url:
        options.append(f"redis.url={url}")
        sweep = draftloop("bench", "--multirun", "tensor_parallel=1,2", *options, cwd=tmp_path)
        assert sweep.returncode == 0, sweep.stderr
        assert not connect(url).keys()

    for number in range(2):  # each run starts from nothing
        status = json.loads((tmp_path / f"report-{number}.json").read_text())["status"]
        assert status["traces"]["stored"] == 32
        assert 1 in [candidate["version"] for candidate in status["trainer"]["candidates"]]
    client = Registry(uri, tmp_path, "")._client
    runs = client.search_runs([client.get_experiment_by_name("ranks").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["tensor_parallel=1", "tensor_parallel=2"]
    assert not client.search_registered_models()


def test_an_interrupted_demo_resumes_against_a_warmed_peer(tiny_bigram, tmp_path):
    with Server(tiny_bigram, tmp_path / "peer", "method=plain") as peer:
        peer_url = f"{peer.url}/v1"
        options = ["demo", f"model={tiny_bigram}", "limit=8", "eval_limit=2", "home=home"]
        options += ["temperature=[0,0.7]", f"warm_peers=[{peer_url}]"]
        with subprocess.Popen([COMMAND, *options], cwd=tmp_path, env=environment()) as interrupted:
            try:
                wait_for((tmp_path / "home" / "bench.json").exists, TIMEOUT, "the learning to end")
            finally:
                interrupted.terminate()
        assert interrupted.returncode == 130
        demo = draftloop(*options, cwd=tmp_path)
        assert demo.returncode == 0, demo.stderr
        assert peer.status()["traces"]["stored"] == 8, "it learns from the train set alone"

    assert "identical to plain decoding's in all 4 replies" in demo.stdout
    report = json.loads((tmp_path / "draftloop-demo.json").read_text())
    assert report["status"]["traces"]["stored"] == 8, "the train set must be played only once"
    assert [cell["contestants"][peer_url]["same_text"] for cell in report["cells"]] == [2, 2]
    assert (tmp_path / "draftloop-demo.png").read_bytes().startswith(b"\x89PNG")
