"""Installs the project as a user would, into a new environment, with no source left beside it."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.servers import Server, chat_requests

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
NO_SOURCE = {"PYTHONPATH": ""}  # a developer's may lead to the repository
KERNELS = "serving/ops/cpu/_kernels.abi3.so"
BUILT_AND_DATA_FILES = [
    KERNELS,
    "serving/spec_decode/native/_drafting.abi3.so",
    "serving/sampling/_scan.abi3.so",
    "serving/distributed/_exchange.abi3.so",
    "serving/api/admin/page/status.js",
    "conf/method/osd.yaml",
]


@pytest.fixture
def source(tmp_path):
    """A copy of the repository, with nothing built."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.so", "build", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def install(package, env):
    """Install the package into a new environment, and return its site-packages.

    The environment borrows our dependencies, but not the hook of an editable install.
    """
    venv.create(env, symlinks=True)
    site = next(env.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [env / "bin/python", "-m", "pip", "--quiet", "install", "--ignore-installed", *OFFLINE]
    subprocess.run([*pip, package], check=True)
    return site


def missing_files(site):
    return [name for name in BUILT_AND_DATA_FILES if not (site / name).exists()]


def test_an_installed_wheel_serves_from_another_folder(source, tiny_bigram, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)  # by way of the source archive
    site = install(next(tmp_path.glob("*.whl")), tmp_path / "env")
    shutil.rmtree(source)
    assert missing_files(site) == []

    command = tmp_path / "env/bin/draftloop"
    with Server(tiny_bigram, tmp_path / "home", command=command, env=NO_SOURCE) as server:
        assert server.chat(chat_requests(1)[0])
        loaded = [area.path for area in server.actor("EngineActor").memory_maps()]
        assert str(site / KERNELS) in loaded


def test_an_install_from_git_has_the_kernels_and_the_data_files(source, tmp_path):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *command], check=True)
    site = install(f"git+file://{source}", tmp_path / "env")
    assert missing_files(site) == []
