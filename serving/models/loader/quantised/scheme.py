"""The interface of a quantised folder's reader, and the checks of its tensors' headers."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Protocol

from torch import Tensor

from conf.errors import UserError
from serving.models.loader.quantised.settings import PER_TENSOR, Tile
from serving.ops.quant.matrix import QuantisedMatrix

Shape = tuple[int, int]  # outputs, inputs
Headers = Mapping[str, tuple[str, Sequence[int]]]  # a tensor's name -> safetensors' dtype, shape
TensorReader = Callable[[str], Tensor]  # raises KeyError for a name that the folder lacks

FLOATS = ("F16", "BF16", "F32")


class Scheme(Protocol):
    """How one folder stores its quantised matrices. It holds no weights, and can be pickled.

    A `module` is a weight's name without `.weight`.
    """

    def is_quantised(self, module: str, names: Container[str]) -> bool:
        """Tell whether the folder, which has tensors of these names, quantises the module.

        The tensors decide, so a config's list of ignored modules need not be read.
        """

    def check(self, module: str, shape: Shape, headers: Headers) -> None:
        """Raise a UserError unless the module's tensors are what the config implies."""

    def read(self, module: str, shape: Shape, tensor: TensorReader) -> QuantisedMatrix:
        """Convert a checked module's tensors, without loss."""


def expect(headers: Headers, name: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> None:
    """Raise a UserError unless there is such a tensor, with one of these types and shapes."""
    if name not in headers:
        raise UserError(f"the quantised checkpoint lacks the tensor {name}")
    dtype, shape = headers[name]
    if dtype not in dtypes:
        raise UserError(f"{name} has type {dtype}, but config.json implies {' or '.join(dtypes)}")
    if tuple(shape) not in shapes:
        raise UserError(f"{name} has shape {tuple(shape)}, but config.json implies {shapes[0]}")


def expect_grid(
    headers: Headers, name: str, dtypes: Sequence[str], shape: Shape, tile: Tile
) -> None:
    """Expect a tensor with one number for each tile of a matrix."""
    scalars = [(), (1,)] if tile == PER_TENSOR else []
    expect(headers, name, dtypes, grid(shape, tile), *scalars)


def grid(shape: Shape, tile: Tile) -> Shape:
    """Count a matrix's tiles along each axis. The last ones may be short."""
    outputs, inputs = shape
    return -(-outputs // (tile[0] or outputs)), -(-inputs // (tile[1] or inputs))


def words(codes: int, bits: int) -> int:
    """Count the int32 words that hold this many codes."""
    return -(-codes * bits // 32)


def read_optional(tensor: TensorReader, name: str) -> Tensor | None:
    try:
        return tensor(name)
    except KeyError:
        return None
