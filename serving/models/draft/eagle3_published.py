"""Reads an EAGLE-3 or 3.1 head in the layout of `speculators`, SpecForge or the paper's code."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from conf.errors import UserError, summary
from serving.models.draft.drafter import BadDrafterError, DrafterSpec
from serving.models.draft.eagle3 import EMBEDDING, FC_NORM, INPUT_NORM
from serving.models.draft.eagle3_config import CONFIG, HeadConfig
from serving.models.hf_config import read_rotary
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.model_files import read_json
from serving.models.spec import ModelSpec

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
NORM_OF_FLAG = {"norm_before_fc": INPUT_NORM, "fc_norm": FC_NORM.format(0)}


def read_aux_layers(folder: Path, spec: ModelSpec) -> tuple[int, ...]:
    """Return the target's layers whose inputs the head reads."""
    config = read_json(folder / CONFIG_FILE)
    nested = config.get("eagle_config")
    layers, offset = config.get(AUX_LAYERS_KEY), 0
    if not layers and isinstance(nested, dict):  # SpecForge names the layers whose outputs it reads
        layers, offset = nested.get(AUX_LAYERS_KEY), 1
    if not layers:
        return spec.aux_layers
    allowed = range(-offset, spec.num_layers - offset)
    if not isinstance(layers, list) or any(layer not in allowed for layer in layers):
        raise _misfit(folder, f"it reads the layers {layers}, and the model has {spec.num_layers}")
    return tuple(int(layer) + offset for layer in layers)


def read_head(drafter_spec: DrafterSpec) -> dict[str, Tensor]:
    """Read and check the head in `drafter_spec.start`, as the tensors of a version."""
    folder, target = drafter_spec.start, drafter_spec.target
    assert folder is not None
    config = read_json(folder / CONFIG_FILE)
    try:
        tensors = _read_tensors(folder, target)
        for flag, name in NORM_OF_FLAG.items():
            if not config.get(flag):
                tensors.pop(name, None)
            elif name not in tensors:
                raise BadDrafterError(f"it sets {flag}, and {name} is missing")
        own = _head_config(config, target)
        if own != HeadConfig.of({}, target.spec):
            tensors[CONFIG] = own.as_tensor()
        drafter_spec.check(tensors)
    except (OSError, SafetensorError, BadDrafterError) as reason:
        raise _misfit(folder, reason) from None
    return tensors


def _read_tensors(folder: Path, target: Checkpoint) -> dict[str, Tensor]:
    tensors = {}
    for stored_name, tensor in load_file(folder / WEIGHTS_FILE).items():
        name = stored_name.removeprefix("model.").replace("layers.0.", "midlayer.")
        if name != "t2d" and not name.startswith("verifier_"):
            tensors[name] = tensor.clone()
    if "d2t" not in tensors:  # it has the target's whole vocabulary
        tensors["d2t"] = torch.zeros(len(tensors.get("lm_head.weight", ())), dtype=torch.int64)
    if (own := tensors.get(EMBEDDING)) is not None:
        targets = target.tensor(f"{target.spec.embedding_module}.weight")
        # `speculators` saves NaN for an embedding that is to be borrowed.
        if own.isnan().all() or torch.equal(own, targets.to(own.dtype)):
            del tensors[EMBEDDING]
    return tensors


def _head_config(config: dict[str, Any], target: Checkpoint) -> HeadConfig:
    """Read the settings. A file that does not describe its layer gets the target's."""
    from transformers import AutoConfig  # slow to import, and seldom needed

    spec = target.spec
    flags = bool(config.get("norm_before_residual")), bool(config.get("norm_output"))
    described = config.get("transformer_layer_config", config)
    if "num_attention_heads" not in described:
        return HeadConfig(spec.heads, spec.kv_heads, spec.eps, spec.rotary, *flags)
    try:
        layer = AutoConfig.for_model(**{"model_type": "llama", **described})
        rotary = read_rotary(layer, spec.head_dim, partial=True)
    except Exception as error:  # transformers' checks raise many kinds
        raise BadDrafterError(f"its {CONFIG_FILE} cannot be read: {summary(error)}") from None
    if layer.hidden_act != "silu" or getattr(layer, "head_dim", None) not in (None, spec.head_dim):
        raise BadDrafterError(f"it needs the silu activation, and heads of size {spec.head_dim}")
    heads = layer.num_attention_heads, layer.num_key_value_heads
    return HeadConfig(*heads, layer.rms_norm_eps, rotary, *flags, dict(layer.rope_parameters))


def _misfit(folder: Path, reason: object) -> UserError:
    return UserError(f"{folder} is not an EAGLE-3 head for this model: {reason}")
