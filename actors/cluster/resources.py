"""Plans what each actor reserves, and refuses a plan that the nodes cannot hold.

Ray itself would wait for the missing resources for ever. Here a device is what one rank, or one
training worker that shares nothing, needs on a single node: a GPU, some cores, or both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from conf.errors import UserError
from conf.schema import Config

Resources = dict[str, float]  # by Ray's names: "CPU" and "GPU"

TRAINER_GPU_SHARE = 0.1  # what a trainer reserves of an engine's GPU; Ray does not enforce it
NOMINAL_CPU = 0.001  # in a private Ray there is nobody to reserve cores against


@dataclass(frozen=True)
class ResourcePlan:
    ranks: int  # of each engine
    rank: Resources  # reserved for each rank of each replica
    trainer: Resources  # reserved for each training worker
    cores: int  # that a rank may use, or a training worker with a device of its own
    anywhere: bool  # otherwise everything runs on the command's node
    own_trainer: bool  # the training workers have devices of their own
    gpu_sharers: int = 1  # engines on one GPU
    requires_gpu: bool = False  # it was asked for, so a GPU that cannot be used is an error
    ranks_fit_one_node: bool = False  # for every engine that may run

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.rank


def plan_resources(
    config: Config, nodes: Mapping[str, Resources], here: str, private: bool, servers: int = 1
) -> ResourcePlan:
    """Divide the free resources among the ranks and the training workers, or raise UserError.

    `nodes` has what is free on each node, and `here` names the command's. `private` means that
    the Ray is ours alone. Several `servers` take turns, so they share a device where they can.
    """
    placement, train = config.placement, config.train
    anywhere = placement.nodes == "any"
    free = [resources for node, resources in nodes.items() if anywhere or node == here]
    own_trainer = placement.trainer == "own" and train.enabled
    workers = train.workers if own_trainer else 0
    max_replicas = placement.max_replicas or placement.replicas or 1
    server_ranks = (placement.replicas or 1) * config.tensor_parallel

    device: Resources = {}
    rank: Resources = {}
    trainer: Resources = {}
    gpu_sharers = 1
    if _uses_gpus(config, free):
        if train.enabled and train.workers > 1 and not own_trainer:
            raise UserError("on GPUs, train.workers above 1 needs placement.trainer=own")
        if server_ranks == 1:
            gpu_sharers = servers
        separate_servers = servers // gpu_sharers
        cores = config.engine.threads or 1
        device["GPU"] = 1
        rank["GPU"] = (1 if own_trainer else 1 - TRAINER_GPU_SHARE) / gpu_sharers
        if train.enabled:
            trainer["GPU"] = 1 if own_trainer else TRAINER_GPU_SHARE
    else:
        separate_servers = 1 if private else servers
        max_devices = max_replicas * config.tensor_parallel * separate_servers + workers
        cores = config.engine.threads or _cores_per_device(free, max_devices)

    reserved_cpus = NOMINAL_CPU if private else cores
    rank["CPU"] = reserved_cpus / gpu_sharers
    if own_trainer:
        trainer["CPU"] = reserved_cpus
    if not private:
        device["CPU"] = cores
    _check_capacity(
        device,
        server_ranks * separate_servers + workers,
        free,
        purpose=_describe_placement(config, separate_servers, workers),
        where="the cluster" if anywhere else "this node",
    )
    max_engines = max_replicas * separate_servers
    whole_engine = {kind: amount * config.tensor_parallel for kind, amount in device.items()}
    return ResourcePlan(
        ranks=config.tensor_parallel,
        rank=rank,
        trainer=trainer,
        cores=cores,
        anywhere=anywhere,
        own_trainer=own_trainer,
        gpu_sharers=gpu_sharers,
        requires_gpu=placement.device == "gpu",
        ranks_fit_one_node=bool(device) and _capacity(whole_engine, free) >= max_engines,
    )


def _uses_gpus(config: Config, free: list[Resources]) -> bool:
    device, backend = config.placement.device, config.engine.backend
    if device == "auto":
        return backend == "cuda" or (backend == "auto" and any(node.get("GPU") for node in free))
    if backend != "auto" and (backend == "cuda") != (device == "gpu"):
        raise UserError(f"engine.backend={backend} does not run on placement.device={device}")
    return device == "gpu"


def _capacity(device: Resources, free: list[Resources]) -> int:
    """Return how many such devices fit on the nodes."""
    return sum(
        int(min(node.get(kind, 0) / amount for kind, amount in device.items())) for node in free
    )


def _cores_per_device(free: list[Resources], devices: int) -> int:
    """Return the most cores that each of this many devices can have, and at least 1."""
    largest_node = int(max((node.get("CPU", 0) for node in free), default=0))
    for cores in range(largest_node, 1, -1):
        if _capacity({"CPU": cores}, free) >= devices:
            return cores
    return 1


def _check_capacity(
    device: Resources, count: int, free: list[Resources], *, purpose: str, where: str
) -> None:
    """Raise a UserError that says what is missing, unless `count` such devices fit."""
    if not device:
        return
    capacity = _capacity(device, free)
    if capacity >= count:
        return
    for kind, amount in device.items():
        available = int(sum(node.get(kind, 0) for node in free))
        needed = int(amount * count)
        if available < needed:
            raise UserError(
                f"the placement needs {_plural(needed, kind)} ({purpose}), and {where} has"
                f" {available} free: {needed - available} missing"
            )
    each = " and ".join(_plural(int(amount), kind) for kind, amount in device.items())
    raise UserError(
        f"the placement needs {count} places with {each} on one node ({purpose}), and {where} has"
        f" room for {capacity}"
    )


def _describe_placement(config: Config, servers: int, workers: int) -> str:
    replicas = _plural(config.placement.replicas or 1, "replica")
    text = f"{replicas} of {_plural(config.tensor_parallel, 'rank')}"
    if servers > 1:
        text += f", for each of {servers} servers"
    if workers:
        text += f", and {_plural(workers, 'training worker')}"
    return text


def _plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
