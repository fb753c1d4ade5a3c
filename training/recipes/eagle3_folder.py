"""Writes a head as the EAGLE-3 folder that vLLM and SGLang load, and fetches published ones."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from conf.errors import UserError
from serving.models.draft.eagle3 import mlp_weights, token_ids
from serving.models.draft.eagle3_config import CONFIG, HeadConfig
from serving.models.draft.eagle3_published import (
    AUX_LAYERS_KEY,
    CONFIG_FILE,
    NORM_OF_FLAG,
    WEIGHTS_FILE,
)
from serving.models.draft.topic_router import ADAPTERS
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import snapshot
from training.recipes.topic_adapters import ROUTER_PREFIX, TOPIC_ADAPTER_PREFIX


def write_head(
    weights: Mapping[str, Tensor],
    target: Checkpoint,
    folder: Path,
    topic_adapter: int | None = None,
) -> None:
    """Write a head's base, or its base with one topic adapter merged into the MLP.

    Unless the head has its own, the embedding is left out, as both servers borrow the target's.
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
    config = _head_config(tensors, target)
    tensors.pop(CONFIG, None)
    save_file({**tensors, "t2d": in_draft_vocabulary}, folder / WEIGHTS_FILE, {"format": "pt"})
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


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


def _head_config(tensors: Mapping[str, Tensor], target: Checkpoint) -> dict[str, Any]:
    """Build config.json. The format calls the head a Llama, whatever the target's family.

    Auxiliary layers are listed only if they are unusual, and then as each server numbers them.
    """
    from transformers import AutoConfig  # slow to import, and seldom needed

    spec = target.spec
    target_config = AutoConfig.for_model(**target.config()).get_text_config()
    unusual: dict[str, Any] = {}
    own = HeadConfig.of(tensors, spec)
    rope = own.rope_parameters or spec.own_head_rope or target_config.rope_parameters
    rope = dict(rope.get("sliding_attention", rope))  # as `ModelSpec.rotary`
    if share := rope.pop("partial_rotary_factor", None):
        unusual["partial_rotary_factor"] = share
    flags = {flag: name in tensors for flag, name in NORM_OF_FLAG.items()}
    flags |= {"norm_before_residual": own.norm_before_residual, "norm_output": own.norm_output}
    unusual |= {flag: True for flag, is_set in flags.items() if is_set}
    if layers := spec.chosen_aux_layers:
        unusual[AUX_LAYERS_KEY] = layers
        unusual["eagle_config"] = {AUX_LAYERS_KEY: [layer - 1 for layer in layers]}
    return unusual | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": len(tensors["d2t"]),
        "hidden_size": spec.hidden_size,
        "intermediate_size": len(tensors["midlayer.mlp.up_proj.weight"]),
        "num_attention_heads": own.heads,
        "num_key_value_heads": own.kv_heads,
        "head_dim": spec.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": own.eps,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "max_position_embeddings": spec.context,
        "torch_dtype": str(tensors["fc.weight"].dtype).removeprefix("torch."),
        "bos_token_id": getattr(target_config, "bos_token_id", None),
        "eos_token_id": getattr(target_config, "eos_token_id", None),
    }
