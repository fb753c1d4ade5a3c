import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.long
def test_the_kernel_tests_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    if not Path(library("libasan.so")).is_absolute():
        pytest.skip("needs gcc's libasan")
    ops = shutil.copytree(ROOT / "serving", tmp_path / "serving") / "ops" / "cpu"
    shutil.copy(ROOT / "tests/unit/ops/test_ops.py", tmp_path)
    with (tmp_path / "test_ops.py").open("a") as tests:
        tests.write("\ndef test_this_copy():\n    from serving.ops.cpu import _kernels\n")
        tests.write(f"    assert _kernels.__file__.startswith({str(tmp_path)!r})\n")
    flags = ["-shared", "-fPIC", "-O1", "-pthread", "-ffp-contract=off"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [f"-I{sysconfig.get_path('include')}", *ops.glob("csrc/*.c"), "-lm"]
    subprocess.run(["gcc", *flags, *sources, "-o", ops / "_kernels.abi3.so"], check=True)
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "LD_PRELOAD": preload}
    subprocess.run([sys.executable, "-m", "pytest", "-qsx"], cwd=tmp_path, env=env, check=True)
