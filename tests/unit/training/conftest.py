import pytest

from conf.schema import StoreConfig
from datastore.traces.store import StoreAddress
from tests.support.engines import CheckedLLM
from tests.support.training import (
    NO_DRAFTS,
    distil,
    eagle3_recipe,
    numbered,
    replay_of,
    traffic,
    with_empty_registry,
)


@pytest.fixture
def address(tiny, tmp_path):
    home = with_empty_registry(tmp_path / "home")
    return StoreAddress(home, None, tiny.fingerprint, StoreConfig())


@pytest.fixture(scope="session")
def traced(tiny):
    """An engine that has served the learnable traffic, and holds its traces."""
    llm = CheckedLLM(tiny, draft=NO_DRAFTS)
    llm.run(*numbered(traffic(300, 0, learn=True)))
    return llm


@pytest.fixture
def replay(traced):
    return replay_of(traced, 0.15)[0]


@pytest.fixture(scope="session")
def untrained_head(tiny, traced):
    return distil(eagle3_recipe(tiny), replay_of(traced, 0.15)[0], 0)


@pytest.fixture(scope="session")
def trained_head(tiny, traced):
    return distil(eagle3_recipe(tiny), replay_of(traced, 0.15)[0], 180)
