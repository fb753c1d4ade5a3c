"""Captures a pass as a CUDA graph for each shape, as launching its kernels outlasts their work."""

import threading
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from conf.gc_pause import gc_paused
from serving.ops.cuda.metadata import CudaAttentionMetadata, PaddedShape, padding_only

MAX_ROWS = 512  # a larger pass runs eagerly: it is slow enough to hide its launches
MAX_METADATA = 1 << 20  # integers
CONTEXT_AHEAD = 16384  # graphs for longer contexts are captured when they are first needed

Layers = Callable[[Tensor, CudaAttentionMetadata], Tensor]

_capturing = threading.Lock()  # torch captures on one stream, and `pearl` drafts on a second thread


class CudaGraphRunner:
    """Runs a stack of layers. All its graphs share their input, output and scratch memory."""

    def __init__(self, example: Tensor) -> None:
        """`example` is an input, which gives the device, the type and the hidden size."""
        self._input = example.new_zeros((MAX_ROWS, example.shape[1]))
        self._metadata = example.new_zeros(MAX_METADATA, dtype=torch.int32)
        self._output = example.new_empty(0)  # allocated by the first pass
        self._pool = torch.cuda.graph_pool_handle() if example.is_cuda else None
        self._replays: dict[PaddedShape, Callable[[], object]] = {}

    def run(self, layers: Layers, x: Tensor, metadata: CudaAttentionMetadata) -> Tensor:
        """`layers` is always the same. It is not kept, since it refers back to the cache."""
        shape = metadata.shape
        if shape.rows > MAX_ROWS or len(metadata.buffer) > MAX_METADATA:
            return layers(x, metadata)
        self._input[: len(x)].copy_(x)
        self._metadata[: len(metadata.buffer)].copy_(metadata.buffer)
        if shape in self._replays:
            self._replays[shape]()
        else:
            self._run_and_capture(layers, shape)
        return self._output[: len(x)]

    def capture_ahead(self, layers: Layers, shapes: Iterable[PaddedShape]) -> None:
        """Capture these shapes now, on rows of padding, so that no request waits for that."""
        for shape in shapes:
            padding = padding_only(shape)
            self._metadata[: len(padding)].copy_(padding)
            self._run_and_capture(layers, shape)

    def _run_and_capture(self, layers: Layers, shape: PaddedShape) -> None:
        self._run_eagerly(layers, shape)  # which also compiles the graph's kernels
        self._replays[shape] = self._capture(lambda: self._run_eagerly(layers, shape))

    def _run_eagerly(self, layers: Layers, shape: PaddedShape) -> None:
        out = layers(self._input[: shape.rows], CudaAttentionMetadata(shape, self._metadata))
        if not len(self._output):
            self._output = out.new_empty((MAX_ROWS, out.shape[1]))
        self._output[: shape.rows].copy_(out)

    def _capture(self, work: Callable[[], None]) -> Callable[[], object]:
        if self._pool is None:  # CPU tensors: the same buffers and padding, with nothing to capture
            return work
        graph = torch.cuda.CUDAGraph()
        # Other threads use the device meanwhile, to fetch features or to prepare a head.
        with (
            _capturing,
            gc_paused(),  # freeing an old drafter's graphs would break the capture
            torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"),
        ):
            work()
        return graph.replay
