"""One real Ray job on two hosts: two replicas of two ranks, and a trainer on the second host.

Only the first host has the model's folder and home. The tests run in order.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests.support.cluster import (
    HEAD,
    NEEDS_HOSTS,
    PASSWORD,
    WORKER,
    Cluster,
    ServeJob,
    private_network,
)
from tests.support.servers import (
    QUICK_TINY,
    TIMEOUT,
    UNTUNED,
    Endpoint,
    chat_requests,
    steady_traffic,
    wait_for,
    write_log,
)

pytestmark = [pytest.mark.long, NEEDS_HOSTS]

REQUESTS = chat_requests(34)
TRAIN_SET, EVAL_SET = REQUESTS[:32], REQUESTS[32:]
LONG_STREAM = {
    "prompt": "a",
    "n": 12,
    "max_tokens": 600,
    "ignore_eos": True,
    "stream": True,
    "learn": False,
    "speculation": False,
}


class ReplicatedJob(ServeJob):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.plain = []  # the train set's texts under plain decoding
        self.first_versions = []  # each replica's drafter, just after the first promotion

    def by_node(self, key):
        return {replica["node"]: replica[key] for replica in self.status()["replicas"]}

    def versions(self):
        return list(self.by_node("drafter").values())

    def background_traffic(self):
        return steady_traffic(partial(self.chat, learn=False), TRAIN_SET, self.plain, pause=2.5)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with private_network():
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), hidden=tmp_path_factory.getbasetemp())
        try:
            cluster.start(head_cpus=2, worker_cpus=[3])
            (cluster.working_dir / "pipeline.py").write_text("raise SystemExit('not ours')")
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(scope="module")
def job(cluster, tiny_bigram):
    """The job, once it has learned a drafter and both replicas serve with it."""
    options = [f"model={tiny_bigram}", f"home={cluster.folder}/home", *QUICK_TINY, UNTUNED]
    options += ["draft.max_rows=4", "tensor_parallel=2", "placement.trial_seconds=5"]
    options += ["placement.front_ends=2", "host=0.0.0.0", "api.open=true"]
    cluster.submit("serve", "serve", *options)
    job = ReplicatedJob(cluster)

    def promoted_versions():
        versions = job.versions()
        return versions if any(versions) else None

    try:
        wait_for(job.is_healthy, 2 * TIMEOUT, "the job")
        job.plain = job.chat_at_once(TRAIN_SET, speculation=False)
        job.first_versions = wait_for(promoted_versions, TIMEOUT, "a promotion")
        job.wait_for_idle_trainer(traces=len(TRAIN_SET))
        wait_for(lambda: len(set(job.versions())) == 1, 60, "the end of its trial")
        yield job
    finally:
        print(cluster.log("serve"))


def test_a_drafter_trained_on_one_node_serves_on_both_and_one_replica_tries_it_first(cluster, job):
    assert cluster.worker.processes("TrainerActor")
    assert not cluster.head.processes("TrainerActor")
    oldest, other = job.first_versions
    assert oldest > (other or 0)
    for node in (HEAD, WORKER):
        assert job.by_node("generated_tokens")[node]
        assert job.by_node("drafter")[node]
    status = job.status()
    assert status["traces"]["stored"] == len(TRAIN_SET)
    assert not any(status["parts"].values())
    indexed = job.by_node("index_tokens")
    assert indexed[HEAD] == indexed[WORKER] > 16 * len(TRAIN_SET), "each has the other's replies"
    assert list((cluster.folder / "home" / "trainer").glob("*.safetensors"))
    in_home = list((cluster.folder / "home" / "features").iterdir())
    assert len(in_home) == status["trainer"]["held_out_traces"], "the rest stay on the replicas"
    assert job.chat_at_once(TRAIN_SET[:4]) == job.plain[:4]
    assert job.status()["drafter"]["right"]
    assert 'draftloop:replicas{engine="0"' in job.http.get("/metrics").text


def test_each_node_has_a_front_end_which_is_replaced_if_it_is_killed(cluster, job):
    other = Endpoint(f"http://{WORKER}:8000")

    def finished(endpoint):
        lines = endpoint.http.get("/metrics").text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith("vllm:request_success_t"))

    assert other.chat(TRAIN_SET[0], learn=False) == job.plain[0]
    total = finished(other)
    assert total > len(TRAIN_SET), "with the requests that the head's front end had"
    (front_end,) = cluster.worker.processes("FrontEndActor")
    front_end.kill()
    wait_for(lambda: job.status()["parts"]["front_ends"], 30, "the loss to show")
    wait_for(other.is_healthy, TIMEOUT, "a new front end")
    assert other.chat(TRAIN_SET[1], learn=False) == job.plain[1]
    assert finished(other) == total + 1


def test_a_job_that_the_cluster_cannot_hold_fails_and_says_what_is_missing(cluster, job):
    cluster.submit("big", "serve", "port=0", "placement.device=gpu")
    wait_for(lambda: cluster.state("big") == "FAILED", TIMEOUT, "the refusal")
    assert "needs 3 GPUs" in cluster.log("big")
    assert "has 0 free: 3 missing" in cluster.log("big")


@pytest.mark.parametrize("victim", ["RankActor", "ServeReplica", "node"])
def test_a_kill_under_load_fails_only_streams_that_had_begun(cluster, job, victim):
    before = job.status()
    (engine,) = cluster.worker.processes("EngineActor")
    long_stream = partial(job.http.stream, "POST", "/v1/completions", json=LONG_STREAM)

    def new_replica_serves():
        assert job.chat_at_once(TRAIN_SET[:4], learn=False) == job.plain[:4]
        return job.by_node("generated_tokens")[WORKER]

    with job.background_traffic(), ThreadPoolExecutor() as pool:
        with long_stream() as one, long_stream() as two:  # one on each replica
            engine.suspend()  # so that it is sure to hold requests when the kill comes
            held = pool.submit(job.chat_at_once, TRAIN_SET[:4], learn=False)
            assert len(job.versions()) == 2, "a frozen replica holds up no status"
            if victim == "node":
                cluster.worker.kill()
            else:
                cluster.worker.processes(victim)[0].kill()
                with suppress(psutil.NoSuchProcess):
                    engine.resume()
            lines = zip(one.iter_lines(), two.iter_lines(), strict=False)
            assert any("a replica ended" in "".join(pair) for pair in lines)
        wait_for(lambda: job.status()["parts"]["replicas"], 60, "the loss to show")
        assert job.is_healthy()
        assert held.result() == job.plain[:4]

        if victim == "node":
            cluster.add_worker(cpus=3)
        wait_for(lambda: len(job.versions()) == 2, TIMEOUT, "a new replica")
        wait_for(new_replica_serves, 60, "it to be given requests")

    wait_for(lambda: not job.status()["engine"]["running"], 10, "the hang-up to end the other")
    assert all(version >= before["drafter"]["version"] for version in job.versions())
    assert job.by_node("index_tokens")[WORKER] >= before["index"]["tokens"]
    assert job.status()["engine"]["generated_tokens"] > before["engine"]["generated_tokens"]


def test_a_new_coordinator_finds_the_replicas_and_an_erasure_reaches_them_all(cluster, job):
    coordinators = partial(cluster.head.processes, "ReplicaCoordinator")
    (old,) = coordinators()
    with job.background_traffic():
        old.kill()
        wait_for(lambda: coordinators() not in ([], [old]), 60, "a new coordinator")
        wait_for(lambda: job.status()["engine"]["restarts"] == 0, 100, "its status")
        wait_for(lambda: len(job.versions()) == 2, 60, "the replicas")
        assert job.http.delete("/admin/tenants/default").is_success
        wait_for(lambda: not job.status()["parts"]["erasure"], TIMEOUT, "the erasure")
    assert job.by_node("index_tokens") == {HEAD: 0, WORKER: 0}
    assert job.by_node("drafter") == {HEAD: None, WORKER: None}
    assert job.status()["traces"]["stored"] == 0
    assert not list((cluster.folder / "home").rglob("*.safetensors"))


def stop_serving(cluster):
    """Stop the job, and wait until none of its processes is left."""

    def processes():
        return [
            process
            for host in (cluster.head, cluster.worker)
            for name in ("Actor", "ReplicaCoordinator", "::Serve", "bin/draftloop")
            for process in host.processes(name)
        ]

    cluster.http.post("/jobs/serve/stop")
    wait_for(lambda: not processes(), 120, "every process to end")


def test_stopping_the_job_frees_everything_even_if_the_command_cannot_clean_up(cluster, job):
    for command in cluster.head.processes("bin/draftloop"):
        command.suspend()
    stop_serving(cluster)
    groups = cluster.http.get("/v0/placement_groups").json()["data"]["result"]["result"]
    assert {group["state"] for group in groups} == {"REMOVED"}
    assert cluster.state("serve") == "STOPPED"


def test_redis_password_is_in_no_log_and_no_listing_of_jobs(cluster, job):
    log = cluster.log("serve")
    listing = cluster.http.get("/jobs/").text
    files = cluster.ray_logs()
    # Each shows the job's command line, so a password in that would be found.
    assert "secrets.yaml" in log
    assert "secrets.yaml" in listing
    assert any(b"secrets.yaml" in content for content in files.values())

    assert PASSWORD not in log
    assert PASSWORD not in listing
    assert [file for file, content in files.items() if PASSWORD.encode() in content] == []


def run_job(cluster, command, *options):
    """Run a command as a job until it has succeeded, and return its log."""
    cluster.submit(command, command, *options)
    wait_for(lambda: cluster.state(command) in ("SUCCEEDED", "FAILED"), 2 * TIMEOUT, command)
    log = cluster.log(command)
    assert cluster.state(command) == "SUCCEEDED", log
    assert PASSWORD not in log
    return log


def test_learn_and_bench_run_as_jobs(cluster, tiny_bigram):
    stop_serving(cluster)
    write_log(cluster.working_dir / "train.jsonl", TRAIN_SET)
    write_log(cluster.working_dir / "eval.jsonl", EVAL_SET)
    common = [f"model={tiny_bigram}", f"home={cluster.folder}/learned", *QUICK_TINY]
    common.append("placement.replicas=1")

    log = run_job(cluster, "learn", *common, "traffic=train.jsonl")
    assert "promoted as version" in log

    options = ["eval=eval.jsonl", "eval_limit=2", "clients=1", "temperature=0"]
    log = run_job(cluster, "bench", *common, *options)
    assert "identical to plain decoding's in all 2 replies" in log
    assert "Drafting with version" in log
