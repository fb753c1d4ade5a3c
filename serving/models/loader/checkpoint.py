"""Reads tensors from a checked model folder. It holds no weights, so it is cheap to pickle."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from serving.models.spec import ModelSpec
from serving.ops.quant.matrix import Matrix, QuantisedMatrix

Part = tuple[slice, ...]
Reader = Callable[["Checkpoint", str, Part], Matrix]

FIRST_ROWS = (slice(4),)


@dataclass(frozen=True)
class Checkpoint:
    """A folder of safetensors files with float weights. Other formats override `read`."""

    folder: Path
    spec: ModelSpec
    files: Mapping[str, tuple[str, str]]  # a tensor's name -> its file, and its name there
    eos: frozenset[int]
    fingerprint: str  # the same for the same weights, wherever and however they are stored
    remote_reader: Reader | None = None  # reads for a node that lacks the folder

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str, part: Part = ()) -> Tensor:
        """Read a tensor or a slice of it, dequantised if need be. A matrix is [outputs, inputs]."""
        stored = self._fetch(name, part)
        return stored.float() if isinstance(stored, QuantisedMatrix) else stored

    def matrix(self, name: str, part: Part = ()) -> Matrix:
        """Read a matrix, or a slice of it, as it is stored."""
        return self._fetch(name, part)

    def read(self, name: str, part: Part = ()) -> Matrix:
        """Read a tensor, or a slice of it, from this node's files, as it is stored."""
        tensor = self._stored(name, part)
        return tensor.T.contiguous() if self.spec.is_transposed(name) else tensor

    def end_tokens(self, tokenizer_eos: int | None) -> frozenset[int]:
        """Return the tokens that end a reply: those of the configs, and the tokenizer's."""
        ends = {*self.eos, tokenizer_eos}
        return frozenset(end for end in ends if end is not None and end < self.spec.vocab_size)

    def digest(self) -> str:
        """Hash the first rows of every tensor, which is enough to tell fine-tunes apart."""
        content = b"".join(map(self._sample, sorted(self.spec.tensor_shapes())))
        return hashlib.sha256(content).hexdigest()[:16]

    def _sample(self, name: str) -> bytes:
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


def select(matrix: Matrix, part: Part) -> Matrix:
    """Select some of a matrix's rows, and then some of its columns."""
    if isinstance(matrix, Tensor):
        return matrix[part].contiguous()
    if part:
        matrix = matrix.rows(part[0])
    if len(part) > 1:
        start, stop, _ = part[1].indices(matrix.shape[1])
        matrix = matrix.columns(start, stop)
    return matrix


_on_this_node: dict[tuple[Path, str], bool] = {}


def _is_on_this_node(checkpoint: Checkpoint) -> bool:
    """Tell whether this node has the same weights at the same path."""
    key = (checkpoint.folder, checkpoint.fingerprint)
    if key not in _on_this_node:
        try:
            _on_this_node[key] = checkpoint.digest() == checkpoint.fingerprint
        except (OSError, SafetensorError):
            _on_this_node[key] = False
    return _on_this_node[key]
