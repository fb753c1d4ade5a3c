"""Composes the config with Hydra, from overrides as people type them."""

import difflib
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from importlib import resources
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf
from pydantic import TypeAdapter, ValidationError

from conf.errors import UserError, redact
from conf.schema import SECRETS, Config

DOLLAR = "\0"  # stands in for "$", which OmegaConf would read as an interpolation


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _group_options(group: str) -> list[str]:
    files = (resources.files("conf") / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files)


DEFAULTS = dict(_leaves(asdict(Config())))  # by dotted key
GROUPS = {group: _group_options(group) for group in ("method", "placement")}


def load_config(arguments: list[str]) -> Config:
    """Compose and validate the config for these KEY=VALUE overrides."""
    overrides = [_hydra_override(argument) for argument in arguments]
    ConfigStore.instance().store("schema", asdict(Config()))
    with initialize_config_module("conf", version_base=None):  # compose() writes no files
        composed = OmegaConf.to_container(compose("config", overrides))
    try:
        return _validator().validate_python(_restore_dollars(composed))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        raise UserError(redact(f"{key}={error['input']}: {error['msg']}")) from None


def describe(config: Config) -> str:
    """Return the config as YAML, without its secrets."""
    values = asdict(config)
    for key in SECRETS:
        section, name = key.split(".")
        if values[section][name]:
            values[section][name] = "***"
    return redact(yaml.safe_dump(values, sort_keys=False))


@cache
def _validator() -> TypeAdapter[Config]:
    return TypeAdapter(Config)


def _hydra_override(argument: str) -> str:
    """Check an override's key, and quote its value.

    Hydra then takes every value as it was typed, and the schema gives it its type afterwards.
    """
    key, equals, value = argument.partition("=")
    if not equals:
        raise UserError(redact(f"expected KEY=VALUE, not {argument!r}"))
    if key in GROUPS:
        if value not in GROUPS[key]:
            raise UserError(f"unknown {key} {value!r}; use one of {', '.join(GROUPS[key])}")
        return argument
    if key not in DEFAULTS:
        near = difflib.get_close_matches(key.lstrip("-+"), [*DEFAULTS, *GROUPS], n=1)
        hint = f"did you mean {near[0]!r}?" if near else "`draftloop config` lists them"
        raise UserError(f"unknown config key {key!r}; {hint}")
    if not value:
        raise UserError(f"{key} has no value")
    if isinstance(DEFAULTS[key], tuple):
        if value.startswith("[") and value.endswith("]"):
            value = value[1:-1]
        items = [item.strip() for item in value.split(",")]
        return f"{key}=[{','.join(_quote(item) for item in items if item)}]"
    return argument if value == "null" else f"{key}={_quote(value)}"


def _quote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1]:  # it may come in quotes already
        text = text.strip("'\"")
    return QuotedString(text.replace("$", DOLLAR), Quote.single).with_quotes()


def _restore_dollars(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restore_dollars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_dollars(item) for item in value]
    return value.replace(DOLLAR, "$") if isinstance(value, str) else value
