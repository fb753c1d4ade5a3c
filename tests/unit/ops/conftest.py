import pytest
import torch

from serving.ops.cpu.backend import CpuBackend, instruction_sets
from serving.ops.reference.backend import TorchBackend


@pytest.fixture(params=[*instruction_sets(), "torch"])
def backend(request):
    torch.manual_seed(0)
    return TorchBackend() if request.param == "torch" else CpuBackend(request.param, 3)


@pytest.fixture(params=instruction_sets())
def kernels(request):
    """Each back end that is written in C."""
    torch.manual_seed(0)
    return CpuBackend(request.param, 3)
