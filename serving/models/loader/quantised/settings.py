"""Checked access to the values in a `quantization_config`."""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from conf.errors import UserError
from serving.ops.quant.matrix import BLOCK

Value = TypeVar("Value")

# The outputs and inputs that share a scale. None stands for all of them.
Tile = tuple[int | None, int | None]
PER_TENSOR: Tile = (None, None)
PER_CHANNEL: Tile = (1, None)


class Settings:
    """One JSON object of the config. A null counts as absent, and every error names its key."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, dict):
            raise UserError(f"{path} in config.json must be an object")
        self.values: dict[str, Any] = {
            key: value for key, value in values.items() if value is not None
        }
        self.path = path

    def refusal(self, key: str, reason: str) -> UserError:
        value = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return UserError(f"{self.path}.{key} in config.json is {value}, but {reason}")

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Return a value of this type. It is required unless there is a default."""
        value = self.values.get(key, default)
        if type(value) is not kind:
            raise self.refusal(key, f"it must be of type {kind.__name__}")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.values.get(key, {}), f"{self.path}.{key}")

    def choice(self, key: str, supported: Sequence[Value], default: Value | None = None) -> Value:
        """Return one of the supported values. The case of a string does not matter."""
        value = self.values.get(key, default)
        if isinstance(value, str):
            value = value.lower()
        if value not in supported:
            listed = " or ".join(map(json.dumps, supported))
            raise self.refusal(key, f"only {listed} is supported")
        return supported[supported.index(value)]

    def group(self, key: str, default: int | None = None) -> Tile:
        """Read a group size, where -1 stands for a whole output channel."""
        size = self.get(key, int, default)
        if size == -1:
            return PER_CHANNEL
        if size <= 0 or size % BLOCK:
            raise self.refusal(key, f"only -1 or a multiple of {BLOCK} is supported")
        return 1, size

    def block(self, key: str) -> Tile:
        """Read a block's size, as [outputs, inputs]."""
        match self.values.get(key):
            case [int(outputs), int(inputs)] if min(outputs, inputs) > 0 and inputs % BLOCK == 0:
                return outputs, inputs
        raise self.refusal(key, f"only [outputs, a multiple of {BLOCK}] is supported")

    def pattern(self, key: str, expression: str) -> re.Pattern[str]:
        """Compile a regular expression that was found under `key`."""
        try:
            return re.compile(expression)
        except re.error as error:
            raise self.refusal(key, f"{expression!r} is no regular expression: {error}") from None
