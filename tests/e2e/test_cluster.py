"""One real Ray job on two hosts: two replicas of two ranks, and a trainer on the second host.

Only the first host has the model's folder and home. The tests run in order.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest

from pipeline.traffic.demo_workload import demo_workload
from tests.support.cluster import HEAD, WORKER, Cluster, private_network
from tests.support.servers import QUICK, UNTUNED, steady_traffic, wait_for, write

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and (os.getuid() or not shutil.which("ip")),
    reason="needs root and ip, to make hosts",
)

LESSONS = [
    request.body | {"max_tokens": 16, "temperature": 0} for request in demo_workload(32, 2)[0]
]
LEARNING = [*QUICK, "train.epochs=16", "train.learning_rate=0.01", "train.vocabulary=512"]
LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True, "learn": False, "stream": True}
LONG |= {"n": 12, "speculation": False}


class Job:
    def __init__(self, cluster):
        self.cluster = cluster
        self.http = httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, trust_env=False)

    def is_healthy(self):
        assert self.cluster.state("serve") in ("PENDING", "RUNNING")
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success

    def status(self):
        return self.http.get("/admin/status").json()

    def chat(self, body, **options):
        reply = self.http.post("/v1/chat/completions", json=body | options)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    def replicas(self, key):
        return {replica["node"]: replica[key] for replica in self.status()["replicas"]}

    def versions(self):
        return list(self.replicas("drafter").values())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with private_network():
        cluster = Cluster(tmp_path_factory.mktemp("cluster"), tmp_path_factory.getbasetemp())
        try:
            cluster.start(head_cpus=2, worker_cpus=3)
            (cluster.folder / "job" / "pipeline.py").write_text("raise SystemExit('not ours')")
            yield cluster
        finally:
            cluster.stop()


def services(cluster):
    return [
        "placement=cluster",
        f"redis.url={cluster.redis_url}",
        f"mlflow.uri={cluster.mlflow.url}",
    ]


@pytest.fixture(scope="module")
def job(cluster, parrot):
    options = [
        *LEARNING,
        UNTUNED,
        "draft.max_rows=4",
    ]
    options += ["tensor_parallel=2", "placement.trial_seconds=8", f"home={cluster.folder}/home"]
    cluster.submit("serve", "serve", f"model={parrot}", *services(cluster), *options)
    try:
        wait_for((job := Job(cluster)).is_healthy, 400, "the job")
        with ThreadPoolExecutor(4) as pool:
            job.plain = list(pool.map(lambda body: job.chat(body, speculation=False), LESSONS))
        job.first_versions = wait_for(lambda: any(v := job.versions()) and v, 200, "a promotion")
        wait_for(lambda: job.status()["trainer"]["state"] == "waiting", 200, "training to end")
        wait_for(lambda: len(set(job.versions())) == 1, 60, "the end of its trial")
        yield job
    finally:
        print(cluster.log("serve"))


def test_a_drafter_trained_on_one_node_serves_on_the_other_and_one_replica_tries_it_first(job):
    assert job.cluster.worker.processes("TrainerActor")
    assert not job.cluster.head.processes("TrainerActor")
    assert job.first_versions[0] > (job.first_versions[1] or 0)
    assert all(
        job.replicas(key)[n] for key in ("generated_tokens", "drafter") for n in (HEAD, WORKER)
    )
    status = job.status()
    assert status["traces"]["stored"] == len(LESSONS) and not any(status["parts"].values())
    indexed = set(job.replicas("index_tokens").values())
    assert len(indexed) == 1 and indexed.pop() > 16 * len(LESSONS), "each has the other's replies"
    assert list((job.cluster.folder / "home" / "trainer").glob("*.safetensors"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job.chat, LESSONS[:4])) == job.plain[:4]
    assert job.status()["drafter"]["right"]
    assert 'draftloop:replicas{engine="0"' in job.http.get("/metrics").text


@pytest.mark.long
def test_a_job_that_the_cluster_cannot_hold_fails_and_says_what_is_missing(job):
    cluster = job.cluster
    cluster.submit("big", "serve", "port=0", *services(cluster), "placement.device=gpu")
    wait_for(lambda: cluster.state("big") == "FAILED", 100, "the refusal")
    assert "needs 3 GPUs" in cluster.log("big") and "has 0 free: 3 missing" in cluster.log("big")


def load(job):
    return steady_traffic(partial(job.chat, learn=False), LESSONS, job.plain, pause=2.5)


@pytest.mark.parametrize(
    "part",
    [
        *(pytest.param(actor, marks=pytest.mark.long) for actor in ("RankActor", "ServeReplica")),
        "node",
    ],
)
def test_a_kill_under_load_fails_only_streams_that_had_begun(job, part):
    cluster, before = job.cluster, job.status()
    champion, (engine,) = before["drafter"]["version"], cluster.worker.processes("EngineActor")
    request = {"method": "POST", "url": "/v1/completions", "json": LONG}
    with load(job), ThreadPoolExecutor(4) as pool:
        with job.http.stream(**request) as one, job.http.stream(**request) as two:
            engine.suspend()  # so that it is sure to hold requests when the kill comes
            held = pool.map(partial(job.chat, learn=False), LESSONS[:4])
            assert len(job.versions()) == 2, "a frozen replica holds up no status"
            if part == "node":
                cluster.worker.kill()
            else:
                cluster.worker.processes(part)[0].kill()
                with suppress(psutil.NoSuchProcess):
                    engine.resume()
            lines = zip(one.iter_lines(), two.iter_lines(), strict=False)
            assert any("a replica ended" in "".join(pair) for pair in lines)
        assert list(held) == job.plain[:4]
        wait_for(lambda: job.status()["parts"]["replicas"], 60, "the loss to show")
        assert job.is_healthy()
        if part == "node":
            cluster.add_worker(3)
        wait_for(lambda: len(job.versions()) == 2, 300, "a new replica")

        def serves():
            assert list(pool.map(partial(job.chat, learn=False), LESSONS[:4])) == job.plain[:4]
            return job.replicas("generated_tokens")[WORKER]

        wait_for(serves, 60, "it to be given requests")
    wait_for(lambda: not job.status()["engine"]["running"], 10, "the hang-up to end the other")
    assert all(version >= champion for version in job.replicas("drafter").values())
    assert job.replicas("index_tokens")[WORKER] >= before["index"]["tokens"]
    assert job.status()["engine"]["generated_tokens"] > before["engine"]["generated_tokens"]


@pytest.mark.long
def test_a_new_hub_finds_the_replicas_and_an_erasure_reaches_them_all(job):
    (hub,) = job.cluster.head.processes("ReplicaCoordinator")
    with load(job):
        hub.kill()
        wait_for(
            lambda: job.cluster.head.processes("ReplicaCoordinator") not in ([], [hub]),
            60,
            "a new hub",
        )
        wait_for(lambda: job.status()["engine"]["restarts"] == 0, 100, "its status")
        wait_for(lambda: len(job.replicas("drafter")) == 2, 60, "the replicas")
        assert job.http.delete("/admin/tenants/default").is_success
        wait_for(lambda: not job.status()["parts"]["erasure"], 200, "the erasure")
    assert job.replicas("index_tokens") == {HEAD: 0, WORKER: 0}
    assert job.replicas("drafter") == {HEAD: None, WORKER: None}
    assert job.status()["traces"]["stored"] == 0
    assert not list((job.cluster.folder / "home").rglob("*.safetensors"))


def stop_serving(cluster):
    def processes():
        hosts, names = (cluster.head, cluster.worker), ("Actor", "::Serve", "bin/draftloop")
        return [process for host in hosts for name in names for process in host.processes(name)]

    cluster.http.post("/jobs/serve/stop")
    wait_for(lambda: not processes(), 120, "every process to end")
    groups = cluster.http.get("/v0/placement_groups").json()["data"]["result"]["result"]
    assert all(group["state"] == "REMOVED" for group in groups)
    return groups


def test_stopping_the_job_frees_everything(job):
    """Even when the command has no time to clean up."""
    cluster = job.cluster
    for command in cluster.head.processes("bin/draftloop"):
        command.suspend()
    assert stop_serving(cluster)
    assert cluster.state("serve") == "STOPPED"
    assert "hunter2" not in cluster.log("serve").partition("\n")[2].replace(cluster.redis_url, "")


@pytest.mark.long
def test_learn_and_bench_run_as_jobs(cluster, parrot):
    stop_serving(cluster)
    for name, requests in zip(("lessons", "exam"), demo_workload(32, 2), strict=True):
        write(cluster.folder / "job" / name, requests)
    common = [f"model={parrot}", *services(cluster), "placement.replicas=1", *LEARNING]
    common += [f"home={cluster.folder}/learned"]
    bench = ["eval=exam", "eval_limit=2", "clients=1", "temperature=0"]
    for command, options, said in [
        ("learn", ["traffic=lessons"], "promoted as version"),
        ("bench", bench, "identical to plain decoding's in all 2 replies"),
    ]:
        cluster.submit(command, command, *common, *options)
        wait_for(lambda job=command: cluster.state(job) in ("SUCCEEDED", "FAILED"), 400, command)
        print(log := cluster.log(command))
        assert cluster.state(command) == "SUCCEEDED" and said in log
    assert "Drafting with version" in cluster.log("bench")
