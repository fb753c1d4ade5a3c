import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.servers import Server

ROOT = Path(__file__).parents[2]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_serves_from_another_folder(tmp_path, tiny_chat, route):
    source, env = tmp_path / "source", tmp_path / "env"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.pyc", "*.so", "build", "*.egg-info")
    )
    if route == "wheel":
        build = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source]
        subprocess.run(build, check=True, capture_output=True)  # by way of the source archive
        package = next(tmp_path.glob("*.whl"))
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *command], check=True)
        package = f"git+file://{source}"
    # A new environment that borrows our dependencies, but not the hook of an editable install.
    venv.create(env)
    site = next(env.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    install = [env / "bin/python", "-m", "pip", "-q", "install", "--ignore-installed", *OFFLINE]
    subprocess.run([*install, package], check=True)
    shutil.rmtree(source)

    assert (site / "serving/api/admin/page/status.js").exists() and (
        site / "conf/method/osd.yaml"
    ).exists()
    assert (site / "serving/ops/cpu/_kernels.abi3.so").exists()
    if route == "git":  # the same files as the wheel's
        return
    with Server(tiny_chat, tmp_path / "home", command=env / "bin/draftloop") as server:
        assert server.chat({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4})
        loaded = [area.path for area in server.actor("EngineActor").memory_maps()]
        assert str(site / "serving/ops/cpu/_kernels.abi3.so") in loaded
