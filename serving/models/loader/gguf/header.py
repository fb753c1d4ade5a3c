"""Reads and checks the metadata and the table of tensors that start a GGUF file."""

import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
    ReaderField,
)
from numpy.typing import NDArray

from conf.errors import UserError
from serving.models.loader.gguf.blocks import FLOAT_TYPES, QUANTISED_TYPES
from serving.models.loader.gguf.stored_tensor import StoredTensor

T = TypeVar("T")
LENGTH = struct.Struct("<Q")
BIG_ENDIAN_VERSIONS = (b"\0\0\0\2", b"\0\0\0\3")


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a value of the metadata. Without a default, the file must have it."""
        value = self.metadata.get(key, default)
        if value is None:
            raise UserError(f"{self.path} lacks the metadata {key}")
        if not isinstance(value, kind):
            raise UserError(f"{self.path}: {key} is not of type {kind.__name__}")
        return value


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UserError(f"{path} is not a GGUF file")
            if file.read(4) in BIG_ENDIAN_VERSIONS:
                raise UserError(f"{path} is big-endian, which is not supported")
        with np.errstate(over="raise"):
            reader = _Reader(path)
        metadata = {key: _contents(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise UserError(f"{path} is cut short or corrupt: {error}") from None

    tensors = [
        StoredTensor(
            path=path,
            name=tensor.name,
            type=tensor.tensor_type.name,
            shape=tuple(tensor.shape[::-1].tolist()),
            offset=tensor.data_offset,
            size=tensor.n_bytes,
            block_size=GGML_QUANT_SIZES[tensor.tensor_type][1],
        )
        for tensor in reader.tensors
    ]
    for before, after in pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if not 0 <= after.offset - before.offset - before.size < reader.alignment:
            raise UserError(f"{path} is corrupt: {after.name!r} does not follow {before.name!r}")
    return Header(path, metadata, {tensor.name: tensor for tensor in tensors})


def _contents(field: ReaderField) -> Any:
    return field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()


class _Reader(GGUFReader):
    """Adds bounds checks to the library's reader, and reads each array in one piece.

    The library makes views of the file for every element, which takes seconds for a vocabulary.
    It also reads on past the file's end, so a corrupt length would fill the memory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(path)

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        self._check_reaches(int(offset) + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        element_type, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        start = orig_offs + 12
        if element_type == GGUFValueType.STRING:
            elements, end = self._get_strings(start, count)
        elif element_type in self.gguf_scalar_to_np:
            elements = self._get(start, self.gguf_scalar_to_np[element_type], count)
            end = start + elements.nbytes
        else:
            raise ValueError(f"its metadata has an array of type {element_type}")
        return end - orig_offs, [elements], [0], [GGUFValueType.ARRAY]

    def _get_strings(self, offset: int, count: int) -> tuple[NDArray[Any], int]:
        """Return an array of strings, and the offset of its end."""
        self._check_reaches(offset + count * LENGTH.size)
        data = self.data.data
        strings = []
        for _ in range(count):
            start = offset + LENGTH.size
            offset = start + LENGTH.unpack_from(data, offset)[0]
            self._check_reaches(offset)
            strings.append(str(data[start:offset], "utf-8"))
        return np.array(strings, dtype=object), offset

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        number = int(field.parts[4][0])
        name = next((kind.name for kind in GGMLQuantizationType if kind == number), number)
        if name not in FLOAT_TYPES and name not in QUANTISED_TYPES:
            raise UserError(
                f"{self._path}: {field.name!r} has the tensor type {name}, which is not supported;"
                f" use {', '.join([*FLOAT_TYPES, *QUANTISED_TYPES])}"
            )
        return field

    def _check_reaches(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(f"it has {len(self.data):,} bytes, and needs at least {end:,}")
