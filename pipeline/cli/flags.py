"""Turns a command line as vLLM's users type it into KEY=VALUE overrides.

No message quotes a value that it does not understand, since that may be a key.
"""

import difflib
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from conf.errors import UserError
from pipeline.cli import speculative_flags

log = logging.getLogger(__name__)


class NoEffect(NamedTuple):
    reason: str
    harmless_value: str | None  # asks for what happens anyway, so it gets no warning


class Setting(NamedTuple):
    name: str  # with underscores, and without the leading dashes
    value: str


SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-sc": "--speculative-config",
    "-q": "--quantization",
}
SAME_NAME = (
    "host",
    "port",
    "revision",
    "tokenizer",
    "hf_overrides",
    "download_dir",
)  # as flags of vLLM's and as our keys
# vLLM's other flags, and our key for each.
RENAMED = {
    "served_model_name": "api.names",
    "api_key": "api.key",
    "chat_template": "api.chat_template",
    "tool_call_parser": "api.tool_format",
    "reasoning_parser": "api.reasoning_parser",
    "default_chat_template_kwargs": "api.chat_template_kwargs",
    "allowed_origins": "api.allowed_origins",
    "ssl_certfile": "api.ssl_certfile",
    "ssl_keyfile": "api.ssl_keyfile",
    "kv_cache_dtype": "engine.kv_cache",
    "lora_modules": "loras",
    "generation_config": "api.generation_config",
    "override_generation_config": "api.sampling_defaults",
    "max_model_len": "engine.context",
    "max_num_seqs": "engine.max_requests",
    "max_num_batched_tokens": "engine.max_batch_tokens",
    "gpu_memory_utilization": "engine.memory_share",
    "enable_prefix_caching": "engine.prefix_cache",
    "quantization": "weights",
    "tensor_parallel_size": "tensor_parallel",
    "data_parallel_size": "placement.replicas",
}
WITHOUT_EFFECT = {
    "dtype": NoEffect("weights keep the checkpoint's type", "auto"),
    "load_format": NoEffect("the model's files decide", "auto"),
    "seed": NoEffect("a request without a seed draws its own", None),
    "trust_remote_code": NoEffect("a model's own code is never run", "false"),
    "enforce_eager": NoEffect("the back end decides on CUDA graphs", "false"),
    "enable_auto_tool_choice": NoEffect("tool calls are always on", "true"),
    "enable_chunked_prefill": NoEffect("prompts always go in chunks", "true"),
    "enable_lora": NoEffect("--lora-modules alone turns adapters on", "true"),
    "max_loras": NoEffect("a batch may use every adapter", None),
    "max_lora_rank": NoEffect("adapters may have any rank", None),
    "disable_log_requests": NoEffect("only failed requests are logged", "true"),
    "enable_log_requests": NoEffect("only failed requests are logged", "false"),
    "disable_log_stats": NoEffect("log.stats_seconds=0 turns those lines off", None),
    "disable_uvicorn_access_log": NoEffect("only failed requests are logged", "true"),
    "uvicorn_log_level": NoEffect("log.level sets the level", None),
    "enable_prompt_tokens_details": NoEffect("the usage always has cached_tokens", "true"),
    "enable_request_id_headers": NoEffect("replies always have X-Request-Id", "true"),
    "tokenizer_mode": NoEffect("the tokenizers library is always used", "auto"),
    "block_size": NoEffect("a page of the KV cache holds 16 tokens", "16"),
    "swap_space": NoEffect("a preempted request is recomputed", "0"),
    "distributed_executor_backend": NoEffect("ranks are always Ray actors", "ray"),
    "disable_custom_all_reduce": NoEffect("ranks exchange through torch.distributed", "true"),
    "language_model_only": NoEffect("only the text model is ever served", "true"),
    "limit_mm_per_prompt": NoEffect("only the text model is ever served", None),
}
# Values of --quantization that a checkpoint's own files give, with or without a kernel's name.
STORED_FORMAT = re.compile(r"gguf|fp8|compressed[-_]tensors|(auto_)?(awq|gptq)(_marlin)?")
# vLLM's flags that need no value.
SWITCHES = {
    name
    for name in [*RENAMED, *WITHOUT_EFFECT]
    if name.startswith(("enable_", "disable_", "enforce_", "trust_", "language_"))
}
JSON_KEYS = ("hf_overrides", "api.sampling_defaults", "api.chat_template_kwargs")
SPECULATIVE = "speculative_config"
KEY_VALUE = re.compile(r"\+*[\w.]+=")
FLAG_OR_KEY_VALUE = re.compile(r"-|[\w.]+=")
SIZE_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def vllm_flags() -> list[str]:
    """Return those of vLLM's flags that set one of our keys."""
    return [_as_flag(name) for name in (*SAME_NAME, *RENAMED, SPECULATIVE)]


def overrides(arguments: list[str], defaults: Mapping[str, Any]) -> list[str]:
    """Turn a command's arguments into overrides. `defaults` has every config key.

    The command line wins over --config, and a key of ours over what a flag of vLLM's implies.
    """
    switches = SWITCHES | {key for key, value in defaults.items() if isinstance(value, bool)}
    key_values, flags = _parse(arguments, switches, defaults)
    from_files: list[Setting] = []
    for flag in flags:
        if flag.name == "config":
            from_files += _read_config_file(Path(flag.value))
    given: dict[str, str] = {}
    for setting in [*from_files, *flags]:
        given.update(_canonical(setting))
    given.pop("config", None)

    speculative = {}
    for name in [name for name in given if name.startswith(SPECULATIVE)]:
        _, _, key = name.partition(".")
        speculative[key] = given.pop(name)
    ours = speculative_flags.translate(speculative)
    for name, value in given.items():
        ours |= _to_keys(name, value, defaults)

    typed = {argument.partition("=")[0] for argument in key_values}
    return [f"{key}={value}" for key, value in ours.items() if key not in typed] + key_values


def _parse(
    arguments: list[str], switches: set[str], keys: Collection[str]
) -> tuple[list[str], list[Setting]]:
    """Separate the KEY=VALUE arguments from the flags. A bare first word is the model."""
    key_values = []
    flags = []
    remaining = list(arguments)
    while remaining:
        word = remaining.pop(0)
        position = len(arguments) - len(remaining)
        if KEY_VALUE.match(word):
            key_values.append(word)
        elif word.startswith("-"):
            flags.append(_parse_flag(word, remaining, switches, keys))
        elif position == 1:
            flags.append(Setting("model", word))
        else:
            raise UserError(f"argument {position} is not KEY=VALUE or a flag; MODEL goes first")
    return key_values, flags


def _parse_flag(
    word: str, remaining: list[str], switches: set[str], keys: Collection[str]
) -> Setting:
    """Read one flag, and take its value off the front of `remaining` if it is there."""
    flag, equals, value = word.partition("=")
    stem, dot, rest = flag.partition(".")
    name = (SHORT.get(stem, stem) + dot + rest).lstrip("-").replace("-", "_")
    if equals:
        return Setting(name, value)
    if name.removeprefix("no_") in switches:
        value = "false" if name.startswith("no_") else "true"
        if remaining and remaining[0].lower() in ("true", "false"):
            value = remaining.pop(0)
        return Setting(name.removeprefix("no_"), value)
    if remaining and not remaining[0].startswith("--"):
        value = remaining.pop(0)
    if name == "served_model_name":  # it takes any number of words
        while remaining and not FLAG_OR_KEY_VALUE.match(remaining[0]):
            value += "," + remaining.pop(0)
    if name == "lora_modules":  # NAME=DIR, which is told from our own KEY=VALUE by the keys
        while remaining and "=" in remaining[0] and not _is_flag_or_key(remaining[0], keys):
            value += "," + remaining.pop(0)
    return Setting(name, value)


def _is_flag_or_key(word: str, keys: Collection[str]) -> bool:
    return word.startswith("-") or word.partition("=")[0] in (*keys, "method", "placement")


def _read_config_file(file: Path) -> Iterator[Setting]:
    from conf.documents import read_yaml  # --help need not wait for yaml

    return _flatten("", read_yaml(file, "--config"))


def _flatten(name: str, value: object) -> Iterator[Setting]:
    """Give each leaf of nested mappings its dotted name."""
    if isinstance(value, dict) and RENAMED.get(name, name) in JSON_KEYS:
        yield Setting(name, json.dumps(value))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{name}.{key}".strip(".").replace("-", "_"), item)
    elif isinstance(value, list):
        yield Setting(name, ",".join(map(str, value)))
    else:
        yield Setting(name, str(value))


def _canonical(setting: Setting) -> Iterable[Setting]:
    """Use our name for a setting, and split the JSON of --speculative-config into dotted ones."""
    if setting.name != SPECULATIVE:
        return [Setting(RENAMED.get(setting.name, setting.name), setting.value)]
    try:
        items = json.loads(setting.value).items()
    except (ValueError, AttributeError):
        raise UserError("--speculative-config takes a JSON object") from None
    return _flatten(SPECULATIVE, {key: item for key, item in items if item is not None})


def _to_keys(name: str, value: str, defaults: Mapping[str, Any]) -> dict[str, str]:
    """Return the config key that a setting gives. Any other setting is warned of, or refused."""
    if name == "engine.context":
        return {name: _context_length(value)}
    if name == "weights" and STORED_FORMAT.fullmatch(value):
        log.warning("--quantization %s has no effect: the checkpoint's own format is used", value)
        return {}
    if name in defaults or name in ("method", "placement"):
        return {name: value}
    if name in WITHOUT_EFFECT:
        if value.lower() != WITHOUT_EFFECT[name].harmless_value:
            log.warning("%s has no effect: %s", _as_flag(name), WITHOUT_EFFECT[name].reason)
        return {}
    if any(key.startswith(f"{name}.") for key in defaults):
        raise UserError(f"{name} is a group of keys; `draftloop config` lists them")
    known = [*defaults, *RENAMED, *WITHOUT_EFFECT, SPECULATIVE, "config"]
    near = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    hint = f"did you mean {_as_flag(near[0])}?" if near else "--help lists the flags"
    raise UserError(f"{_as_flag(name)} is not supported; {hint}")


def _context_length(value: str) -> str:
    """Read --max-model-len as vLLM does: `4k` is 4000, `4K` is 4096, and -1 or auto unsets it."""
    if size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value):
        return str(int(float(size[1]) * SIZE_UNITS[size[2]]))
    return "null" if value in ("auto", "-1") else value


def _as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
