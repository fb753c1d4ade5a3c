"""Tiny GGUF files, written by the `gguf` package and laid out as llama.cpp's converter does."""

import json
import re
import zlib
from itertools import cycle

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

from serving.models.loader.gguf.blocks import QUANTISED_TYPES

# The dimensions of a tiny model whose rows are whole blocks of the K-quants.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
# The package cannot quantise to these. Each has the places of a block's float16s, and their sizes.
RANDOM_BLOCKS = {
    "Q4_K": {0: 2e-4, 2: 1.5e-3},
    "Q5_K": {0: 1e-4, 2: 1.5e-3},
    "Q6_K": {208: 4e-5},
    "IQ4_NL": {0: 8e-4},
    "IQ4_XS": {0: 4e-5},
}


def encode(weights, type_name, seed=0):
    """Return the data of a tensor of this type: the weights quantised, or else random blocks."""
    kind = GGMLQuantizationType[type_name]
    if type_name not in RANDOM_BLOCKS:
        return gguf.quantize(weights, kind)
    rng = np.random.default_rng(seed)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(weights.size // block_weights, block_bytes), dtype=np.uint8)
    for place, size in RANDOM_BLOCKS[type_name].items():
        halves = rng.uniform(0.5 * size, 1.5 * size, (len(blocks), 1)).astype(np.float16)
        blocks[:, place : place + 2] = halves.view(np.uint8)
    return blocks.reshape(len(weights), -1)


def write_gguf(path, source, types=tuple(QUANTISED_TYPES), metadata=None, tensors=None, **options):
    """Convert the checkpoint `source`, whose matrices take the types in turn. Return the path.

    `metadata` and `tensors` add to the file's own, or with None remove them.
    """
    spec = source.spec
    family = spec.model_type.replace("mistral", "llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], spec.num_layers)
    converted = {}
    for name in sorted(source.files):
        weights = source.tensor(name).float().numpy()
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = weights.reshape(-1, 2, spec.head_dim // 2, *weights.shape[1:])
            weights = np.stack([halves[:, 0], halves[:, 1]], 2).reshape(weights.shape)
        converted[names.get_name(name, (".weight", ".bias"))] = weights
    metadata = _metadata(source, family) | (metadata or {})
    return write_tensors(path, family, metadata, converted | (tensors or {}), types, **options)


def write_tensors(path, family, metadata, tensors, types, **options):
    """Write a file, leaving out what is None. Its matrices take the types in turn."""
    writer = gguf.GGUFWriter(path, family, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    next_types = cycle(types)
    for name, weights in tensors.items():
        if weights is not None:
            is_matrix = weights.ndim > 1 and not re.search("conv1d|gate_inp", name)
            type_name = next(next_types) if is_matrix else "F32"
            data = encode(weights, type_name, zlib.crc32(name.encode()))
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(source, family):
    spec = source.spec
    settings = {
        "embedding_length": spec.hidden_size,
        "feed_forward_length": spec.intermediate_size,
        "block_count": spec.num_layers,
        "context_length": spec.context,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_dim,
        "attention.layer_norm_rms_epsilon": spec.eps,
        "rope.freq_base": float(source.config()["rope_parameters"]["rope_theta"]),
    }
    metadata = {f"{family}.{key}": value for key, value in settings.items()}
    if (source.folder / "tokenizer.json").exists():
        metadata |= vocabulary_of(source.folder)
    return metadata


def vocabulary_of(folder):
    """Return the metadata for SmolLM2's tokenizer, or a part of it, in this folder."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids = tokenizer["model"]["vocab"]
    added = {token["id"] for token in tokenizer["added_tokens"]}
    types = [TokenType.CONTROL if token in added else TokenType.NORMAL for token in range(len(ids))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.chat_template": config["chat_template"],
    }
