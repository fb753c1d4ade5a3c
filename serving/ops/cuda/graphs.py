"""Records a pass once for each shape, as launching its kernels takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

from serving.ops.cuda.metadata import CudaAttentionMetadata, Shape

MAX_ROWS = 512  # a larger pass is slow enough to hide its launches
MOST_NUMBERS = 1 << 20


class Graphs:
    """All graphs share their inputs, their output and their scratch memory."""

    def __init__(
        self, layers: Callable[[Tensor, CudaAttentionMetadata], Tensor], like: Tensor
    ) -> None:
        self._layers = layers
        self._x = like.new_zeros((MAX_ROWS, like.shape[1]))
        self._numbers = like.new_zeros(MOST_NUMBERS, dtype=torch.int32)
        self._out = like.new_empty(0)
        self._pool = torch.cuda.graph_pool_handle() if like.is_cuda else None
        self.recorded: dict[Shape, Callable[[], object]] = {}

    def run(self, x: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        shape = metadata.shape
        if shape.rows > MAX_ROWS or len(metadata.numbers) > MOST_NUMBERS:
            return self._layers(x, metadata)
        self._x[: len(x)].copy_(x)
        self._numbers[: len(metadata.numbers)].copy_(metadata.numbers)
        if shape in self.recorded:
            self.recorded[shape]()
        else:
            self._run(shape)  # for real, which also compiles what the recording will launch
            self.recorded[shape] = self._record(lambda: self._run(shape))
        return self._out[: len(x)]

    def _run(self, shape: Shape) -> None:
        out = self._layers(self._x[: shape.rows], CudaAttentionMetadata(shape, self._numbers))
        if not len(self._out):
            self._out = out.new_empty((MAX_ROWS, out.shape[1]))
        self._out[: shape.rows].copy_(out)

    def _record(self, work: Callable[[], None]) -> Callable[[], object]:
        if self._pool is None:  # CPU tensors: the same buffers and padding, with nothing to record
            return work
        graph = torch.cuda.CUDAGraph()
        # Other threads use the device meanwhile, to fetch features or to prepare a head.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay
