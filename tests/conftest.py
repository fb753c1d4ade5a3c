"""Models that many tests share, and how the tests are spread over pytest-xdist's workers.

The fixtures import torch and transformers themselves. xdist's controller loads this file too, and
no worker starts until it has.
"""

import gc
import logging
import os

import pytest

# A worker takes one file at a time, so with the slowest first the workers end together.
SLOWEST_FILES = [
    "e2e/test_cluster.py",
    "e2e/test_faults.py",
    "e2e/test_loop.py",
    "e2e/test_bench.py",
    "e2e/test_one_node.py",
    "e2e/test_lifetime.py",
    "e2e/test_follow.py",
    "e2e/test_tap.py",
    "e2e/test_tenants.py",
    "e2e/test_install.py",
    "e2e/test_workers.py",
]


def pytest_configure():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    gc.set_threshold(20_000)  # as in the product's processes, where it speeds up the imports
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        take_own_cores(int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))


def take_own_cores(worker, workers):
    """Pin this worker to its share of the cores. Kernels that spin would waste the others' time."""
    import torch

    cores = sorted(os.sched_getaffinity(0))
    own = cores[worker::workers] or cores
    os.sched_setaffinity(0, own)
    torch.set_num_threads(len(own))


def pytest_collection_modifyitems(items):
    ranks = {file: rank for rank, file in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get("/".join(item.path.parts[-2:]), len(ranks)))


@pytest.fixture(autouse=True)
def default_log_levels():
    """Undo the levels that a command run by an earlier test has set in this process."""
    from conf.logs import PACKAGES

    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The checkpoint of a random Llama with 101 tokens and no tokenizer."""
    from serving.models.loader.loading import open_checkpoint
    from tests.support.models import save_tiny

    return open_checkpoint(str(save_tiny(tmp_path_factory.mktemp("tiny"))))


@pytest.fixture(scope="session")
def tiny_int4(tiny):
    return tiny.with_precision("int4")


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """Like `tiny`, as a GGUF file that has matrices of every quantised type."""
    from serving.models.loader.loading import open_checkpoint
    from tests.support.gguf_files import WIDE, write_gguf
    from tests.support.models import save_tiny

    folder = save_tiny(tmp_path_factory.mktemp("gguf"), **WIDE)
    source = open_checkpoint(str(folder))
    path = write_gguf(folder / "tiny.gguf", source, metadata={"general.tags": ["tiny", "random"]})
    return open_checkpoint(str(path))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """The checkpoint of a random GPT-2, to draft for `tiny`."""
    import torch

    from serving.models.loader.loading import open_checkpoint
    from tests.support.models import save_tiny

    folder = save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2", torch.float32)
    return open_checkpoint(str(folder), drafter=True)


@pytest.fixture(scope="session")
def smol():
    """The checkpoint of SmolLM2-135M-Instruct, with its real weights."""
    from serving.models.loader.loading import open_checkpoint
    from tests.support.models import SMALL

    return open_checkpoint(SMALL)


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory, smol):
    """The folder of a random Llama with SmolLM2's tokenizer and chat template."""
    from tests.support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny-chat"), tokenizer=smol.folder)


@pytest.fixture(scope="session")
def parrot(tmp_path_factory, smol):
    """Like `tiny_bigram`, with all of SmolLM2's tokenizer."""
    from tests.support.models import save_tiny

    folder = tmp_path_factory.mktemp("parrot")
    return save_tiny(folder, tokenizer=smol.folder, initializer_range=0.004, gain=300)


@pytest.fixture(scope="session")
def tiny_bigram(tmp_path_factory, smol):
    """The folder of a random chat model with 1,023 tokens, which a drafter learns in seconds.

    Its layers are so weak that it barely looks past the last token.
    """
    from tests.support.models import save_tiny_chat

    return save_tiny_chat(
        tmp_path_factory.mktemp("tiny-bigram"),
        smol.folder,
        initializer_range=0.004,
        gain=300,
        max_position_embeddings=1024,
    )
