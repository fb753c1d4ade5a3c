from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from serving.ops.base import RMSNorm
from serving.ops.cpu.quantised_packing import pack
from serving.ops.quant.matrix import Encoding, QuantisedMatrix, Scales
from tests.support.quantised import FORMATS, random_matrix, rounded_inputs

INTEGER_FORMATS = [name for name in FORMATS if name != "fp8"]


def product(x, matrix):
    seen = x if matrix.encoding is Encoding.FP8 else rounded_inputs(x, matrix.order)
    return (seen.double() @ matrix.float().double().T).float()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_is_right_and_the_same_in_any_batch(kernels, name):
    for inputs, outputs in [(512, 64), (331, 37), (3, 1)]:
        matrix = random_matrix(name, outputs, inputs)
        x, residual, bias = torch.randn(70, inputs), torch.randn(70, outputs), torch.randn(outputs)
        layer = kernels.linears()(matrix, bias=bias)
        whole = layer(x, residual)
        assert_close(whole, product(x, matrix) + bias + residual)
        for rows in range(1, 9):
            assert layer(x[5 : 5 + rows], residual[5 : 5 + rows]).equal(whole[5 : 5 + rows])


def test_the_parts_of_a_layer_may_differ_in_format(kernels):
    parts = [random_matrix(name, 45, 288) for name in ("q4_k", "q6_k", "q8_0")]
    x, bias = torch.randn(5, 288), torch.randn(135)
    make = kernels.linears()
    q, k, v = (torch.cat([product(x, part) for part in parts], 1) + bias).chunk(3, 1)
    assert_close(make(*parts, bias=bias)(x), torch.cat([q, k, v], 1))
    assert_close(make(*parts[:2], bias=bias[:90], gated=True)(x), silu(q) * k)

    floats = torch.randn(7, 288)
    assert_close(make(parts[0], floats)(x), x @ torch.cat([parts[0].float(), floats]).T)


@pytest.mark.parametrize("name", ["q4_0", "act_order"])
def test_the_norm_is_applied_before_the_inputs_are_rounded(kernels, name):
    matrix, norm = random_matrix(name, 40, 75), RMSNorm(torch.randn(75), 1e-5)
    x = torch.randn(9, 75)
    found = kernels.linears()(matrix, norm=norm)(x)
    right_rows = torch.isclose(found, product(norm(x), matrix), atol=1e-3).all(1)
    assert right_rows.sum() >= 8  # an input on the edge may round either way


@pytest.mark.parametrize("encoding", [Encoding.INT4, Encoding.INT5, Encoding.INT6, Encoding.INT8])
def test_the_largest_codes_and_inputs_do_not_overflow(kernels, encoding):
    zero = 2 ** (encoding.bits - 1)
    codes = torch.tensor([[0], [2 * zero - 1]], dtype=torch.uint8).repeat(1, 64)
    matrix = QuantisedMatrix(codes, encoding, Scales(torch.ones(2, 2), 32), zero)
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    assert kernels.linears()(matrix)(x).equal(x @ matrix.float().T)


def test_a_bad_input_spoils_its_own_row_only(kernels):
    x = torch.randn(4, 64)
    x[0, 3], x[1, 40], x[2] = torch.nan, torch.inf, 0
    out = kernels.linears()(random_matrix("q4_0", 8, 64))(x)
    assert out.isfinite().sum(1).tolist() == [0, 0, 8, 8]
    assert not out[2].any()


@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights_read_back_exactly(kernels, name):
    matrix = random_matrix(name, 70, 331)
    tokens = torch.randperm(70)
    assert kernels.embedding(matrix)(tokens).equal(matrix.float()[tokens])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_tied_embedding_reads_the_output_layer(kernels, dtype):
    weight = torch.randn(70, 45).to(dtype)
    look_up = kernels.tied_embedding(kernels.linears()(weight))
    assert look_up(torch.arange(70)).equal(weight.float())
    with pytest.raises(IndexError):
        look_up(torch.tensor([70]))
    assert kernels.tied_embedding(kernels.linears(int8=True)(weight)) is None


@pytest.mark.parametrize("name", INTEGER_FORMATS)
@pytest.mark.parametrize(("start", "stop"), [(0, 160), (160, 512), (48, 200)])
def test_a_range_of_inputs_keeps_its_weights(kernels, name, start, stop):
    matrix = random_matrix(name, 5, 512)
    part = matrix.columns(start, stop)
    assert part.float().equal(matrix.float()[:, start:stop])
    x = torch.randn(2, stop - start)
    assert_close(kernels.linears()(part)(x), product(x, part))


@pytest.mark.parametrize(
    ("name", "file_bits"),
    {"q4_0": 4.5, "q5_1": 6, "q8_0": 8.5, "q4_k": 4.5, "q6_k": 6.5625, "iq4_xs": 4.25}.items(),
)
def test_packing_takes_about_the_room_of_the_file(name, file_bits):
    matrix = random_matrix(name, 32, 512)
    assert pack(matrix, 16, 2).panels.numel() * 8 <= 1.03 * file_bits * 32 * 512


def test_scales_that_float16_would_round_are_kept_wide():
    matrix = random_matrix("q4_0", 8, 64)
    exact = replace(matrix, scale=matrix.scale.map(torch.Tensor.float))
    tiny = replace(exact, scale=exact.scale.map(lambda scale: scale * 2**-20))
    assert [pack(each, 8, 1).wide for each in (exact, tiny)] == [False, True]
