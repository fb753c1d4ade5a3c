"""Finds a model by name or folder, and refuses what the engine would get wrong."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from conf.errors import UserError
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.gguf.files import find_gguf
from serving.models.loader.hub import NotOnDiskError, snapshot
from serving.models.loader.model_files import SMALL_FILES, WEIGHT_FILES, read_json
from serving.models.loader.quantised.folders import read_scheme
from serving.models.loader.quantised.scheme import Headers, Scheme
from serving.models.loader.quantised_checkpoint import QuantisedCheckpoint
from serving.models.registry import FAMILIES
from serving.models.spec import ModelSpec
from serving.tokenizer.tokenizer import Tokenizer

Families = Sequence[type[ModelSpec]]


def open_checkpoint(
    model: str, revision: str | None = None, *, drafter: bool = False, fetch: bool = True
) -> Checkpoint:
    """Find and check a model, given as a folder, a GGUF file, a hub name, or NAME:QUANTISATION.

    It is downloaded only if it is not on disk, and safetensors only if their config is supported.
    With `drafter`, families that can only be a draft model are accepted too. Without `fetch`, a
    model that is not on disk raises NotOnDiskError.
    """
    families = [family for family in FAMILIES if drafter or family.can_be_target]
    if paths := find_gguf(model, revision, fetch=fetch):
        # Here, so that deploy/gpu-check.sh runs without the gguf package.
        from serving.models.loader.gguf.loading import inspect_gguf

        return inspect_gguf(paths, partial(_make_spec, families=families, source=paths[0]))
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"revision is for a model on the hub, and {model} is a folder")
        return _inspect(folder.resolve(), families)
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise UserError(f"model {model!r} is not a folder or a GGUF file")
    with contextlib.suppress(UserError):  # another program may have cached only part of it
        folder = snapshot(model, SMALL_FILES + WEIGHT_FILES, revision, local_files_only=True)
        if (folder / "tokenizer_config.json").exists():
            return _inspect(folder, families)
    if not fetch:
        raise NotOnDiskError(f"{model} is not on disk")
    _read_config(snapshot(model, SMALL_FILES, revision), families)
    return _inspect(snapshot(model, SMALL_FILES + WEIGHT_FILES, revision), families)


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


def _read_config(folder: Path, families: Families) -> tuple[ModelSpec, Scheme | None]:
    """Return the model's dimensions, and the reader of its weights if they are quantised."""
    raw = read_json(folder / "config.json")
    quantisation = raw.pop("quantization_config", None) or raw.get("quantization")
    spec = _make_spec(raw, families, folder / "config.json")
    return spec, read_scheme(quantisation) if quantisation else None


def _make_spec(raw: dict[str, Any], families: Families, source: Path) -> ModelSpec:
    family = _choose_family(raw, families)
    try:
        config = AutoConfig.for_model(**copy.deepcopy(raw))
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"{source} is not valid: {' '.join(str(error).split())}") from None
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
    spec, scheme = _read_config(folder, families)
    files, headers = _read_headers(folder, spec)
    shapes = spec.tensor_shapes()
    quantised = set()
    for name, shape in sorted(shapes.items()):
        module = name.removesuffix(".weight")
        if scheme and len(shape) == 2 and scheme.is_quantised(module, headers):
            scheme.check(module, (shape[0], shape[1]), headers)
            quantised.add(module)
        elif name in headers:
            _check(name, *headers[name], shape[::-1] if spec.is_transposed(name) else shape)
        else:
            raise UserError(f"the checkpoint in {folder} lacks the tensor {name}")

    checkpoint = Checkpoint(folder, spec, files, _eos(folder), fingerprint="")
    if scheme:
        names = [*shapes, *(name for name in files if name.endswith(".bias"))]
        checkpoint = QuantisedCheckpoint(
            folder=folder,
            spec=spec,
            files={name: files.get(name, ("", name)) for name in names},
            eos=checkpoint.eos,
            fingerprint="",
            scheme=scheme,
            modules=frozenset(quantised),
            stored_files=files,
        )
    return replace(checkpoint, fingerprint=checkpoint.digest())


def _read_headers(folder: Path, spec: ModelSpec) -> tuple[dict[str, tuple[str, str]], Headers]:
    """Return each tensor's file and its name there, and each tensor's type and shape."""
    index = folder / "model.safetensors.index.json"
    shards = read_json(index).get("weight_map", {}).values() if index.exists() else None
    files, headers = {}, {}
    for shard in sorted(set(shards or ["model.safetensors"])):
        try:
            with safe_open(folder / shard, "pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    name = spec.canonical_name(stored)
                    files[name] = shard, stored
                    tensor = file.get_slice(stored)
                    headers[name] = tensor.get_dtype(), tuple(tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read safetensors weights {folder / shard}: {error}") from None
    return files, headers


def _check(name: str, dtype: str, shape: Sequence[int], expected: tuple[int, ...]) -> None:
    if dtype not in ("BF16", "F16", "F32"):
        raise UserError(f"{name} is quantised as {dtype}, and config.json does not say how")
    if tuple(shape) != expected:
        raise UserError(f"{name} has shape {list(shape)}, but config.json implies {expected}")


def _eos(folder: Path) -> frozenset[int]:
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        eos = read_json(path).get("eos_token_id") if path.exists() else None
        if eos is not None:
            ids.update(eos if isinstance(eos, list) else [eos])
    return frozenset(ids)
