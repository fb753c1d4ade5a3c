"""The interpreter accepts more than the compiler does, so the kernels are also compiled for GPUs.

Triton is a compiler or an interpreter for a whole process, so this file runs itself in another.
"""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

SHARED_MEMORY = 99 << 10  # the least that any GPU since Ampere gives a block


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_and_fit_for_llama_3_8b(tmp_path, capability):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.test_cuda_compiles", str(capability)]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=env, text=True)
    shared = [(name, int(size)) for name, size in map(str.split, lines.splitlines())]
    kernels = {"norm_cast", "matmul", "store", "attention", "merge_splits", "perturb"}
    kernels |= {"swiglu", "lookup", "elementwise", "route", "expert_matmul", "sum_experts"}
    kernels |= {"convolve", "keep_tail", "delta"}
    assert {name.removesuffix("_kernel") for name, _ in shared} == kernels
    assert [kernel for kernel in shared if kernel[1] > SHARED_MEMORY] == []


def compile_all(capability):
    """Makes the back end's own launches, but stops each short of the device."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from serving.core.batch import Segment
    from serving.ops.base import (
        Activation,
        AttentionLayer,
        CacheExtras,
        Elementwise,
        Expert,
        RecurrentLayer,
        RMSNorm,
        Router,
    )
    from serving.ops.cuda.backend import CudaBackend
    from serving.ops.cuda.layers import linear
    from serving.ops.cuda.noise import perturb
    from tests.gpu.matrices import random_matrix

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        print(kernel.__name__, run(kernel, *arguments, warmup=True, **options).metadata.shared)

    triton.JITFunction.run = only_compile
    backend, x = CudaBackend(torch.device("cpu"), torch.bfloat16), torch.zeros(3, 4096)
    weight, norm = torch.zeros(64, 4096), RMSNorm(torch.ones(4096), 1e-5)
    backend.linears()(weight)(x, torch.zeros(3, 64))
    for int8 in (False, True):
        backend.linears(int8=int8)(weight, weight, bias=torch.zeros(128), norm=norm, gated=True)(x)
    linear.tiles_agree, prompt = lambda *_: True, torch.zeros(linear.PROMPT_ROWS, 4096)
    backend.linears()(weight)(prompt)
    for int8 in (False, True):
        backend.linears(int8=int8)(weight, weight, gated=True)(prompt)
    # Between them, these take every branch of the dequantisation.
    q5_k, *others = (random_matrix(name, 64, 4096) for name in ("Q5_K", "IQ4_XS", "act-order"))
    backend.linears()(q5_k, q5_k, norm=norm, gated=True)(x)
    backend.linears()(*others, norm=norm, gated=True)(x)
    backend.linears()(random_matrix("FP8", 64, 4096))(x)
    backend.embedding(random_matrix("Q6_K", 64, 4096).columns(5, 80))(torch.arange(3))
    norms = [RMSNorm(torch.ones(128), 1e-6)] * 2
    layers = [AttentionLayer(32, 8, 128, torch.zeros(16, 128), *rest) for rest in ([], [9, *norms])]
    cache = backend.cache(layers, 1)
    for layer in range(2):
        cache.attend(
            layer, torch.zeros(3, 6144), cache.build_metadata([Segment([0], 0, 3, 2, [1])])
        )
    make, gelu = backend.linears(), Activation.GELU
    backend.elementwise(Elementwise(4096, norm, activation=gelu))(x, x)
    backend.elementwise(Elementwise(4096, multiplies=True, broadcasts=True))(x[:, :1], x)
    mxfp4, clamped = random_matrix("MXFP4", 64, 4096), Activation.CLAMPED_SWIGLU
    first = make(mxfp4, mxfp4, bias=torch.zeros(128), norm=norm, gated=True, activation=clamped)
    experts = [Expert(first, make(weight.T))] * 64
    backend.experts(Router(make(weight), 4, scales=torch.ones(64)), experts)(x, x)
    large, ones = RMSNorm(torch.ones(512), 1e-6), torch.ones(32)
    layers = [
        AttentionLayer(8, 2, 512, torch.zeros(16, 128), 9, large, large, v_norm=large, sinks=ones),
        RecurrentLayer(32, 16, 128, 128, torch.zeros(4, 8192), ones, ones, norms[0]),
    ]
    cache = backend.cache(layers, 2, CacheExtras(window_pages=1, draft_rows=1))
    for index, layer in enumerate(layers):
        metadata = cache.build_metadata([Segment([0], 0, 3, 2, [1])])
        cache.attend(index, torch.zeros(3, layer.inputs), metadata)
    for ids in (None, torch.arange(4096)):
        perturb(x, torch.arange(3), torch.arange(3), torch.ones(3), ids)


if __name__ == "__main__":
    compile_all(int(sys.argv[1]))
