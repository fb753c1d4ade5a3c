"""Reads and checks a LoRA adapter of the target, as peft saves it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.hub import snapshot
from serving.models.loader.model_files import read_json
from serving.models.spec import ModelSpec

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Each changes the equations with no tensor to show for it.
UNSUPPORTED = ("use_dora", "alora_invocation_tokens", "layer_replication", "arrow_config")
NOT_ADAPTABLE = re.compile(r"\.experts\.|\.mlp\.gate\.")

Factors = tuple[Tensor, Tensor]  # down and up: a matrix gains up @ down


@dataclass(frozen=True)
class LoraAdapter:
    """It holds no weights, so it is cheap to pickle."""

    folder: Path
    fingerprint: str

    def read(self, spec: ModelSpec) -> dict[str, Factors]:
        """Return the scaled factors of each matrix, by the name that the family gives it."""
        try:
            return _read_factors(self.folder, spec)
        except (OSError, SafetensorError, ValueError, TypeError, re.error) as reason:
            raise UserError(
                f"{self.folder} is not a LoRA adapter for this model: {reason}"
            ) from None


def base_of(model: str) -> str | None:
    """Name the base model, if `model` is an adapter's folder."""
    folder = Path(model).expanduser()
    if not (folder / CONFIG_FILE).is_file() or (folder / "config.json").exists():
        return None
    base = read_json(folder / CONFIG_FILE).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(
            f"{folder / CONFIG_FILE} names no base model; serve that, with --lora-modules"
        )
    return base


def open_lora(name: str, spec: ModelSpec) -> LoraAdapter:
    """Find an adapter, given as a folder or a hub name, and check it against the model."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise UserError(f"the LoRA adapter {name} is not a folder")
        try:
            folder = snapshot(name, [CONFIG_FILE, WEIGHTS_FILE], local_files_only=True)
        except UserError:
            folder = snapshot(name, [CONFIG_FILE, WEIGHTS_FILE], config_file=CONFIG_FILE)
    digest = hashlib.sha256()
    for _, factors in sorted(LoraAdapter(folder, "").read(spec).items()):
        digest.update(b"".join(factor.numpy().tobytes() for factor in factors))
    return LoraAdapter(folder.resolve(), digest.hexdigest()[:16])


def _read_factors(folder: Path, spec: ModelSpec) -> dict[str, Factors]:
    config = read_json(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {config.get('peft_type')}")
    if options := [option for option in UNSUPPORTED if config.get(option)]:
        raise ValueError(f"{options[0]} is not supported")
    modules: dict[str, dict[str, Tensor]] = {}
    for stored, tensor in load_file(folder / WEIGHTS_FILE).items():
        if not (match := FACTOR.fullmatch(stored)):
            raise ValueError(f"its tensor {stored} is not supported")
        modules.setdefault(match[1], {})[match[2]] = tensor.float()

    views = {name: view for name, view in spec.views().items() if view.index is None}
    shapes = {name: each.shape for name, each in spec.all_layer_tensors().items()}
    shapes |= {name: shape for name, shape in spec.tensor_shapes().items() if "projection" in name}
    stored_shapes = shapes | {view.name: view.shape for view in views.values()}
    factors = {}
    for module, pair in modules.items():
        name = spec.canonical_name(f"{module}.weight")
        if name not in stored_shapes and spec.is_extra(name):
            continue
        if name not in stored_shapes or NOT_ADAPTABLE.search(name):
            raise ValueError(f"it adapts {module}, which the model lacks or cannot adapt")
        down, up = _checked(module, pair, stored_shapes[name])
        up = up * _scale(config, module, rank=len(down))
        if name in shapes:
            factors[name] = down, up
        for part, view in views.items():
            if view.name == name:
                factors[part] = down, up[view.rows(len(up))]
    if not factors:
        raise ValueError("it adapts no layer")
    return factors


def _checked(module: str, pair: dict[str, Tensor], shape: tuple[int, ...]) -> Factors:
    if len(pair) < 2 or not all(each.ndim == 2 and each.isfinite().all() for each in pair.values()):
        raise ValueError(f"{module} needs two finite matrices")
    down, up = pair["A"], pair["B"]
    if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
        raise ValueError(f"{module} has shape {(len(up), down.shape[1])} in it, and {shape} here")
    return down, up


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, config.get("lora_alpha", 8))
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)
