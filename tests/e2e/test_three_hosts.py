"""One Ray job on three hosts, with its replica's ranks and its training workers each on several."""

import pytest

from tests.support.cluster import NEEDS_HOSTS, WORKERS, Cluster, ServeJob, private_network
from tests.support.servers import QUICK_TINY, TIMEOUT, UNTUNED, chat_requests, wait_for

pytestmark = [pytest.mark.long, NEEDS_HOSTS]

REQUESTS = chat_requests(32)
CPUS = 2  # of each host but the head, which has one: five devices, for three ranks and two workers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with private_network():
        cluster = Cluster(tmp_path_factory.mktemp("hosts"), hidden=tmp_path_factory.getbasetemp())
        try:
            cluster.start(head_cpus=1, worker_cpus=[CPUS, CPUS])
            yield cluster
        finally:
            cluster.stop()


def test_a_promotion_and_then_the_loss_of_each_host_but_the_head(cluster, tiny_bigram):
    options = [f"model={tiny_bigram}", f"home={cluster.folder}/home", *QUICK_TINY, UNTUNED]
    options += ["placement.replicas=1", "tensor_parallel=3", "train.workers=2", "draft.max_rows=4"]
    cluster.submit("serve", "serve", *options, "train.epochs=4")
    job = ServeJob(cluster)

    def hosts_of(*names):
        hosts = [cluster.head, *cluster.workers.values()]
        return [host for host in hosts if any(host.processes(name) for name in names)]

    try:
        wait_for(job.is_healthy, 2 * TIMEOUT, "the job")
        plain = job.chat_at_once(REQUESTS, speculation=False)
        job.wait_for_promotion()
        assert len(hosts_of("EngineActor", "RankActor")) >= 2
        assert len(hosts_of("TrainerActor", "WorkerActor")) == 2

        for address in WORKERS:
            cluster.workers[address].kill()
            cluster.add_worker(CPUS, address)

            def is_answered():
                """A request that hangs raises, at the client's timeout."""
                body = REQUESTS[0] | {"temperature": 0, "learn": False}
                reply = job.http.post("/v1/chat/completions", json=body, timeout=TIMEOUT)
                assert reply.status_code in (200, 503), reply.text
                return reply.is_success

            wait_for(is_answered, TIMEOUT, "the replica to be back")
            assert job.chat_at_once(REQUESTS[:4], learn=False) == plain[:4]
        wait_for(lambda: not any(job.status()["parts"].values()), TIMEOUT, "every part to be well")
        wait_for(job.drafter_version, TIMEOUT, "the drafter to be back")
    finally:
        print(cluster.log("serve"))
