"""The status while the engine answers, hangs or is down. tests/e2e/test_faults.py has real ones."""

import asyncio
from types import SimpleNamespace

import pytest

from actors.engine.control import EngineControl
from actors.status_monitor import StatusMonitor
from serving.api.admin.metrics import Metrics
from serving.core.status import EngineReport, ReplicaSetStatus, StorageStatus
from tests.support.engines import CheckedLLM, ask

TRACES = {"stored": 3, "bytes": 300, "dropped": 0, "unsampled": 0, "error": None}
PARTS = {"engine", "traces", "home", "trainer", "registry", "drafting", "erasure"}
SCRAPE_SECONDS = 60  # far more than any scenario may take


class FakeEngineClient:
    """Answers with its `report`, as long as `responsive` is set."""

    report_seconds = 0.2
    restarts = 1
    unavailable_reason = None
    can_report = True

    def __init__(self, report):
        self.report = report
        self.calls = []
        self.responsive = asyncio.Event()
        self.responsive.set()

    async def call(self, method, *args):
        self.calls.append(method)
        await self.responsive.wait()
        return self.report if method is EngineControl.report else StorageStatus(TRACES)


class FakeTrainer:
    restarts = 2

    async def status(self, timeout):
        return {"state": "unreachable", "error": "it does not answer", "steps": None}


@pytest.fixture(scope="module")
def statuses(tiny):
    """A real engine's status before and after it has generated 4 tokens."""
    llm = CheckedLLM(tiny)
    before = llm.core.status()
    llm.run(ask([1, 2], 4))
    return SimpleNamespace(before=before, after=llm.core.status())


@pytest.fixture
def engine(statuses):
    return FakeEngineClient(EngineReport(statuses.before))


@pytest.fixture
def monitor(engine):
    return StatusMonitor(engine, FakeTrainer(), SimpleNamespace(progress=None))


@pytest.fixture
def run():
    """Run coroutines on one event loop. Each must end well within a scrape's time."""
    with asyncio.Runner() as runner:
        yield lambda coroutine: runner.run(asyncio.wait_for(coroutine, 3))


def test_the_status_has_every_part(monitor, statuses, run):
    status = run(monitor.status(SCRAPE_SECONDS))
    assert status.keys() == {*statuses.before, "traces", "trainer", "parts"}
    assert status["engine"] == statuses.before["engine"] | {"restarts": 1}
    assert status["trainer"]["restarts"] == 2
    assert status["traces"] == TRACES
    assert status["parts"] == dict.fromkeys(PARTS) | {"trainer": "it does not answer"}


def test_a_hung_engine_is_asked_once_and_waited_for_once(monitor, engine, statuses, run):
    async def scrape(times):
        return [await monitor.status(SCRAPE_SECONDS) for _ in range(times)]

    last_known = run(monitor.status(SCRAPE_SECONDS))
    engine.responsive.clear()
    engine.calls.clear()
    assert run(scrape(100)) == [last_known] * 100  # a wait for each would take 20 s
    assert engine.calls == [EngineControl.report, EngineControl.storage_status]

    engine.report = EngineReport(statuses.after)
    engine.responsive.set()
    assert run(monitor.status(SCRAPE_SECONDS))["engine"]["generated_tokens"] == 4


def test_an_engine_that_is_down_is_not_asked(monitor, engine, run):
    run(monitor.status(SCRAPE_SECONDS))
    engine.calls.clear()
    engine.can_report = False
    engine.unavailable_reason = "the engine's process ended"
    status = run(monitor.status(SCRAPE_SECONDS))
    assert not engine.calls
    assert status["parts"]["engine"] == "the engine's process ended"

    metrics = Metrics("tiny").render(status, []).decode()
    assert 'draftloop:up{engine="0",model_name="tiny",part="engine"} 0.0' in metrics
    assert 'draftloop:traces_stored{engine="0",model_name="tiny"} 3.0' in metrics
    assert "trainer_steps" not in metrics, "a zero would read as a reset"


def test_a_command_waits_out_a_long_step(monitor, engine, statuses, run):
    async def status_during_step():
        asyncio.get_running_loop().call_later(2 * engine.report_seconds, engine.responsive.set)
        return await monitor.status()

    run(monitor.status())
    engine.report = EngineReport(statuses.after)
    engine.responsive.clear()
    assert run(status_during_step())["engine"]["generated_tokens"] == 4


def test_the_last_totals_stand_while_a_new_coordinator_has_none(monitor, engine, statuses, run):
    engine.report = EngineReport(statuses.after, ReplicaSetStatus([{"name": "a"}], 4, None))
    status = run(monitor.status(SCRAPE_SECONDS))
    assert status["engine"] == statuses.after["engine"] | {"restarts": 4, "replicas": 1}

    engine.report = EngineReport(None, ReplicaSetStatus([], 0, "0 of 1 are serving"))
    status = run(monitor.status(SCRAPE_SECONDS))
    assert status["engine"] == statuses.after["engine"] | {"restarts": 0, "replicas": 0}
    assert status["replicas"] == []
    assert status["parts"]["replicas"] == "0 of 1 are serving"
