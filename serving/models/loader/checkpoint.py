"""Reads tensors from a checked model folder. It holds no weights, so it is cheap to pickle."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from safetensors import SafetensorError, safe_open
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.lora import LoraAdapter
from serving.models.loader.model_files import SMALL_FILES, overridden, read_json
from serving.models.spec import ModelSpec
from serving.models.views import View
from serving.ops.quant.matrix import Matrix, QuantisedMatrix
from serving.ops.quant.rounding import round_to_int4, round_to_int8

if TYPE_CHECKING:
    from serving.tokenizer.tokenizer import Tokenizer

Part = tuple[slice, ...]
Reader = Callable[["Checkpoint", str, Part], Matrix]

FIRST_ROWS = (slice(4),)
LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


@dataclass(frozen=True)
class Checkpoint:
    """A folder of safetensors files with float weights. Other formats override `read`."""

    folder: Path
    spec: ModelSpec
    files: Mapping[str, tuple[str, str]]  # a tensor's name -> its file, and its name there
    eos: frozenset[int]
    fingerprint: str  # the same for the same weights, wherever and however they are stored
    remote_reader: Reader | None = None  # reads for a node that lacks the folder
    int4: bool = False  # `matrix` rounds the weights
    is_draft_copy: bool = False  # `matrix` rounds all to 4 bits, to draft for the target
    views: Mapping[str, View] = field(default_factory=dict)  # of tensors that `files` lacks
    untied: bool = False  # its config says tied, but it has an output layer of its own
    loras: tuple[LoraAdapter, ...] = ()  # that requests may choose among
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of its config

    def __contains__(self, name: str) -> bool:
        return name in self.files or name in self.views

    @property
    def is_quantised(self) -> bool:
        """Whether the files hold quantised matrices."""
        return False

    def with_precision(self, weights: str) -> Self:
        """Apply the config key `weights`. For int8, the back end does the rounding."""
        if weights != "checkpoint" and self.is_quantised:
            raise UserError(f"weights={weights} is for a 16-bit model, and this one is quantised")
        return replace(self, int4=True) if weights == "int4" else self

    def draft_copy(self) -> Self:
        return replace(self, is_draft_copy=True)

    def for_context(self, tokens: int | None) -> Self:
        """Apply the config key `engine.context`."""
        return replace(self, spec=self.spec.for_context(tokens or 0))

    def with_aux_layers(self, layers: tuple[int, ...]) -> Self:
        """Take the features from the inputs of these layers."""
        if layers == self.spec.aux_layers:
            return self
        return replace(self, spec=replace(self.spec, chosen_aux_layers=layers))

    def tensor(self, name: str, part: Part = ()) -> Tensor:
        """Read a tensor or a slice of it, dequantised if need be. A matrix is [outputs, inputs]."""
        return dequantised(self._fetch(name, part))

    def matrix(self, name: str, part: Part = ()) -> Matrix:
        """Read a matrix or a slice of it, as it is to be served."""
        if not (self.int4 or self.is_draft_copy):
            return self._fetch(name, part)
        # The vocabulary's matrices lose the most by rounding.
        is_vocabulary = name.removesuffix(".weight") in (
            self.spec.embedding_module,
            self.spec.output_module,
        )
        rows = self.tensor(name, part[:1])  # whole, so that any rank rounds as a single one does
        rounding = round_to_int8 if is_vocabulary and not self.is_draft_copy else round_to_int4
        return select_columns(rounding(rows), part)

    def read(self, name: str, part: Part = ()) -> Matrix:
        """Read a tensor, or a slice of it, from this node's files, as it is stored."""
        view = self.views.get(name)
        if view is None:
            return self._read_file(name, part)
        source = self._read_source(view)
        return select_columns(select_rows(source, view.rows(len(source))[part[:1]]), part)

    def config(self) -> dict[str, Any]:
        """Return the config.json of this model with float weights."""
        config = overridden(read_json(self.folder / "config.json"), self.overrides)
        return {key: value for key, value in config.items() if key != "quantization_config"}

    def load_tokenizer(self) -> "Tokenizer":
        # transformers takes seconds to import, and a process that only reads weights needs none.
        from serving.tokenizer.tokenizer import Tokenizer

        return Tokenizer(self.folder)

    def save_config_and_tokenizer(self, folder: Path) -> None:
        """Write all of a transformers folder but its weights, which are to be floats."""
        for pattern in SMALL_FILES:
            for file in self.folder.glob(pattern):
                if not file.name.endswith((".index.json", "quantize_config.json")):
                    shutil.copyfile(file, folder / file.name)
        (folder / "config.json").write_text(json.dumps(self.config(), indent=2) + "\n")

    def end_tokens(self, tokenizer_eos: int | None) -> frozenset[int]:
        """Return the tokens that end a reply: those of the configs, and the tokenizer's."""
        ends = {*self.eos, tokenizer_eos}
        return frozenset(end for end in ends if end is not None and end < self.spec.vocab_size)

    def digest(self) -> str:
        """Hash the first rows of every tensor, which is enough to tell fine-tunes apart."""
        # Without an output layer that release 0.1 ignored, so that its homes still open.
        spec = replace(self.spec, tied=True) if self.untied else self.spec
        names = [name for name in sorted(spec.tensor_shapes()) if not LATER_EXPERT.search(name)]
        return hashlib.sha256(b"".join(map(self._sample, names))).hexdigest()[:16]

    def _read_file(self, name: str, part: Part = ()) -> Matrix:
        tensor = self._stored(name, part)
        return tensor.T.contiguous() if self.spec.is_transposed(name) else tensor

    def _read_source(self, view: View) -> Matrix:
        """Read the whole matrix or vector of which a view is some rows."""
        if view.index is None:
            return self._read_file(view.name)
        tensor = self._stored(view.name, (slice(view.index, view.index + 1),))[0]
        return tensor.T if view.transposed else tensor

    def _sample(self, name: str) -> bytes:
        if name in self.views:
            return dequantised(self.read(name, FIRST_ROWS)).float().numpy().tobytes()
        return self._stored(name, FIRST_ROWS).float().numpy().tobytes()

    def _fetch(self, name: str, part: Part) -> Matrix:
        if self.remote_reader and not _is_on_this_node(self):
            return self.remote_reader(replace(self, remote_reader=None), name, part)
        return self.read(name, part)

    def _stored(self, name: str, part: Part) -> Tensor:
        shard, stored = self.files[name]
        # Opened for each tensor, so the file's pages leave this process with the tensor.
        with safe_open(self.folder / shard, "pt") as file:
            return file.get_slice(stored)[part].contiguous() if part else file.get_tensor(stored)


def dequantised(matrix: Matrix) -> Tensor:
    """Return a quantised matrix in float32, and any other in its own type."""
    return matrix.float() if isinstance(matrix, QuantisedMatrix) else matrix


def select_rows(matrix: Matrix, rows: Tensor) -> Matrix:
    return matrix[rows].contiguous() if isinstance(matrix, Tensor) else matrix.rows(rows)


def select_columns(matrix: Matrix, part: Part) -> Matrix:
    """Apply the second slice of `part`, if it has one."""
    if len(part) < 2:
        return matrix
    if isinstance(matrix, Tensor):
        return matrix[:, part[1]].contiguous()
    start, stop, _ = part[1].indices(matrix.shape[1])
    return matrix.columns(start, stop)


_on_this_node: dict[tuple[Path, str], bool] = {}


def _is_on_this_node(checkpoint: Checkpoint) -> bool:
    """Tell whether this node has the same weights at the same path."""
    key = (checkpoint.folder, checkpoint.fingerprint)
    if key not in _on_this_node:
        try:
            _on_this_node[key] = checkpoint.digest() == checkpoint.fingerprint
        except (OSError, SafetensorError, UserError):
            _on_this_node[key] = False
    return _on_this_node[key]
