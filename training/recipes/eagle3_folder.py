"""A head as the EAGLE-3 folder that vLLM and SGLang load, and that others publish."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from conf.errors import UserError
from serving.models.draft.drafter import BadDrafterError, DrafterSpec
from serving.models.draft.eagle3 import mlp_weights, token_ids
from serving.models.draft.topic_router import ADAPTERS
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import read_json, snapshot

# Each changes the head's equations.
VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
UNUSED = ("t2d", "embed_tokens.weight")


def write_head(
    weights: Mapping[str, Tensor], target: Checkpoint, folder: Path, adapter: int | None = None
) -> None:
    """The base, or the base with one adapter. Both servers borrow the target's embedding."""
    if adapter and adapter > (count := len(weights.get(ADAPTERS, ()))):
        raise UserError(f"adapter={adapter}: this version has {count} adapters")
    tensors = {k: t for k, t in weights.items() if not k.startswith(("adapters.", "topics."))}
    tensors |= mlp_weights(weights, range(adapter, adapter + 1) if adapter else range(0))
    in_draft = torch.zeros(target.spec.vocab_size, dtype=torch.bool)
    in_draft[token_ids(tensors)] = True
    save_file({**tensors, "t2d": in_draft}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_config(tensors, target), indent=2) + "\n")


def find_head(name: str) -> Path:
    """A folder, or a hub name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"train.start={name} is not a folder")
    files = ["config.json", "model.safetensors"]
    with contextlib.suppress(UserError):  # as with a model, a copy on disk needs no network
        if ((folder := snapshot(name, files, local_files_only=True)) / files[1]).exists():
            return folder
    return snapshot(name, files)


def read_head(drafter_spec: DrafterSpec) -> dict[str, Tensor]:
    """Its `start`. Whether that suits the target, taps and rope included, the gate will say."""
    folder = drafter_spec.start
    assert folder is not None
    config = read_json(folder / "config.json")
    try:
        if variant := next(filter(config.get, VARIANTS), None):
            raise BadDrafterError(f"it sets {variant}, which is not supported")
        tensors = {
            name.removeprefix("model.").replace("layers.0.", "midlayer."): tensor.clone()
            for name, tensor in load_file(folder / "model.safetensors").items()
        }
        tensors = {name: tensor for name, tensor in tensors.items() if name not in UNUSED}
        untrimmed = torch.zeros(len(tensors.get("lm_head.weight", ())), dtype=torch.int64)
        drafter_spec.check(tensors := {"d2t": untrimmed} | tensors)
    except (OSError, SafetensorError, BadDrafterError) as reason:
        raise UserError(f"{folder} is not an EAGLE-3 head for this model: {reason}") from None
    return tensors


def _config(tensors: Mapping[str, Tensor], target: Checkpoint) -> dict[str, Any]:
    """With no tap ids: the two servers number them differently, and both default to ours."""
    from transformers import AutoConfig  # seconds, which a trainer seldom needs to spend

    spec = target.spec
    theirs = AutoConfig.for_model(**read_json(target.folder / "config.json"))
    rope = dict(theirs.rope_parameters)
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": len(tensors["d2t"]),
        "hidden_size": spec.hidden_size,
        "intermediate_size": len(tensors["midlayer.mlp.up_proj.weight"]),
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": spec.eps,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "max_position_embeddings": spec.context,
        "torch_dtype": str(tensors["fc.weight"].dtype).removeprefix("torch."),
        "bos_token_id": theirs.bos_token_id,
        "eos_token_id": theirs.eos_token_id,
    }
