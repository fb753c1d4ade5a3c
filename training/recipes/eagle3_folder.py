"""Reads and writes a head as the EAGLE-3 folder that vLLM and SGLang load, and others publish."""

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
from serving.models.loader.hub import snapshot
from serving.models.loader.model_files import read_json
from training.recipes.topic_adapters import ROUTER_PREFIX, TOPIC_ADAPTER_PREFIX

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# Each of these changes the head's equations.
UNSUPPORTED_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
IGNORED_TENSORS = ("t2d", "embed_tokens.weight")


def write_head(
    weights: Mapping[str, Tensor],
    target: Checkpoint,
    folder: Path,
    topic_adapter: int | None = None,
) -> None:
    """Write a head's base, or its base with one topic adapter merged into the MLP.

    The embedding is left out, as both servers borrow the target's.
    """
    merged = range(0)
    if topic_adapter:
        count = len(weights.get(ADAPTERS, ()))
        if topic_adapter > count:
            raise UserError(f"adapter={topic_adapter}: this version has {count} topic adapters")
        merged = range(topic_adapter, topic_adapter + 1)
    tensors = {
        name: tensor
        for name, tensor in weights.items()
        if not name.startswith((TOPIC_ADAPTER_PREFIX, ROUTER_PREFIX))
    }
    tensors |= mlp_weights(weights, merged)
    in_draft_vocabulary = torch.zeros(target.spec.vocab_size, dtype=torch.bool)
    in_draft_vocabulary[token_ids(tensors)] = True
    save_file({**tensors, "t2d": in_draft_vocabulary}, folder / WEIGHTS_FILE, {"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(_head_config(tensors, target), indent=2) + "\n")


def find_head(name: str) -> Path:
    """Resolve train.start, a folder or a hub name, to a folder. Download it if need be."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or name.startswith(("/", ".", "~")):
        raise UserError(f"train.start={name} is not a folder")
    files = [CONFIG_FILE, WEIGHTS_FILE]
    with contextlib.suppress(UserError):  # as with a model, a copy on disk needs no network
        cached = snapshot(name, files, local_files_only=True)
        if (cached / WEIGHTS_FILE).exists():
            return cached
    return snapshot(name, files)


def read_head(drafter_spec: DrafterSpec) -> dict[str, Tensor]:
    """Read the head in `drafter_spec.start`, and check its shapes.

    The gate will show whether it suits the target, auxiliary layers and rope included.
    """
    folder = drafter_spec.start
    assert folder is not None
    config = read_json(folder / CONFIG_FILE)
    try:
        for flag in UNSUPPORTED_FLAGS:
            if config.get(flag):
                raise BadDrafterError(f"it sets {flag}, which is not supported")
        tensors = {}
        for stored_name, tensor in load_file(folder / WEIGHTS_FILE).items():
            name = stored_name.removeprefix("model.").replace("layers.0.", "midlayer.")
            if name not in IGNORED_TENSORS:
                tensors[name] = tensor.clone()
        if "d2t" not in tensors:  # it has the target's whole vocabulary
            vocab_size = len(tensors.get("lm_head.weight", ()))
            tensors["d2t"] = torch.zeros(vocab_size, dtype=torch.int64)
        drafter_spec.check(tensors)
    except (OSError, SafetensorError, BadDrafterError) as reason:
        raise UserError(f"{folder} is not an EAGLE-3 head for this model: {reason}") from None
    return tensors


def _head_config(tensors: Mapping[str, Tensor], target: Checkpoint) -> dict[str, Any]:
    """Build config.json. The format calls the head a Llama, whatever the target's family.

    It lists no auxiliary layers: the two servers number them differently, and both default to ours.
    """
    from transformers import AutoConfig  # slow to import, and seldom needed

    spec = target.spec
    target_config = AutoConfig.for_model(**target.config())
    rope = dict(target_config.rope_parameters)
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
        "bos_token_id": target_config.bos_token_id,
        "eos_token_id": target_config.eos_token_id,
    }
