"""Checks a model's GGUF files against each other and their metadata, from the headers alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gguf import MODEL_ARCH, get_tensor_name_map
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.checkpoint import dequantised
from serving.models.loader.gguf.blocks import FLOAT_TYPES
from serving.models.loader.gguf.checkpoint import GgufCheckpoint
from serving.models.loader.gguf.config import read_config
from serving.models.loader.gguf.header import Header, read_header
from serving.models.loader.gguf.stored_tensor import StoredTensor
from serving.models.spec import ModelSpec

ROPE_FACTORS = "rope_freqs.weight"  # what each of the rope's frequencies is divided by
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def inspect_gguf(
    paths: Sequence[Path], make_spec: Callable[[dict[str, Any]], ModelSpec]
) -> GgufCheckpoint:
    """Open a model's files. `make_spec` reads the contents of a config.json."""
    header = _join_splits(paths)
    config = read_config(header)
    spec = make_spec(config)
    tensors = _match_tensors(header, spec)
    hf_config: dict[str, Any] | None = config
    if ROPE_FACTORS in header.tensors:
        factors = _rope_factors(header.tensors[ROPE_FACTORS], spec)
        frequencies = torch.tensor(spec.rotary.frequencies) / factors
        spec = replace(spec, rotary=replace(spec.rotary, frequencies=tuple(frequencies.tolist())))
        # Only an export needs the settings behind the factors. They are Llama 3's, if they fit.
        rope = config["rope_parameters"] | LLAMA_3_ROPE | {"factor": float(factors.max())}
        hf_config = config | {"rope_parameters": rope}
        if not torch.tensor(make_spec(hf_config).rotary.frequencies).allclose(frequencies, atol=0):
            hf_config = None

    checkpoint = GgufCheckpoint(
        folder=header.path.parent,
        spec=spec,
        files={name: (stored.path.name, name) for name, stored in tensors.items()},
        eos=frozenset(config["eos_token_id"]),
        fingerprint="",
        path=header.path,
        tensors=tensors,
        hf_config=hf_config,
    )
    return replace(checkpoint, fingerprint=checkpoint.digest())


def _join_splits(paths: Sequence[Path]) -> Header:
    """Return the first file's metadata, with the tensors of all the files."""
    for path in paths:
        if len(paths) > 1 and not path.exists():
            raise UserError(f"the split {path} is missing")
    headers = [read_header(path) for path in paths]
    for index, header in enumerate(headers):
        number = header.value("split.no", int, 0)
        count = header.value("split.count", int, 1) or 1  # a merged file has 0
        if (number, count) != (index, len(paths)):
            raise UserError(
                f"{header.path} is split {number + 1} of {count}, so its name must end in"
                f" -{number + 1:05}-of-{count:05}.gguf, with the other splits beside it"
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if len(tensors) < sum(len(header.tensors) for header in headers):
        raise UserError(f"the splits of {paths[0]} repeat a tensor, so they are not of one model")
    return replace(headers[0], tensors=tensors)


def _match_tensors(header: Header, spec: ModelSpec) -> dict[str, StoredTensor]:
    """Find each of the family's tensors, and refuse any other, since it may change the output."""
    names = get_tensor_name_map(MODEL_ARCH[spec.model_type.upper()], spec.num_layers)
    required = spec.tensor_shapes()
    biases = {
        name.removesuffix("weight") + "bias": tensor.shape[:1]
        for name, tensor in spec.all_layer_tensors().items()
        if len(tensor.shape) == 2
    }
    tensors = {}
    for name, shape in (required | biases).items():
        stored_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if stored_name in header.tensors:
            tensors[name] = header.tensors[stored_name]
            _check(tensors[name], shape)
        elif name in required:
            raise UserError(f"{header.path} lacks the tensor {stored_name}")
    used = {ROPE_FACTORS, *(stored.name for stored in tensors.values())}
    if unknown := header.tensors.keys() - used:
        raise UserError(f"{header.path} has the tensor {min(unknown)!r}, which is not supported")
    return tensors


def _check(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    if stored.shape != shape:
        raise UserError(
            f"{stored.path}: {stored.name} has shape {stored.shape}, but the metadata imply {shape}"
        )
    if len(shape) == 1 and stored.type not in FLOAT_TYPES:
        raise UserError(f"{stored.path}: {stored.name} is quantised, which only a matrix may be")


def _rope_factors(stored: StoredTensor, spec: ModelSpec) -> Tensor:
    _check(stored, (spec.head_dim // 2,))
    factors = dequantised(stored.read(torch.arange(spec.head_dim // 2))).float()
    if not (factors > 0).all():
        raise UserError(f"{stored.path} is corrupt: {stored.name} is not positive")
    return factors
