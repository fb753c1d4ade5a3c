"""Finds a model by name or folder, and refuses what the engine would get wrong."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from conf.errors import UserError
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.folder import inspect_folder
from serving.models.loader.gguf.files import find_gguf
from serving.models.loader.hub import NotOnDiskError, snapshot
from serving.models.loader.model_files import SMALL_FILES, WEIGHT_FILES, overridden, read_json
from serving.models.loader.quantised.folders import read_scheme
from serving.models.loader.quantised.scheme import Scheme
from serving.models.registry import FAMILIES
from serving.models.spec import ModelSpec
from serving.tokenizer.tokenizer import Tokenizer

Families = Sequence[type[ModelSpec]]
MakeSpec = Callable[[dict[str, Any], Path], ModelSpec]  # takes a config, and its file for messages


class UnsupportedModelError(UserError):
    """The engine cannot run this folder's architecture, or its kind of weights."""


def open_checkpoint(
    model: str,
    revision: str | None = None,
    *,
    drafter: bool = False,
    fetch: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Find and check a model, given as a folder, a GGUF file, a hub name, or NAME:QUANTISATION.

    It is downloaded only if it is not on disk, and safetensors only if their config is supported.
    With `drafter`, it must be able to be a draft model, and need not be able to be the target.
    Without `fetch`, a model that is not on disk raises NotOnDiskError.
    `overrides` change its config.
    """
    families = [family for family in FAMILIES if drafter or family.can_be_target]
    make_spec = partial(_make_spec, families=families, overrides=overrides or {})
    checkpoint = replace(_open(model, revision, make_spec, fetch), overrides=overrides or {})
    spec = checkpoint.spec
    if drafter and (spec.experts or checkpoint.views or not spec.can_be_draft_model):
        raise UserError(f"{spec.architecture} can be the target, but not a draft model")
    return checkpoint


def _open(model: str, revision: str | None, make_spec: MakeSpec, fetch: bool) -> Checkpoint:
    if paths := find_gguf(model, revision, fetch=fetch):
        # Here, so that deploy/gpu-check.sh runs without the gguf package.
        from serving.models.loader.gguf.loading import inspect_gguf

        return inspect_gguf(paths, lambda config: make_spec(config, paths[0]))
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"revision is for a model on the hub, and {model} is a folder")
        return _inspect(folder.resolve(), make_spec)
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise UserError(f"model {model!r} is not a folder or a GGUF file")
    with contextlib.suppress(UserError):  # another program may have cached only part of it
        folder = snapshot(model, SMALL_FILES + WEIGHT_FILES, revision, local_files_only=True)
        if (folder / "tokenizer_config.json").exists():
            return _inspect(folder, make_spec)
    if not fetch:
        raise NotOnDiskError(f"{model} is not on disk")
    _read_config(snapshot(model, SMALL_FILES, revision), make_spec)
    return _inspect(snapshot(model, SMALL_FILES + WEIGHT_FILES, revision), make_spec)


def open_tokenizer(name: str) -> Tokenizer:
    """Load the tokenizer of another model, given as a folder or a hub name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Tokenizer(folder)
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"tokenizer={name} is not a folder")
    with contextlib.suppress(UserError):
        folder = snapshot(name, SMALL_FILES, local_files_only=True)
        if (folder / "tokenizer_config.json").exists():
            return Tokenizer(folder)
    return Tokenizer(snapshot(name, SMALL_FILES))


def _read_config(folder: Path, make_spec: MakeSpec) -> tuple[ModelSpec, Scheme | None]:
    """Return the model's dimensions, and the reader of its weights if they are quantised."""
    raw = read_json(folder / "config.json")
    quantisation = raw.pop("quantization_config", None) or raw.get("quantization")
    is_mxfp4 = isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"
    try:
        spec = make_spec(raw, folder / "config.json")
        return spec, read_scheme(quantisation) if quantisation and not is_mxfp4 else None
    except UserError as error:
        raise UnsupportedModelError(str(error)) from None


def _make_spec(
    raw: dict[str, Any], source: Path, families: Families, overrides: Mapping[str, Any]
) -> ModelSpec:
    raw = overridden(raw, overrides)
    family = _choose_family(raw, families)
    try:
        config = AutoConfig.for_model(**copy.deepcopy(raw))
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"{source} is not valid: {' '.join(str(error).split())}") from None
    spec = family.from_config(config.get_text_config())
    if "text_config" in raw and "tie_word_embeddings" in raw:
        return replace(spec, tied=bool(raw["tie_word_embeddings"]))
    return spec


def _choose_family(config: dict[str, Any], families: Families) -> type[ModelSpec]:
    """Refuse an unknown architecture. If `model_type` disagrees, it wins, as in transformers.

    A model with a vision tower has the family of its text model.
    """
    model_type, text = config.get("model_type"), config.get("text_config")
    architecture = (config.get("architectures") or [model_type])[0]
    matches = [family for family in families if family.architecture == architecture]
    if isinstance(text, dict):
        model_type = text.get("model_type", f"{model_type}_text")
        matches = [family for family in families if family.model_type == model_type]
    if not matches:
        known = ", ".join(family.architecture for family in families)
        raise UserError(f"the architecture {architecture} is not supported; use {known}")
    return next((family for family in families if family.model_type == model_type), matches[0])


def _inspect(folder: Path, make_spec: MakeSpec) -> Checkpoint:
    spec, scheme = _read_config(folder, make_spec)
    return inspect_folder(folder, spec, scheme)
