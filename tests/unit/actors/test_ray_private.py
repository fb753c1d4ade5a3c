"""What we assume of Ray's private API, against its source. Importing Ray would fix its settings."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from actors.cluster import ray_private

RAY = Path(find_spec("ray").origin).parent
ROOT = Path(__file__).parents[3]
PACKAGES = ["pipeline", "actors", "training", "serving", "datastore", "conf"]

# A function that we replace has to be defined, and still be called by that name.
ASSUMED = {
    "_private/state.py": ["def available_resources_per_node()"],
    "_private/utils.py": ["def set_sigterm_handler(", "def get_dashboard_dependency_error()"],
    "_private/services.py": ["ray._private.utils.get_dashboard_dependency_error() is not None"],
    "_private/worker.py": [
        "ray._private.utils.set_sigterm_handler(sigterm_handler)",
        "def print_to_stdstream(data, ignore_prefix: bool)",
        "functools.partial(print_to_stdstream, ignore_prefix=ignore_prefix)",
        "if not _worker_logs_enabled:",
        "\n_global_node = None",
        "worker.gcs_client = ",
        'kwargs.pop("_temp_dir", None)',
    ],
    "_private/node.py": [
        "def start_monitor(self)",
        "self.start_monitor()",
        "def start_api_server(",
        "self.start_api_server(",
        "self.all_processes",
    ],
    "_private/workers/default_worker.py": ["args.worker_preload_modules.split("],
    "_private/ray_constants.py": [
        '"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"',
        '"RAY_ENABLE_UV_RUN_RUNTIME_ENV"',
    ],
    "_private/runtime_env/constants.py": ['"RAY_JOB_CONFIG_JSON_ENV_VAR"'],
    "dashboard/modules/usage_stats/usage_stats_head.py": ['"~/ray_bootstrap_config.yaml"'],
}


@pytest.mark.parametrize("file", ASSUMED)
def test_rays_source_has_what_we_assume(file):
    source = (RAY / file).read_text()
    assert [each for each in ASSUMED[file] if each not in source] == []


def test_one_file_uses_the_private_api():
    private = re.compile(r"\bray(\.\w+)*\._\w|from ray[\w.]* import _")
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
    users = [file for file in files if private.search(file.read_text())]
    assert users == [Path(ray_private.__file__)]


def test_replacing_what_has_moved_fails():
    with pytest.raises(AttributeError, match="start_monitor"):
        ray_private._replace(re, "start_monitor", None)
