"""Finds a model by name or folder, and refuses what the engine would get wrong."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from conf.errors import UserError
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import SMALL_FILES, WEIGHT_FILES, read_json, snapshot
from serving.models.registry import FAMILIES
from serving.models.spec import ModelSpec

Families = Sequence[type[ModelSpec]]


def open_checkpoint(
    model: str, revision: str | None = None, *, drafter: bool = False
) -> Checkpoint:
    """Find and check a model, given as a folder or a hub name.

    It is downloaded only if it is not on disk, and its weights only if its config is supported.
    With `drafter`, families that can only be a draft model are accepted too.
    """
    families = [family for family in FAMILIES if drafter or family.can_be_target]
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"revision is for a model on the hub, and {model} is a folder")
        return _inspect(folder.resolve(), families)
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise UserError(f"model {model!r} is not a folder")
    with contextlib.suppress(UserError):  # another program may have cached only part of it
        folder = snapshot(model, SMALL_FILES + WEIGHT_FILES, revision, local_files_only=True)
        if (folder / "tokenizer_config.json").exists():
            return _inspect(folder, families)
    _read_spec(snapshot(model, SMALL_FILES, revision), families)
    return _inspect(snapshot(model, SMALL_FILES + WEIGHT_FILES, revision), families)


def _read_spec(folder: Path, families: Families) -> ModelSpec:
    raw = read_json(folder / "config.json")
    family = _choose_family(raw, families)
    if quantisation := raw.get("quantization_config") or raw.get("quantization"):
        raise UserError(
            f"quantised checkpoints ({quantisation.get('quant_method', 'unnamed method')}) are not"
            " supported; use the 16-bit checkpoint, with weights=int8 to save memory"
        )
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"{folder / 'config.json'} is not valid: {error}") from None
    return family.from_config(config)


def _choose_family(config: dict[str, Any], families: Families) -> type[ModelSpec]:
    """Refuse an unknown architecture. If `model_type` disagrees, it wins, as in transformers."""
    model_type = config.get("model_type")
    architecture = (config.get("architectures") or [model_type])[0]
    matches = [family for family in families if family.architecture == architecture]
    if not matches:
        known = ", ".join(family.architecture for family in families)
        raise UserError(f"the architecture {architecture} is not supported; use {known}")
    return next((family for family in families if family.model_type == model_type), matches[0])


def _inspect(folder: Path, families: Families) -> Checkpoint:
    """Check the header of every weights file against the config, and fingerprint the weights."""
    spec = _read_spec(folder, families)
    index = folder / "model.safetensors.index.json"
    shards = read_json(index).get("weight_map", {}).values() if index.exists() else None
    files: dict[str, tuple[str, str]] = {}
    shapes = spec.tensor_shapes()
    for shard in sorted(set(shards or ["model.safetensors"])):
        try:
            with safe_open(folder / shard, "pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    name = spec.canonical_name(stored)
                    files[name] = shard, stored
                    if shape := shapes.get(name):
                        shape = shape[::-1] if spec.is_transposed(name) else shape
                        _check(name, file.get_slice(stored), shape)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read safetensors weights {folder / shard}: {error}") from None
    if missing := sorted(shapes.keys() - files.keys()):
        raise UserError(f"the checkpoint in {folder} lacks the tensor {missing[0]}")
    checkpoint = Checkpoint(folder, spec, files, _eos(folder), fingerprint="")
    return replace(checkpoint, fingerprint=checkpoint.digest())


def _check(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if tensor.get_dtype() not in ("BF16", "F16", "F32"):
        raise UserError(f"{name} is quantised as {tensor.get_dtype()}, which is not supported")
    if tuple(tensor.get_shape()) != shape:
        raise UserError(f"{name} has shape {tensor.get_shape()}, but config.json implies {shape}")


def _eos(folder: Path) -> frozenset[int]:
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        eos = read_json(path).get("eos_token_id") if path.exists() else None
        if eos is not None:
            ids.update(eos if isinstance(eos, list) else [eos])
    return frozenset(ids)
