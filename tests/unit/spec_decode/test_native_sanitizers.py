import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXTENSIONS = {"spec_decode/native": "_drafting", "sampling": "_scan"}
TESTS = ["tests/unit/spec_decode/test_native.py", "tests/unit/engine/test_scan.py"]
RUN_THEM = """
import sys
import pytest
from serving.sampling import _scan
from serving.spec_decode.native import _drafting

assert all(module.__file__.startswith(sys.argv[1]) for module in (_drafting, _scan))
sys.exit(pytest.main(["-qsx", "-n0", "-k", "not small_change", *sys.argv[2:]]))
"""


def library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.long
def test_drafting_and_sampling_pass_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    if not Path(library("libasan.so")).is_absolute():
        pytest.skip("needs gcc's libasan")
    serving = shutil.copytree(ROOT / "serving", tmp_path / "serving")
    flags = ["-shared", "-fPIC", "-O1", "-ffp-contract=off", f"-I{sysconfig.get_path('include')}"]
    flags += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    for folder, name in EXTENSIONS.items():
        sources = (serving / folder).glob("csrc/*.c")
        library_file = serving / folder / f"{name}.abi3.so"
        subprocess.run(["gcc", *flags, *sources, "-lm", "-o", library_file], check=True)
    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0", "LD_PRELOAD": preload}
    command = [sys.executable, "-c", RUN_THEM, tmp_path, *(ROOT / test for test in TESTS)]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)
