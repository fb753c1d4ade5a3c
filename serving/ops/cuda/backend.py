"""The back end for NVIDIA GPUs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from serving.ops.base import AttentionLayer, Backend, LinearMaker
from serving.ops.cuda.cache import CudaCache
from serving.ops.cuda.linear import CudaLinear
from serving.ops.cuda.transfer import Download, send


class CudaBackend(Backend):
    """Keeps weights, the KV cache and the inputs of matrix products in `dtype`. Sums are float32.

    Without `exact`, cuBLAS does the products. It is not batch-invariant.
    """

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        self.device = device
        self.dtype = dtype
        self._exact = exact
        self._downloads: list[Download] = []

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(CudaLinear, self.device, self.dtype, int8=int8, exact=self._exact)

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> CudaCache:
        return CudaCache(self.device, self.dtype, layers, pages)

    def upload(self, numbers: Sequence[int]) -> Tensor:
        return self.send(super().upload(numbers))

    def send(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the device, without waiting for it."""
        return send(tensor, self.device)

    def download(self, tensor: Tensor) -> Download:
        """Start copying a tensor to the host. It arrives with the next `synchronise`."""
        download = Download(tensor)
        self._downloads.append(download)
        return download

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        while self._downloads:
            self._downloads.pop().arrived = True
