"""What each actor is to reserve, and whether the nodes have it. Ray itself would wait for ever."""

from collections.abc import Mapping
from dataclasses import dataclass

from conf.errors import UserError
from conf.schema import Config

Resources = dict[str, float]

SHARED_GPU = 0.1  # what a trainer reserves of an engine's GPU; Ray does not enforce it
NOMINAL_CPU = 0.001  # in a private Ray there is nobody to reserve cores against


@dataclass(frozen=True)
class ResourcePlan:
    ranks: int
    rank: Resources  # for each rank of each replica
    trainer: Resources  # for each training worker
    cores: int  # that a rank may use, and a worker with a device of its own
    anywhere: bool  # otherwise all is on the command's node
    own_trainer: bool
    gpu_sharers: int = 1  # engines on one GPU

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.rank


def plan_resources(
    config: Config, nodes: Mapping[str, Resources], here: str, private: bool, servers: int = 1
) -> ResourcePlan:
    """`nodes` has what is free on each. Of several `servers`, only one works at a time."""
    placement, ranks = config.placement, config.tensor_parallel
    anywhere = placement.nodes == "any"
    free = [node for name, node in nodes.items() if anywhere or name == here]
    own = placement.trainer == "own" and config.train.enabled
    workers, engines = config.train.workers * own, (placement.replicas or 1) * ranks
    if _wants_gpus(config, free):
        if config.train.enabled and config.train.workers > 1 and not own:
            raise UserError("on GPUs, train.workers above 1 needs placement.trainer=own")
        sharers = servers if engines == 1 else 1
        cores, seat = config.engine.threads or 1, {"GPU": 1.0}
        rank = {"GPU": (1 if own else 1 - SHARED_GPU) / sharers}
        trainer = {"GPU": 1 if own else SHARED_GPU} if config.train.enabled else {}
        copies = servers // sharers
    else:
        sharers, copies, seat, rank, trainer = 1, 1 if private else servers, {}, {}, {}
        most = (placement.max_replicas or placement.replicas or 1) * ranks * copies + workers
        cores = config.engine.threads or _most_cores(free, most)
    if not private:
        seat["CPU"] = cores
    _check(seat, engines * copies + workers, free, _purpose(config, copies, workers), anywhere)
    cpu = {"CPU": NOMINAL_CPU if private else cores}
    rank |= {"CPU": cpu["CPU"] / sharers}
    return ResourcePlan(ranks, rank, trainer | (cpu if own else {}), cores, anywhere, own, sharers)


def _wants_gpus(config: Config, free: list[Resources]) -> bool:
    device, backend = config.placement.device, config.engine.backend
    if device == "auto":
        return backend == "cuda" or (backend == "auto" and any(node.get("GPU") for node in free))
    if backend != "auto" and (backend == "cuda") != (device == "gpu"):
        raise UserError(f"engine.backend={backend} does not run on placement.device={device}")
    return device == "gpu"


def _seats(seat: Resources, free: list[Resources]) -> int:
    return sum(int(min(node.get(kind, 0) / n for kind, n in seat.items())) for node in free)


def _most_cores(free: list[Resources], seats: int) -> int:
    sizes = range(int(max((node.get("CPU", 0) for node in free), default=0)), 1, -1)
    return next((cores for cores in sizes if _seats({"CPU": cores}, free) >= seats), 1)


def _purpose(config: Config, copies: int, workers: int) -> str:
    engines = f"{_some(config.placement.replicas or 1, 'replica')} of "
    engines += _some(config.tensor_parallel, "rank") + f", for each of {copies} servers" * (
        copies > 1
    )
    return engines + f", and {_some(workers, 'training worker')}" * bool(workers)


def _check(seat: Resources, count: int, free: list[Resources], why: str, anywhere: bool) -> None:
    if not seat or (room := _seats(seat, free)) >= count:
        return
    place = "the cluster" if anywhere else "this node"
    for kind, each in seat.items():
        if (held := int(sum(node.get(kind, 0) for node in free))) < (needed := int(each * count)):
            raise UserError(
                f"the placement needs {_some(needed, kind)} ({why}), and {place} has {held} free:"
                f" {needed - held} missing"
            )
    wanted = " and ".join(_some(int(each), kind) for kind, each in seat.items())
    raise UserError(
        f"the placement needs {count} places with {wanted} on one node ({why}), and {place} has"
        f" room for {room}"
    )


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
