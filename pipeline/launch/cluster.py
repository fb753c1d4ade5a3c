"""Plans where the actors go, and starts or joins Ray."""

from contextlib import AbstractContextManager
from importlib.util import find_spec

from actors.cluster.ray_cluster import free_resources, outside_address, ray_cluster
from actors.cluster.resources import ResourcePlan, plan_resources
from conf.errors import UserError
from conf.schema import Config

RAY_SERVE_DEPENDENCIES = ("grpc", "aiohttp_cors")


def plan_placement(config: Config, servers: int = 1) -> ResourcePlan:
    """Decide what each actor reserves.

    Call it before the model is fetched, so that a cluster that is too small is refused at once.
    """
    if config.placement.replicas and not all(map(find_spec, RAY_SERVE_DEPENDENCIES)):
        raise UserError("replicas need Ray Serve: pip install 'draftloop[cluster]'")
    if config.draft.needs_corpus and not config.draft.corpus:
        raise UserError("draft.corpus=PATH is needed: the files or folders to retrieve from")
    address = outside_address(config.ray.address)
    return plan_resources(config, *free_resources(address), private=not address, servers=servers)


def open_cluster(config: Config) -> AbstractContextManager[None]:
    """Join the configured Ray cluster, or run a private one, for the length of a block."""
    return ray_cluster(outside_address(config.ray.address))
