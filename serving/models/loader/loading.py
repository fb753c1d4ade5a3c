"""Finds a model by name or folder, and refuses what the engine would get wrong."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from conf.errors import UserError
from serving.models.gpt2 import Gpt2Spec
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import SMALL_FILES, WEIGHT_FILES, read_json, snapshot
from serving.models.spec import ModelSpec

ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
GPT2 = "GPT2LMHeadModel"
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def open_checkpoint(
    model: str, revision: str | None = None, *, drafter: bool = False
) -> Checkpoint:
    """Downloads only if the model is not on disk, and the weights only if they are supported."""
    known = (*ARCHITECTURES, GPT2) if drafter else ARCHITECTURES
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"revision is for a model on the hub, and {model} is a folder")
        return _inspect(folder.resolve(), known)
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise UserError(f"model {model!r} is not a folder")
    with contextlib.suppress(UserError):  # another program may have cached only part of it
        folder = snapshot(model, SMALL_FILES + WEIGHT_FILES, revision, local_files_only=True)
        if (folder / "tokenizer_config.json").exists():
            return _inspect(folder, known)
    _read_spec(snapshot(model, SMALL_FILES, revision), known)
    return _inspect(snapshot(model, SMALL_FILES + WEIGHT_FILES, revision), known)


def _read_spec(folder: Path, known: tuple[str, ...]) -> ModelSpec:
    raw = read_json(folder / "config.json")
    architecture = (raw.get("architectures") or [raw.get("model_type")])[0]
    if architecture not in known:
        raise UserError(f"the architecture {architecture} is not supported; use {', '.join(known)}")
    if quantisation := raw.get("quantization_config") or raw.get("quantization"):
        raise UserError(
            f"quantised checkpoints ({quantisation.get('quant_method', 'unnamed method')}) are not"
            " supported; use the 16-bit checkpoint, with weights=int8 to save memory"
        )
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"{folder / 'config.json'} is not valid: {error}") from None
    if architecture == GPT2:
        usual = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
        if config.activation_function != "gelu_new" or not usual:
            raise UserError("only GPT-2's own activation and attention scaling are supported")
        return Gpt2Spec.of(config)
    if config.hidden_act != "silu" or raw.get("rope_interleaved"):
        raise UserError("only the silu activation and non-interleaved rope are supported")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, gain = _rope(config, head_dim)
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=tuple(window if kind == "sliding_attention" else 0 for kind in kinds),
        context=config.max_position_embeddings,
        eps=config.rms_norm_eps,
        frequencies=tuple(frequencies.tolist()),
        rotary_gain=gain,
        qk_norm=config.model_type == "qwen3",
        tied=config.tie_word_embeddings,
    )


def _rope(config: Any, head_dim: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"rope scaling {rope} is not supported; use whole-head {', '.join(ROPE_TYPES)}"
        )
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)


def _inspect(folder: Path, known: tuple[str, ...]) -> Checkpoint:
    spec = _read_spec(folder, known)
    index = folder / "model.safetensors.index.json"
    shards = read_json(index).get("weight_map", {}).values() if index.exists() else None
    files: dict[str, tuple[str, str]] = {}
    shapes = spec.tensor_shapes()
    for shard in sorted(set(shards or ["model.safetensors"])):
        try:
            with safe_open(folder / shard, "pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    files[name := spec.own_name(stored)] = shard, stored
                    if shape := shapes.get(name):
                        shape = shape[::-1] if spec.is_transposed(name) else shape
                        _check(name, file.get_slice(stored), shape)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read safetensors weights {folder / shard}: {error}") from None
    if missing := sorted(shapes.keys() - files.keys()):
        raise UserError(f"the checkpoint in {folder} lacks the tensor {missing[0]}")
    checkpoint = Checkpoint(folder, spec, files, _eos(folder), "")
    return replace(checkpoint, fingerprint=checkpoint.digest())


def _check(name: str, tensor: Any, shape: tuple[int, ...]) -> None:
    if tensor.get_dtype() not in ("BF16", "F16", "F32"):
        raise UserError(f"{name} is quantised as {tensor.get_dtype()}, which is not supported")
    if tuple(tensor.get_shape()) != shape:
        raise UserError(f"{name} has shape {tensor.get_shape()}, but config.json implies {shape}")


def _eos(folder: Path) -> frozenset[int]:
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists() and (found := read_json(path).get("eos_token_id")) is not None:
            ids.update(found if isinstance(found, list) else [found])
    return frozenset(ids)
