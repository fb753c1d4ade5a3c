import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
THIS_COPY = """
def test_this_copy():
    from serving.ops.cpu import _kernels
    assert _kernels.__file__.startswith({!r})
"""


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.long
def test_the_kernel_tests_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    if not Path(library("libasan.so")).is_absolute():
        pytest.skip("needs gcc's libasan")
    ops = shutil.copytree(ROOT / "serving", tmp_path / "serving") / "ops" / "cpu"
    for name in ("conftest", "test_attention", "test_linear", "test_program", "test_quantised"):
        shutil.copy(ROOT / f"tests/unit/ops/{name}.py", tmp_path)
    shutil.copytree(ROOT / "tests/support", tmp_path / "tests/support")
    (tmp_path / "test_copy.py").write_text(THIS_COPY.format(str(tmp_path)))
    flags = ["-shared", "-fPIC", "-O1", "-pthread", "-ffp-contract=off"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-DUNROLL=", "-DINLINE=static inline"]  # or the build takes minutes
    sources = [f"-I{sysconfig.get_path('include')}", *ops.glob("csrc/**/*.c"), "-lm"]
    subprocess.run(["gcc", *flags, *sources, "-o", ops / "_kernels.abi3.so"], check=True)
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "LD_PRELOAD": preload}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-qsx", "-k", "not torch-"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
