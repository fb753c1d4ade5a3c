"""Checks a model's GGUF files against each other and their metadata, from the headers alone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conf.errors import UserError
from serving.models.families.qwen.qwen3_5 import Qwen35Spec
from serving.models.loader.checkpoint import dequantised
from serving.models.loader.gguf.blocks import FLOAT_TYPES
from serving.models.loader.gguf.checkpoint import GgufCheckpoint
from serving.models.loader.gguf.config import read_config
from serving.models.loader.gguf.family_config import LONG_ROPE_FACTORS, ROPE_FACTORS
from serving.models.loader.gguf.header import Header, read_header
from serving.models.loader.gguf.names import find, split_merged, stored_names
from serving.models.loader.gguf.stored_tensor import StoredTensor
from serving.models.spec import ModelSpec
from serving.models.views import View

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
    spec = replace(spec, has_mtp=f"blk.{spec.num_layers}.nextn.eh_proj.weight" in header.tensors)
    tensors, views = _match_tensors(header, spec)
    hf_config: dict[str, Any] | None = config
    if ROPE_FACTORS in header.tensors and "rope_theta" in config["rope_parameters"]:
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
        views=views,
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


def _match_tensors(
    header: Header, spec: ModelSpec
) -> tuple[dict[str, StoredTensor], dict[str, View]]:
    """Find each of the family's tensors, and refuse any other, since it may change the output."""
    experts = spec.experts.count if spec.experts else 0
    views = {name: view for name, view in spec.views().items() if view.index is None}
    required = {name: shape for name, shape in spec.tensor_shapes().items() if name not in views}
    required |= {view.name: view.shape for view in views.values()}
    biases = {
        name.removesuffix("weight") + "bias": tensor.shape[:1]
        for name, tensor in spec.all_layer_tensors().items()
        if len(tensor.shape) == 2 and name not in views
    }
    stored_tensors = header.tensors
    if isinstance(spec, Qwen35Spec):
        stored_tensors = split_merged(stored_tensors, spec.delta.heads, spec.delta.value_dim)
    tensors = {}
    for name, shape in (required | biases).items():
        if stored := find(name, stored_tensors, experts):
            _check(stored, shape)
            tensors[name] = replace(stored, shape=shape)
        elif name in required:
            raise UserError(f"{header.path} lacks the tensor {stored_names(name)[-1]}")
    used = {ROPE_FACTORS, *LONG_ROPE_FACTORS.values(), *(each.name for each in tensors.values())}
    if unknown := [name for name in header.tensors.keys() - used if not _is_extra(name, spec)]:
        raise UserError(f"{header.path} has the tensor {min(unknown)!r}, which is not supported")
    return tensors, views


def _is_extra(stored_name: str, spec: ModelSpec) -> bool:
    """Tell whether a tensor is of a further MTP layer, or for keys that its layer borrows."""
    layer = re.match(r"blk\.(\d+)\.(attn_[kv][._])?", stored_name)
    if layer is None:
        return False
    if int(layer[1]) >= spec.num_layers:
        return spec.state_size > 0
    return bool(layer[2]) and not spec.kv_shape(int(layer[1]))[0]


def _check(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    """Check a tensor's shape, of which the converter drops any axes of length 1."""
    if [size for size in stored.shape if size > 1] != [size for size in shape if size > 1]:
        raise UserError(
            f"{stored.path}: {stored.name} has shape {stored.shape}, but the metadata imply {shape}"
        )
    if len(shape) != 2 and stored.type not in FLOAT_TYPES:
        raise UserError(f"{stored.path}: {stored.name} is quantised, which only a matrix may be")


def _rope_factors(stored: StoredTensor, spec: ModelSpec) -> Tensor:
    _check(stored, (spec.head_dim // 2,))
    factors = dequantised(stored.read(torch.arange(spec.head_dim // 2))).float()
    if not (factors > 0).all():
        raise UserError(f"{stored.path} is corrupt: {stored.name} is not positive")
    return factors
