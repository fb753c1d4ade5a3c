"""Composes the config with Hydra, from overrides as people type them."""

import difflib
from collections.abc import Iterator
from dataclasses import asdict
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


DEFAULTS = dict(_leaves(asdict(Config())))
GROUPS = {
    group: sorted(e.name.removesuffix(".yaml") for e in (resources.files("conf") / group).iterdir())
    for group in ("method", "placement")
}


def _quote(text: str) -> str:
    text = text.strip("'\"") if len(text) > 1 and text[0] == text[-1] else text
    return QuotedString(text.replace("$", DOLLAR), Quote.single).with_quotes()


def _override(argument: str) -> str:
    """Every value reaches Hydra as quoted text, and the schema gives it its type afterwards."""
    key, equals, value = argument.partition("=")
    if not equals:
        raise UserError(redact(f"expected KEY=VALUE, not {argument!r}"))
    if key in GROUPS:
        if value not in GROUPS[key]:
            raise UserError(f"unknown {key} {value!r}; use one of {', '.join(GROUPS[key])}")
        return argument
    if key not in DEFAULTS:
        near = difflib.get_close_matches(key.lstrip("-+"), [*DEFAULTS, *GROUPS], 1)
        hint = f"did you mean {near[0]!r}?" if near else "`draftloop config` lists them"
        raise UserError(f"unknown config key {key!r}; {hint}")
    if not value:
        raise UserError(f"{key} has no value")
    if isinstance(DEFAULTS[key], tuple):
        inner = value[1:-1] if value[0] + value[-1] == "[]" else value
        return f"{key}=[{','.join(_quote(v.strip()) for v in inner.split(',') if v.strip())}]"
    return f"{key}={'null' if value == 'null' else _quote(value)}"


def _restore(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restore(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore(item) for item in value]
    return value.replace(DOLLAR, "$") if isinstance(value, str) else value


def load_config(arguments: list[str]) -> Config:
    overrides = [_override(argument) for argument in arguments]
    ConfigStore.instance().store("schema", asdict(Config()))
    with initialize_config_module("conf", version_base=None):  # compose() writes no files
        composed = OmegaConf.to_container(compose("config", overrides))
    try:
        return TypeAdapter(Config).validate_python(_restore(composed))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        raise UserError(redact(f"{key}={error['input']}: {error['msg']}")) from None


def describe(config: Config) -> str:
    values = asdict(config)
    for section, name in (key.split(".") for key in SECRETS):
        values[section][name] = values[section][name] and "***"
    return redact(yaml.safe_dump(values, sort_keys=False))
