"""Turns a command line as vLLM's users type it into KEY=VALUE overrides.

No message quotes a value that it does not understand, since that may be a key.
"""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from conf.errors import UserError
from pipeline.cli import speculative_flags

log = logging.getLogger(__name__)

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-sc": "--speculative-config",
    "-q": "--quantization",
}
RENAMED = {
    "served_model_name": "api.names",
    "api_key": "api.key",
    "chat_template": "api.chat_template",
    "tool_call_parser": "api.tool_format",
    "max_model_len": "engine.context",
    "max_num_seqs": "engine.max_requests",
    "max_num_batched_tokens": "engine.max_batch_tokens",
    "gpu_memory_utilization": "engine.memory_share",
    "enable_prefix_caching": "engine.prefix_cache",
    "quantization": "weights",
    "tensor_parallel_size": "tensor_parallel",
    "data_parallel_size": "placement.replicas",
}
# What happens instead, and the value that means the same here.
WITHOUT_EFFECT = {
    "dtype": ("weights keep the checkpoint's type", "auto"),
    "seed": ("a request without a seed draws its own", None),
    "trust_remote_code": ("a model's own code is never run", "false"),
    "enforce_eager": ("the back end decides on CUDA graphs", "false"),
    "enable_auto_tool_choice": ("tool calls are always on", "true"),
    "enable_chunked_prefill": ("prompts always go in chunks", "true"),
    "disable_log_requests": ("requests are never logged", "true"),
    "enable_log_requests": ("requests are never logged", "false"),
}
REFUSED = {"tokenizer": "put the tokenizer in the model's folder"}
SWITCHES = {name for name in [*RENAMED, *WITHOUT_EFFECT] if re.match("en|disable|trust", name)}
SPECULATIVE = "speculative_config"
PAIR = re.compile(r"\+*[\w.]+=")

Settings = Iterator[tuple[str, str]]


def listed() -> str:
    return " ".join(map(_spelled, ["host", "port", "revision", *RENAMED, SPECULATIVE]))


def overrides(arguments: list[str], defaults: Mapping[str, Any]) -> list[str]:
    """The command line wins over --config, and a key of ours over what vLLM's would imply."""
    switches = SWITCHES | {key for key, value in defaults.items() if isinstance(value, bool)}
    pairs, flags = _split(arguments, switches)
    filed = [each for name, file in flags if name == "config" for each in _read(Path(file))]
    given = dict(each for name, value in [*filed, *flags] for each in _expanded(name, value))
    given.pop("config", None)
    speculative = {
        name.partition(".")[2]: given.pop(name)
        for name in list(given)
        if name.startswith(SPECULATIVE)
    }
    ours = speculative_flags.translate(speculative)
    for name, value in given.items():
        ours |= _translate(name, value, defaults)
    typed = {pair.partition("=")[0] for pair in pairs}
    return [f"{key}={value}" for key, value in ours.items() if key not in typed] + pairs


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _split(arguments: list[str], switches: set[str]) -> tuple[list[str], list[tuple[str, str]]]:
    pairs, flags, words = [], [], list(arguments)
    while words:
        word = words.pop(0)
        if PAIR.match(word):
            pairs.append(word)
            continue
        if not word.startswith("-"):
            if len(words) + 1 < len(arguments):
                place = len(arguments) - len(words)
                raise UserError(f"argument {place} is not KEY=VALUE or a flag; MODEL goes first")
            flags.append(("model", word))
            continue
        flag, equals, value = word.partition("=")
        stem, dot, rest = flag.partition(".")
        name = (SHORT.get(stem, stem) + dot + rest).lstrip("-").replace("-", "_")
        if not equals and name.removeprefix("no_") in switches:
            spoken = words and words[0].lower() in ("true", "false")
            value = words.pop(0) if spoken else str(not name.startswith("no_")).lower()
            name = name.removeprefix("no_")
        elif not equals:
            value = words.pop(0) if words and not words[0].startswith("--") else ""
            while name == "served_model_name" and words and not re.match(r"-|[\w.]+=", words[0]):
                value += "," + words.pop(0)
        flags.append((name, value))
    return pairs, flags


def _read(file: Path) -> Settings:
    from conf.documents import read_yaml  # --help need not wait for it

    return _flattened("", read_yaml(file, "--config"))


def _flattened(name: str, value: Any) -> Settings:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{name}.{key}".strip(".").replace("-", "_"), item)
    else:
        yield name, ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _expanded(name: str, value: str) -> Settings:
    if name != SPECULATIVE:
        return iter([(RENAMED.get(name, name), value)])
    try:
        settings = {key: item for key, item in json.loads(value).items() if item is not None}
    except (ValueError, AttributeError):
        raise UserError("--speculative-config takes a JSON object") from None
    return _flattened(name, settings)


def _translate(name: str, value: str, defaults: Mapping[str, Any]) -> dict[str, str]:
    if name == "engine.context":
        if size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value):
            unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[size[2]]
            value = str(int(float(size[1]) * unit))
        value = "null" if value in ("auto", "-1") else value
    if name in defaults or name in ("method", "placement"):
        return {name: value}
    if any(key.startswith(f"{name}.") for key in defaults):
        raise UserError(f"{name} is a group of keys; `draftloop config` lists them")
    if name in REFUSED:
        raise UserError(f"{_spelled(name)} is not supported: {REFUSED[name]}")
    if name not in WITHOUT_EFFECT:
        known = [*defaults, *RENAMED, *WITHOUT_EFFECT, *REFUSED, SPECULATIVE, "config"]
        near = difflib.get_close_matches(name, known, 1, 0.75)
        hint = f"did you mean {_spelled(near[0])}?" if near else "--help lists the flags"
        raise UserError(f"{_spelled(name)} is not supported; {hint}")
    instead, harmless = WITHOUT_EFFECT[name]
    if value.lower() != harmless:
        log.warning("%s has no effect: %s", _spelled(name), instead)
    return {}
