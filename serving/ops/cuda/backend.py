"""The back end for NVIDIA GPUs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from serving.ops.base import (
    NO_EXTRAS,
    Backend,
    CacheExtras,
    CacheLayer,
    Elementwise,
    Expert,
    Linear,
    LinearMaker,
    Lookup,
    Router,
)
from serving.ops.cuda.cache import CudaCache
from serving.ops.cuda.layers.elementwise import CudaElementwise
from serving.ops.cuda.layers.embedding import look_up
from serving.ops.cuda.layers.experts import CudaExperts
from serving.ops.cuda.layers.linear import CudaLinear, tiles_agree
from serving.ops.cuda.layers.weights import pack
from serving.ops.cuda.transfer import Download, send
from serving.ops.quant.matrix import Matrix


class CudaBackend(Backend):
    """Keeps weights, the KV cache and the inputs of matrix products in `dtype`. Sums are float32.

    Without `exact`, cuBLAS does the products. It is not batch-invariant. Quantised weights stay
    packed, and always take the Triton kernel.
    """

    name = "cuda"

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool = True) -> None:
        self.device = device
        self.dtype = dtype
        self._exact = exact
        self._downloads: list[Download] = []

    def linears(self, *, int8: bool = False) -> LinearMaker:
        if self.device.type == "cuda":
            tiles_agree(self.device, self.dtype)  # now, since it waits for the device
        return partial(CudaLinear, self.device, self.dtype, int8=int8, exact=self._exact)

    def elementwise(self, layer: Elementwise) -> Linear:
        return CudaElementwise(layer)

    def experts(self, router: Router | None, experts: Sequence[Expert]) -> Linear:
        return CudaExperts(router, experts)

    def embedding(self, weight: Matrix) -> Lookup:
        if isinstance(weight, Tensor):
            return super().embedding(weight)
        return partial(look_up, pack(weight, self.device, self.dtype))

    def tied_embedding(self, output: Linear) -> Lookup | None:
        table = output.exact_matrix() if isinstance(output, CudaLinear) else None
        return None if table is None else partial(look_up, table)

    def cache(
        self, layers: Sequence[CacheLayer], pages: int, extras: CacheExtras = NO_EXTRAS
    ) -> CudaCache:
        return CudaCache(self.device, self.dtype, layers, pages, extras)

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
