"""The back end itself, and transfers that never wait for the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from serving.ops.base import AttentionLayer, Backend, LinearMaker
from serving.ops.cuda.cache import CudaCache
from serving.ops.cuda.linear import CudaLinear
from serving.ops.cuda.transfer import send


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = tensor.to("cpu", non_blocking=True, copy=True)
        self.arrived = False

    @property
    def array(self) -> NDArray[Any]:
        assert self.arrived, "read before the back end was synchronised"
        return self._host.numpy()


class CudaBackend(Backend):
    """Weights, the cache and the inputs of products have `dtype`. Sums are float32.

    Without `exact`, cuBLAS does the products, and picks its order of summation by the batch.
    """

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        self.device, self.dtype, self._exact = device, dtype, exact
        self._downloads: list[Download] = []

    def linears(self, *, int8: bool = False) -> LinearMaker:
        return partial(CudaLinear, self.device, self.dtype, int8=int8, exact=self._exact)

    def cache(self, layers: Sequence[AttentionLayer], pages: int) -> CudaCache:
        return CudaCache(self.device, self.dtype, layers, pages)

    def upload(self, numbers: Sequence[int]) -> Tensor:
        return self.send(super().upload(numbers))

    def send(self, tensor: Tensor) -> Tensor:
        return send(tensor, self.device)

    def download(self, tensor: Tensor) -> Download:
        self._downloads.append(Download(tensor))
        return self._downloads[-1]

    def synchronise(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        while self._downloads:
            self._downloads.pop().arrived = True
