"""Opens any decoder that transformers knows, for the parts of it that training reads."""

import contextlib
import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from conf.errors import UserError, summary
from serving.distributed.sharding import TensorSpec
from serving.layers.factory import LayerFactory, TensorSource
from serving.layers.norm import LayerNorm
from serving.layers.rotary import RotaryEmbedding
from serving.models.loader.checkpoint import FIRST_ROWS, Checkpoint
from serving.models.loader.folder import read_eos, read_headers
from serving.models.loader.hub import NotOnDiskError, snapshot
from serving.models.loader.model_files import SMALL_FILES, WEIGHT_FILES, overridden, read_json
from serving.models.spec import ModelSpec
from serving.models.target_head import OUTPUT_BIAS
from serving.ops.base import RMSNorm

# The head is a Llama layer, whatever the target is, so it has shapes of its own.
HEAD_DIM = 64
ROPE_THETA = 10000.0
DEFAULT_EPS = 1e-5
DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class ExternalSpec(ModelSpec):
    """A target with no layers of ours. Its attention's dimensions are those of its head."""

    architecture = "a model that the engine does not run"
    model_type = "external"
    own_head_rope: ClassVar[dict[str, Any]] = {"rope_type": "default", "rope_theta": ROPE_THETA}

    norm_name: str  # of the final norm's module, in transformers
    norm_weight: tuple[float, ...] = ()
    norm_bias: tuple[float, ...] | None = None  # None for an RMSNorm

    @classmethod
    def from_config(cls, config: Any) -> NoReturn:
        raise NotImplementedError("`open_external` needs the model's modules too")

    def layer_tensors(self, index: int) -> dict[str, TensorSpec]:
        return {}

    def build_layer(self, factory: LayerFactory, index: int) -> NoReturn:
        raise UserError("the engine cannot run this model; it can only be learned from")

    def canonical_name(self, stored: str) -> str:
        return stored

    def read_final_norm(self, weights: TensorSource) -> RMSNorm | LayerNorm:
        weight = torch.tensor(self.norm_weight) * self.logit_scale
        if self.norm_bias is None:
            return RMSNorm(weight, self.eps)
        return LayerNorm(weight, torch.tensor(self.norm_bias) * self.logit_scale, self.eps)


class ExternalCheckpoint(Checkpoint):
    def digest(self) -> str:
        """Hash the first rows of every matrix in the files."""
        files, headers = read_headers(self.folder, self.spec)
        whole = replace(self, files=files)
        matrices = sorted(name for name, (_, shape) in headers.items() if len(shape) == 2)
        samples = (whole.tensor(name, FIRST_ROWS).float().numpy().tobytes() for name in matrices)
        return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def open_external(
    model: str, revision: str | None, overrides: Mapping[str, Any], *, fetch: bool = True
) -> Checkpoint:
    """Find a folder or a hub model. Its tensors are read from the files only as they are needed."""
    folder = _find(model, revision, fetch)
    network = _empty_network(folder, overrides)
    names = {module: name for name, module in network.named_modules()}
    spec = _spec_of(network, names)
    stored, _ = read_headers(folder, spec)
    embedding = _locate(f"{names[network.get_input_embeddings()]}.weight", stored)
    output_name = names[network.get_output_embeddings()]
    output = _locate(f"{output_name}.weight", stored)
    if embedding is None or not (output or spec.tied):
        raise UserError(f"{folder} holds no embedding or output layer in floats")
    files = {
        f"{spec.embedding_module}.weight": embedding,
        "lm_head.weight": output,
        OUTPUT_BIAS: _locate(f"{output_name}.bias", stored),
    }
    whole = ExternalCheckpoint(folder, spec, stored, read_eos(folder), "", overrides=overrides)
    weight, bias = _measure_norm(network.get_submodule(spec.norm_name), spec, whole)
    return replace(
        whole,
        spec=replace(spec, tied=output is None, norm_weight=weight, norm_bias=bias),
        files={name: place for name, place in files.items() if place},
        fingerprint=whole.digest(),
    )


def transformers_config(folder: Path, overrides: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig  # slow to import, and a trainer needs only the spec

    raw = overridden(read_json(folder / "config.json"), overrides)
    return AutoConfig.for_model(**copy.deepcopy(raw))


def _find(model: str, revision: str | None, fetch: bool) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder.resolve()
    if folder.exists() or model.startswith(("/", ".", "~")) or ":" in model:
        raise UserError(f"{model} is not in transformers' layout; name the original model")
    with contextlib.suppress(UserError):
        folder = snapshot(model, SMALL_FILES + WEIGHT_FILES, revision, local_files_only=True)
        if any(folder.glob("*.safetensors")):
            return folder
    if not fetch:
        raise NotOnDiskError(f"{model} is not on disk")
    _empty_network(snapshot(model, SMALL_FILES, revision), {})  # before the large download
    return snapshot(model, SMALL_FILES + WEIGHT_FILES, revision)


def _empty_network(folder: Path, overrides: Mapping[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(transformers_config(folder, overrides))
    except UserError:
        raise
    except Exception as error:  # each architecture fails in its own way
        raise UserError(f"transformers cannot build {folder}: {summary(error)[:200]}") from None


def _spec_of(network: Any, names: Mapping[nn.Module, str]) -> ExternalSpec:
    config = network.config.get_text_config()
    vocab_size, hidden_size = network.get_output_embeddings().weight.shape
    children = list(network.get_decoder().children())
    norms = [each for each in children if "norm" in type(each).__name__.lower()]
    if not norms or network.get_input_embeddings().weight.shape[1] != hidden_size:
        raise UserError(
            f"{type(network).__name__} has no final norm, or its embedding has another size than"
            " its hidden states; no head can be trained for it"
        )
    heads = max(hidden_size // HEAD_DIM, 1)
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    scale = getattr(config, "logit_scale", None) or 1 / getattr(config, "logits_scaling", 1)
    return ExternalSpec(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        heads=heads,
        kv_heads=heads // 4 if heads % 4 == 0 else heads,
        head_dim=HEAD_DIM,
        windows=(0,) * config.num_hidden_layers,
        context=getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT,
        eps=getattr(norms[-1], "eps", None) or getattr(norms[-1], "variance_epsilon", DEFAULT_EPS),
        rotary=RotaryEmbedding(tuple(frequencies.tolist())),
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        logit_scale=scale,
        logit_cap=getattr(config, "final_logit_softcapping", None) or 0.0,
        norm_name=names[norms[-1]],
    )


def _locate(name: str, stored: Mapping[str, tuple[str, str]]) -> tuple[str, str] | None:
    """Find a module's tensor in the files, which may name it with other prefixes."""
    parts = name.split(".")
    for start in range(len(parts) - 1):
        tail = "." + ".".join(parts[start:])
        found = [each for each in stored if f".{each}".endswith(tail)]
        if len(found) == 1 or name in found:
            return stored[name if name in found else found[0]]
    return None


def _measure_norm(
    module: nn.Module, spec: ExternalSpec, whole: Checkpoint
) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """Return the final norm's weight and any bias, as they act. Families store them variously."""
    tensors = {}
    for name in module.state_dict():
        place = _locate(f"{spec.norm_name}.{name}", whole.files)
        if place is None:
            raise UserError(f"the checkpoint lacks the tensor {spec.norm_name}.{name}")
        tensors[name] = whole.tensor(place[1]).float()
    module.load_state_dict(tensors, assign=True)

    def apply(x: Tensor) -> Tensor:
        return module(x[None, None] * 100).detach()[0, 0].float()  # so large that eps is nothing

    signs = torch.tensor([1.0, -1.0]).repeat(spec.hidden_size // 2)
    bias = apply(0 * signs)
    weight = (apply(signs) - bias) * signs
    subtracts_mean = torch.allclose(apply(signs + 1), apply(signs), atol=1e-3, rtol=1e-3)
    return tuple(weight.tolist()), tuple(bias.tolist()) if subtracts_mean else None
