from dataclasses import replace

import pytest

from actors.cluster.resources import plan_resources
from conf.errors import UserError
from pipeline.cli.config import load_config

SERVICES = "redis.url=redis://r mlflow.uri=http://m"
CPUS = {"CPU": 16}
GPUS = {"CPU": 64, "GPU": 8}


def plan(settings, *nodes, private=False, servers=1):
    """Plan for a command that runs on the first of the nodes."""
    config = load_config(settings.split())
    return plan_resources(config, dict(enumerate(nodes)), here=0, private=private, servers=servers)


def test_each_profile_reserves_what_it_says():
    cpu = plan("placement=cpu", GPUS)
    assert cpu.rank == {"CPU": 64}
    assert not cpu.trainer

    gpu = plan("placement=gpu", GPUS)
    assert gpu.rank["GPU"] + gpu.trainer["GPU"] == 1
    assert plan("", GPUS) == replace(gpu, requires_gpu=False)

    node8 = plan("placement=node8", GPUS)
    assert node8.ranks == 4
    assert not node8.anywhere

    cluster = plan(f"placement=cluster {SERVICES}", {}, GPUS)
    assert cluster.rank == cluster.trainer == {"GPU": 1, "CPU": 1}
    assert cluster.anywhere


def test_cores_are_divided_between_all_that_may_run():
    assert plan("tensor_parallel=2 placement.trainer=own", CPUS).cores == 5
    assert plan("placement.replicas=2 placement.max_replicas=4", CPUS).cores == 4
    assert plan(f"placement=cluster {SERVICES}", CPUS, CPUS).cores == 8
    assert plan("", CPUS, private=True, servers=2).cores == 16, "they take turns"
    assert plan("tensor_parallel=4", {"CPU": 2}, private=True).cores == 1


def test_ranks_are_split_across_nodes_only_if_they_have_to_be():
    cluster = f"placement=cluster {SERVICES} tensor_parallel=4 placement.replicas=2"
    six_gpus = {"CPU": 64, "GPU": 6}
    assert plan(cluster, six_gpus, six_gpus).ranks_fit_one_node
    assert not plan(cluster, six_gpus, {"CPU": 64, "GPU": 3}).ranks_fit_one_node
    assert not plan(f"{cluster} placement.max_replicas=3", six_gpus, six_gpus).ranks_fit_one_node


def test_a_benchmarks_two_servers_share_one_gpu():
    shared = plan("", {"CPU": 8, "GPU": 1}, servers=2)
    assert 2 * shared.rank["GPU"] + shared.trainer["GPU"] == 1
    assert shared.gpu_sharers == 2


@pytest.mark.parametrize(
    ("settings", "nodes", "message"),
    [
        ("placement=gpu", [CPUS, GPUS], "needs 1 GPU .* this node has 0 free: 1 missing"),
        (
            "placement=node8 placement.trainer=own",
            [GPUS],
            "9 GPUs .2 replicas of 4 ranks, and 1 tr",
        ),
        (f"placement=cluster {SERVICES} tensor_parallel=8", [GPUS] * 2, "cluster has 16 free: 1 m"),
        (f"placement=cluster {SERVICES} engine.threads=10", [CPUS] * 2, "has room for 2"),
        ("", [{}, CPUS], "needs 1 CPU"),
        ("placement=cluster redis.url=redis://r", [CPUS], "tracking server"),
        ("placement.max_replicas=2", [CPUS], "need placement.replicas"),
        ("placement.replicas=3 placement.max_replicas=2", [CPUS], "is less than"),
        ("placement=gpu engine.backend=avx2", [GPUS], "does not run on"),
        ("train.workers=2", [GPUS], "needs placement.trainer=own"),
        ("placement=moon", [CPUS], "unknown placement 'moon'"),
    ],
)
def test_what_cannot_be_placed_is_refused(settings, nodes, message):
    with pytest.raises(UserError, match=message):
        plan(settings, *nodes)
