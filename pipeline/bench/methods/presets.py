"""The presets that `bench methods=…` compares."""

import logging

from conf.errors import UserError
from conf.schema import Config
from pipeline.cli.config import DEFAULTS, GROUPS, load_config

log = logging.getLogger(__name__)

DEFAULT_METHOD = "auto"
SERVER_KEYS = ("peers", "warm_peers", "clients", "home")  # these mean nothing to a bare engine


def choose_presets(config: Config) -> dict[str, Config]:
    """Load the presets that `config.methods` names, after the default.

    `all` leaves out those that need a `draft.model` if none is given.
    """
    _check_options(config)
    wants_all = "all" in config.methods
    names = GROUPS["method"] if wants_all else config.methods
    presets = {}
    left_out = []
    for name in [DEFAULT_METHOD, *names]:
        try:
            presets[name] = load_config([f"method={name}"])
        except UserError:
            if config.draft.model:
                presets[name] = load_config([f"method={name}", f"draft.model={config.draft.model}"])
            elif wants_all:
                left_out.append(name)
            else:
                raise
    if left_out:
        log.info("Left out, as they need draft.model=NAME: %s", ", ".join(left_out))
    presets.pop("plain", None)  # it is the baseline
    return presets


def _check_options(config: Config) -> None:
    for key in SERVER_KEYS:
        if getattr(config, key) != DEFAULTS[key]:
            raise UserError(
                f"bench with methods runs one engine for one client, and takes no {key}"
            )
    if config.tensor_parallel > 1 or config.placement.replicas or len(config.temperature) > 1:
        raise UserError("bench with methods runs on one device, at one temperature")
