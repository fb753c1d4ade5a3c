import pytest

from tests.support.engines import CheckedLLM
from tests.support.training import HEAD_ONLY, distil, eagle3_recipe, replay_of, traffic


@pytest.fixture(scope="session")
def served(tiny):
    llm = CheckedLLM(tiny, draft=HEAD_ONLY)
    llm.run(*traffic(300, 0, learn=True))
    return llm, replay_of(llm, 0.15)[0]


@pytest.fixture(scope="session")
def trained(tiny, served):
    return *served, *(distil(eagle3_recipe(tiny), served[1], steps) for steps in (0, 250))
