"""The presets that `bench methods=…` compares."""

import logging

from conf.errors import UserError
from conf.schema import Config
from pipeline.cli.config import DEFAULTS, GROUPS, load_config

log = logging.getLogger(__name__)

UNUSED = ("peers", "warm_peers", "clients", "home")


def choose_presets(config: Config) -> dict[str, Config]:
    """`auto` is always among them. `all` leaves out those that lack the `draft.model` they need."""
    if given := next((key for key in UNUSED if getattr(config, key) != DEFAULTS[key]), None):
        raise UserError(f"bench with methods runs one engine for one client, and takes no {given}")
    if config.tensor_parallel > 1 or config.placement.replicas or len(config.temperature) > 1:
        raise UserError("bench with methods runs on one device, at one temperature")
    presets, lacking, everything = {}, [], "all" in config.methods
    for name in ["auto", *(GROUPS["method"] if everything else config.methods)]:
        try:
            presets[name] = load_config([f"method={name}"])
        except UserError:
            if config.draft.model:
                presets[name] = load_config([f"method={name}", f"draft.model={config.draft.model}"])
            elif everything:
                lacking.append(name)
            else:
                raise
    if lacking:
        log.info("Left out, as they need draft.model=NAME: %s", ", ".join(lacking))
    return {name: preset for name, preset in presets.items() if name != "plain"}
