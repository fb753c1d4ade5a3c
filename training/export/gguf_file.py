"""Writes a head or a small model as the GGUF file that llama.cpp drafts with."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from serving.layers.rotary import RotaryEmbedding
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3 import EMBEDDING, FC_NORM, INPUT_NORM, Q_NORM, token_ids
from serving.models.draft.eagle3_config import HeadConfig
from serving.models.draft.sibling.rounding import Calibration
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.gguf.checkpoint import GgufCheckpoint
from serving.models.loader.gguf.header import read_header
from serving.models.loader.gguf.names import stored_names
from serving.models.spec import ModelSpec
from serving.tokenizer.tokenizer import Tokenizer

Type = gguf.GGMLQuantizationType

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
INTERLEAVED_ROPE = ("llama", "eagle3")
BLOCK = 32
HEAD_NAMES = {
    "fc.weight": "fc.weight",
    "norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
    "midlayer.hidden_norm.weight": "blk.0.attn_norm_2.weight",
    EMBEDDING: "token_embd.weight",
    INPUT_NORM: "enc.output_norm.weight",
}
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def why_not(kind: DrafterSpec, weights: Mapping[str, Tensor]) -> str | None:
    """Say why llama.cpp cannot run a drafter, if it cannot."""
    if kind.small:
        spec = kind.small.spec
        if spec.model_type not in ARCHITECTURES or any(spec.windows):
            return f"a {spec.architecture} cannot be written as GGUF"
        rotary, takes_factors = spec.rotary, ARCHITECTURES[spec.model_type] == "llama"
    else:
        config = HeadConfig.of(weights, kind.target.spec)
        if config.norm_output or FC_NORM.format(0) in weights or Q_NORM in weights:
            return "llama.cpp lacks this head's norms"
        rotary, takes_factors = config.rotary, True
    is_scaled = _rope(rotary)[1] is not None
    if rotary.gain != 1 or min(rotary.frequencies) <= 0 or (is_scaled and not takes_factors):
        return "its rope cannot be written as GGUF"
    return None


def write_head(
    weights: Mapping[str, Tensor], target: Checkpoint, tokenizer: Tokenizer, path: Path
) -> None:
    """Write a head without topic adapters, in 8 bits. It borrows the target's embedding."""
    spec = target.spec
    config = HeadConfig.of(weights, spec)
    file = _File(path, "eagle3", spec)
    neurons = len(weights["midlayer.mlp.up_proj.weight"])
    file.describe(1, neurons, config.heads, config.kv_heads, config.eps, config.rotary)
    file.writer.add_array("eagle3.target_layers", list(spec.aux_layers))
    file.writer.add_uint32("eagle3.target_hidden_size", spec.hidden_size)
    file.writer.add_bool("eagle3.norm_before_residual", config.norm_before_residual)
    file.writer.add_bool("eagle3.norm_before_fc", INPUT_NORM in weights)
    file.add_vocabulary(target, tokenizer)
    for name, tensor in weights.items():
        if name in HEAD_NAMES:
            file.add(HEAD_NAMES[name], tensor, Type.Q8_0)
        elif name.startswith("midlayer."):
            file.add(
                stored_names(name.replace("midlayer", "model.layers.0"))[-1], tensor, Type.Q8_0
            )
    file.writer.add_tensor("d2t", token_ids(weights).long().numpy())
    file.close()


def write_small_model(
    weights: FineTunedWeights,
    calibration: Calibration,
    target: Checkpoint,
    tokenizer: Tokenizer,
    path: Path,
) -> None:
    """Write its layers at 4 bits, scaled by the sizes of their activations, and the rest at 8."""
    spec = weights.spec
    file = _File(path, ARCHITECTURES[spec.model_type], spec)
    file.describe(
        spec.num_layers, spec.intermediate_size, spec.heads, spec.kv_heads, spec.eps, spec.rotary
    )
    file.add_vocabulary(target, tokenizer)
    for name in spec.tensors().keys() - spec.all_layer_tensors().keys():
        file.add(stored_names(name)[-1], weights.tensor(name), Type.Q8_0)
    for index in range(spec.num_layers):
        for name, tensor in _scaled_layer(weights, index, calibration).items():
            file.add(stored_names(name)[-1], tensor, Type.Q4_0)
    file.close()


def _scaled_layer(weights: FineTunedWeights, index: int, stats: Calibration) -> dict[str, Tensor]:
    """Return a layer's tensors, with AWQ's scales moved between them so that they cancel."""
    names = list(weights.spec.layer_tensors(index))
    names += [bias for name in names if (bias := name.replace(".weight", ".bias")) in weights]
    tensors = {name: weights.tensor(name).float() for name in names}
    layer = f"model.layers.{index}"
    for source, readers in (
        ("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
        ("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj")),
        ("mlp.up_proj", ("mlp.down_proj",)),
    ):
        if f"{layer}.{source}.bias" in tensors:
            continue
        scale = stats[f"{layer}.{readers[0]}"].scale
        name = f"{layer}.{source}.weight"
        tensors[name] = tensors[name] / (scale if tensors[name].ndim == 1 else scale[:, None])
        for reader in readers:
            tensors[f"{layer}.{reader}.weight"] = tensors[f"{layer}.{reader}.weight"] * scale
    return tensors


def _rope(rotary: RotaryEmbedding) -> tuple[float, Tensor | None]:
    """Return the base of the frequencies, and what each is divided by if they are scaled."""
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float64)
    count = len(frequencies)
    base = float((frequencies[0] / frequencies[1]) ** count)
    factors = base ** -(torch.arange(count) / count) / frequencies
    is_plain = torch.allclose(factors, torch.ones_like(factors), rtol=1e-3)
    return base, None if is_plain else factors.float()


class _File:
    def __init__(self, path: Path, architecture: str, spec: ModelSpec) -> None:
        self.writer = gguf.GGUFWriter(path, architecture)
        self._architecture = architecture
        self._spec = spec

    def describe(
        self,
        layers: int,
        neurons: int,
        heads: int,
        kv_heads: int,
        eps: float,
        rotary: RotaryEmbedding,
    ) -> None:
        writer, spec = self.writer, self._spec
        writer.add_block_count(layers)
        writer.add_context_length(spec.context)
        writer.add_embedding_length(spec.hidden_size)
        writer.add_feed_forward_length(neurons)
        writer.add_head_count(heads)
        writer.add_head_count_kv(kv_heads)
        writer.add_key_length(spec.head_dim)
        writer.add_value_length(spec.head_dim)
        writer.add_layer_norm_rms_eps(eps)
        writer.add_vocab_size(spec.vocab_size)
        writer.add_rope_dimension_count(2 * len(rotary.frequencies))
        base, factors = _rope(rotary)
        writer.add_rope_freq_base(base)
        self._rotated = 2 * len(rotary.frequencies)
        if factors is not None:
            writer.add_tensor("rope_freqs.weight", factors.numpy())

    def add_vocabulary(self, target: Checkpoint, tokenizer: Tokenizer) -> None:
        """Write the target's tokens, which llama.cpp compares with those of the target's file."""
        if isinstance(target, GgufCheckpoint):
            metadata = read_header(target.path).metadata
            own = {k: v for k, v in metadata.items() if k.startswith("tokenizer.ggml.") and v != []}
        else:
            own = _vocabulary_of(tokenizer)
        tokens = own["tokenizer.ggml.tokens"]
        size = self._spec.vocab_size
        paddings: dict[str, list[Any]] = {
            "tokenizer.ggml.tokens": [f"[PAD{index}]" for index in range(len(tokens), size)],
            "tokenizer.ggml.token_type": [int(gguf.TokenType.UNUSED)] * size,
            "tokenizer.ggml.scores": [0.0] * size,
        }
        for key, value in own.items():
            if key in paddings:
                value = [*value, *paddings[key]][:size]
            if key.endswith("_token_id"):
                self.writer.add_uint32(key, value)
            else:
                self.writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    def add(self, name: str, tensor: Tensor, matrix_type: Type) -> None:
        tensor = tensor.float()
        if self._architecture in INTERLEAVED_ROPE and re.search(r"attn_[qk]\.", name):
            # llama.cpp rotates neighbours, where transformers pairs the two halves of a head.
            rows = torch.arange(len(tensor)).view(-1, self._spec.head_dim)
            rotated, rest = rows[:, : self._rotated], rows[:, self._rotated :]
            interleaved = rotated.unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
            tensor = tensor[torch.cat([interleaved, rest], 1).flatten()]
        kind = (
            Type.F32 if tensor.ndim == 1 else Type.F16 if tensor.shape[1] % BLOCK else matrix_type
        )
        self.writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)

    def close(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()


def _vocabulary_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """Describe a tokenizer in GGUF's keys. A drafter never tokenizes, so it needs no more rules."""
    text_of = {token: text for text, token in tokenizer.vocabulary().items()}
    tokens = [text_of.get(token, f"[PAD{token}]") for token in range(max(text_of) + 1)]
    model = json.loads(tokenizer.serialise())["model"]
    is_byte_level = not model.get("byte_fallback")

    def type_of(text: str) -> gguf.TokenType:
        if text in tokenizer.special_tokens:
            return gguf.TokenType.CONTROL
        if text in tokenizer.added_tokens:
            return gguf.TokenType.USER_DEFINED
        is_byte = not is_byte_level and BYTE_TOKEN.fullmatch(text)
        return gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL

    keys: dict[str, object] = {"tokens": tokens, "token_type": [int(type_of(t)) for t in tokens]}
    if is_byte_level:
        merges = [each if isinstance(each, str) else " ".join(each) for each in model["merges"]]
        keys |= {"model": "gpt2", "pre": "gpt-2", "merges": merges}
    else:
        keys |= {"model": "llama", "scores": [0.0] * len(tokens)}
    added = tokenizer.encode("", add_special_tokens=True)
    keys |= {"add_bos_token": bool(added), "add_eos_token": False}
    if added:
        keys["bos_token_id"] = added[0]
    if tokenizer.eos is not None:
        keys["eos_token_id"] = tokenizer.eos
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
