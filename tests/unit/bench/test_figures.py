import numpy as np
import pytest

from conf.schema import Config
from pipeline.bench.servers.figures import loops, speed_up
from pipeline.bench.servers.schedule import cells, requests_needed
from pipeline.traffic.request_log import LoggedRequest


def test_looping_replies_are_recognised():
    assert loops("Well, " + "and so it goes, " * 3 + "and s")
    assert not loops("Well, and so it goes, and so it goes, and there it ends.")


@pytest.mark.parametrize("heats", [4, 16])
def test_the_interval_holds_the_true_ratio_19_times_in_20(heats):
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens, drift = rng.integers(60, 128, heats), rng.lognormal(0, 0.2, heats)
        ours, base = (
            np.stack([tokens, tokens * drift * rng.lognormal(0, 0.05, heats) / speed], 1)
            for speed in (2, 1)
        )
        found = speed_up(ours, base)
        held += found["low"] < 2 < found["high"]
    assert 925 < held < 975


@pytest.mark.parametrize(("missing", "repeats"), [(0, [0, 0, 0, 0]), (20, [0, 0, 4, 16])])
def test_no_request_is_timed_twice_unless_the_report_says_so(missing, repeats):
    config = Config(eval_limit=6, clients=(1, 4), temperature=(0, 0.7))
    exam = [
        LoggedRequest(str(i), {"prompt": str(i)}) for i in range(requests_needed(config) - missing)
    ]
    found = list(cells(config, exam))
    sent = [request.where for cell in found for heat in cell.heats for request in heat]
    assert [cell.repeats for cell in found] == repeats
    assert len(sent) - len(set(sent)) == missing
    for cell in found:
        assert {len(heat) for heat in cell.heats} == {cell.clients}
        assert {r.body["temperature"] for heat in cell.heats for r in heat} == {cell.temperature}
