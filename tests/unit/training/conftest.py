import pytest

from tests.support.engines import Bench
from tests.support.training import HEAD_ONLY, distil, head_course, replay_of, traffic


@pytest.fixture(scope="session")
def served(tiny):
    bench = Bench(tiny, draft=HEAD_ONLY)
    bench.run(*traffic(300, 0, learn=True))
    return bench, replay_of(bench, 0.15)[0]


@pytest.fixture(scope="session")
def trained(tiny, served):
    return *served, *(distil(head_course(tiny), served[1], steps) for steps in (0, 250))
