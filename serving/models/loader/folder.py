"""Checks a folder's safetensors files against its config, from their headers."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from conf.errors import UserError
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.model_files import read_json
from serving.models.loader.mxfp4_checkpoint import PARTS, Mxfp4Checkpoint, check_mxfp4
from serving.models.loader.quantised.scheme import Headers, Scheme
from serving.models.loader.quantised_checkpoint import QuantisedCheckpoint
from serving.models.spec import ModelSpec

log = logging.getLogger(__name__)

OUTPUT = "lm_head.weight"
# Release 0.1 served these whatever other tensors they had.
LENIENT_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")


def inspect_folder(folder: Path, spec: ModelSpec, scheme: Scheme | None) -> Checkpoint:
    """Check the header of every weights file against the config, and fingerprint the weights."""
    files, headers = read_headers(folder, spec)
    modules = {name.rpartition(".")[0] for name in files}
    spec = replace(spec, has_mtp=f"model.layers.{spec.num_layers}.mtp_fc" in modules)
    views = {
        name: view
        for name, view in spec.views().items()
        if name not in files and not (scheme and name.removesuffix(".weight") in modules)
    }
    shapes = {name: shape for name, shape in spec.tensor_shapes().items() if name not in views}
    mxfp4 = {view.name: view for view in views.values() if view.name + PARTS[0] in files}
    shapes |= {view.name: view.shape for view in views.values() if view.name not in mxfp4}
    for view in mxfp4.values():
        check_mxfp4(view, headers)
    quantised = _check_tensors(folder, spec, scheme, shapes, headers)
    _check_unused(
        spec, files.keys() - {name + part for name in mxfp4 for part in PARTS}, shapes, quantised
    )

    kind = Mxfp4Checkpoint if mxfp4 else Checkpoint
    checkpoint = kind(folder, spec, files, read_eos(folder), fingerprint="", views=views)
    if scheme:
        names = [*shapes, *(name for name in files if name.endswith(".bias") or name == OUTPUT)]
        checkpoint = QuantisedCheckpoint(
            folder=folder,
            spec=spec,
            files={name: files.get(name, ("", name)) for name in names},
            eos=checkpoint.eos,
            fingerprint="",
            views=views,
            scheme=scheme,
            modules=quantised,
            stored_files=files,
        )
    checkpoint = replace(checkpoint, fingerprint=checkpoint.digest())
    if spec.tied and OUTPUT in files:
        _check(OUTPUT, *headers[OUTPUT], (spec.vocab_size, spec.hidden_size))
        embedding = checkpoint.tensor(f"{spec.embedding_module}.weight")
        if not embedding.equal(checkpoint.tensor(OUTPUT).to(embedding.dtype)):  # as in transformers
            return replace(checkpoint, spec=replace(spec, tied=False), untied=True)
    return checkpoint


def _check_tensors(
    folder: Path,
    spec: ModelSpec,
    scheme: Scheme | None,
    shapes: dict[str, tuple[int, ...]],
    headers: Headers,
) -> dict[str, tuple[int, int]]:
    """Check the tensors that must be stored, and return the shapes of the quantised modules."""
    quantised = {}
    for name, shape in sorted(shapes.items()):
        module = name.removesuffix(".weight")
        if scheme and len(shape) == 2 and scheme.is_quantised(module, headers):
            quantised[module] = (shape[0], shape[1])
            scheme.check(module, quantised[module], headers)
        elif name in headers:
            _check(name, *headers[name], shape[::-1] if spec.is_transposed(name) else shape)
        else:
            raise UserError(f"the checkpoint in {folder} lacks the tensor {name}")
    return quantised


def _check_unused(
    spec: ModelSpec, stored: set[str], used: Collection[str], quantised: Collection[str]
) -> None:
    """Report a tensor that nothing reads, since the model may have been trained with it."""
    layers = spec.all_layer_tensors().items()
    biases = {name.removesuffix("weight") + "bias" for name, each in layers if len(each.shape) == 2}
    unused = [
        name
        for name in stored - {*used, *biases, OUTPUT}
        if not spec.is_extra(name)
        and (name.rpartition(".")[0] not in quantised or name.endswith(".bias"))
        and not (quantised and name.endswith(("k_scale", "v_scale")))  # of the KV cache
    ]
    if not unused:
        return
    message = f"nothing in {spec.architecture} uses the checkpoint's tensor {min(unused)}"
    if spec.model_type not in LENIENT_FAMILIES:
        raise UserError(message)
    log.warning("The text may differ from the model's own: %s", message)


def read_headers(folder: Path, spec: ModelSpec) -> tuple[dict[str, tuple[str, str]], Headers]:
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


def read_eos(folder: Path) -> frozenset[int]:
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        eos = read_json(path).get("eos_token_id") if path.exists() else None
        if eos is not None:
            ids.update(eos if isinstance(eos, list) else [eos])
    return frozenset(ids)
