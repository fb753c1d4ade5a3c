import pytest
import torch

from serving.ops.base import RMSNorm
from serving.ops.quant.int8 import round_trip


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (75, 37), (3, 1)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_is_right_and_the_same_in_any_batch(backend, dtype, inputs, outputs, gated):
    int8 = dtype is torch.int8
    weight = torch.randn(outputs * (1 + gated), inputs).to(torch.float32 if int8 else dtype)
    bias, norm = torch.randn(len(weight)), RMSNorm(torch.randn(inputs), 1e-5)
    x, residual = torch.randn(205, inputs), torch.randn(205, outputs)
    make = backend.linears(int8=int8)
    layer = make(*weight.chunk(1 + gated), bias=bias, norm=norm, gated=gated)

    normed, matrix = norm(x), round_trip(weight) if int8 else weight.float()
    rounds = backend.name == "avx512bf16" and dtype in (torch.bfloat16, torch.int8)
    if rounds:
        normed, matrix = normed.bfloat16().float(), matrix.bfloat16().float()
    expected = normed @ matrix.T + bias
    if gated:
        expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
    whole = layer(x, residual)
    wrong = ~torch.isclose(whole, expected + residual, atol=3e-4, rtol=1e-4)
    assert wrong.any(1).sum() <= 2 * rounds  # an input on the edge may round either way
    for rows in range(1, 27):
        assert torch.equal(layer(x[5 : 5 + rows], residual[5 : 5 + rows]), whole[5 : 5 + rows])


def test_a_layer_refuses_what_would_overrun_memory(kernels):
    layer = kernels.linears()(torch.randn(8, 8))
    for x in (torch.randn(2, 7), torch.randn(2, 8).double(), torch.randn(8, 2).T):
        with pytest.raises(ValueError, match="expected dense float32"):
            layer(x)
    with pytest.raises(ValueError, match="make no layer"):
        kernels.linears()(torch.randn(8, 8), torch.randn(7, 8), gated=True)
