import os

import pytest
import torch

from serving.models.loader.loading import open_checkpoint
from tests.support.models import SMALL, save_tiny

LONGEST = [
    "test_cluster",
    "test_loop",
    "test_faults",
    "test_follow",
    "test_tenants",
    "test_lifetime",
]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    # Each takes its own cores: kernels that spin would waste the others' time.
    count, cpus = int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[int(worker.removeprefix("gw")) :: count] or cpus)
    torch.set_num_threads(len(os.sched_getaffinity(0)))


def pytest_collection_modifyitems(items):
    """The longest files first, so that both workers end together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST)
    items.sort(key=lambda item: item.path.stem != LONGEST[0])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2", torch.float32)
    return open_checkpoint(str(folder), drafter=True)


@pytest.fixture(scope="session")
def smol():
    return open_checkpoint(SMALL)


@pytest.fixture(scope="session")
def parrot(tmp_path_factory, smol):
    """Like `tiny_chat`, but it barely looks past the last token, so it is easy to learn."""
    folder = tmp_path_factory.mktemp("parrot")
    return save_tiny(folder, tokenizer=smol.folder, initializer_range=0.004, gain=300)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory, smol):
    """The folder of a tiny model with a real tokenizer and chat template."""
    return save_tiny(tmp_path_factory.mktemp("tiny-chat"), tokenizer=smol.folder)
