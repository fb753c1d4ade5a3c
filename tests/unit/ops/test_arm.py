"""The integer kernels for Arm, cross-compiled and run under qemu-user."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from serving.ops.cpu.linear import LEVELS
from serving.ops.cpu.quantised_packing import pack
from tests.support.quantised import FORMATS, random_matrix, rounded_inputs

SOURCES = Path(__file__).parents[3] / "serving/ops/cpu/csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
STRIPS = {"dotprod": 2, "portable": 1}

has_tools = shutil.which(COMPILER) and shutil.which(EMULATOR)
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not has_tools and not os.environ.get("CI"), reason="no Arm tools"),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    built = tmp_path_factory.mktemp("arm") / "linear"
    sources = [SOURCES / name for name in ("isa/dotprod.c", "isa/portable.c", "pool.c")]
    sources.append(Path(__file__).with_name("arm_linear.c"))
    flags = ["-O2", "-static", "-pthread", "-ffp-contract=off", f"-I{SOURCES}"]
    subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", built], check=True)
    return built


def run(program, kernels, matrix, x):
    """Return the product, and the matrix as an embedding reads it."""
    packed = pack(matrix, 4, STRIPS[kernels])
    numbers = [*x.shape, *packed.panels.shape, packed.outputs, packed.encoding.value]
    numbers += [packed.affine, packed.span_blocks, packed.wide, packed.fine]
    command = [EMULATOR, "-cpu", "neoverse-n1", program, kernels, *(f"{n:d}" for n in numbers)]
    levels = LEVELS.get(matrix.encoding, torch.zeros(16, dtype=torch.int8))
    data = levels.numpy().tobytes() + packed.panels.numpy().tobytes() + x.numpy().tobytes()
    output = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout
    floats = torch.frombuffer(bytearray(output), dtype=torch.float32)
    product, weights = floats.tensor_split([len(x) * len(matrix)])
    return product.view(len(x), -1), weights.view(matrix.shape)


@pytest.mark.parametrize("kernels", STRIPS)
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"fp8", "act_order"}))
def test_a_product_is_right_and_the_same_in_any_batch(program, kernels, name):
    torch.manual_seed(0)
    matrix, x = random_matrix(name, 37, 331), torch.randn(7, 331)
    product, weights = run(program, kernels, matrix, x)
    assert weights.equal(matrix.float())
    torch.testing.assert_close(product, rounded_inputs(x) @ weights.T, atol=1e-3, rtol=0)
    assert run(program, kernels, matrix, x[1:2])[0].equal(product[1:2])
