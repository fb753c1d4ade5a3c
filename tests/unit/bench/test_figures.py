"""The statistics and the schedule behind a report."""

import numpy as np
import pytest

from conf.schema import Config
from pipeline.bench.harness import Measurement
from pipeline.bench.servers.figures import loops
from pipeline.bench.servers.schedule import cells, requests_needed
from pipeline.bench.stats import speed_up
from pipeline.traffic.request_log import LoggedRequest


def test_looping_replies_are_recognised():
    assert loops("Well, " + "and so it goes, " * 3 + "and s")
    assert not loops("Well, and so it goes, and so it goes, and there it ends.")


@pytest.mark.parametrize("rounds", [4, 16])
def test_the_interval_holds_the_true_ratio_19_times_in_20(rounds):
    rng = np.random.default_rng(0)

    def measured(tokens, drift, speed):
        seconds = tokens * drift * rng.lognormal(0, 0.05, rounds) / speed
        return list(map(Measurement, tokens, seconds))

    held = 0
    for _ in range(1000):
        tokens = rng.integers(60, 128, rounds)
        drift = rng.lognormal(0, 0.2, rounds)
        interval = speed_up(measured(tokens, drift, 2), measured(tokens, drift, 1))
        if interval["low"] < 2 < interval["high"]:
            held += 1
    assert 925 < held < 975


@pytest.mark.parametrize(("missing", "repeats"), [(0, [0, 0, 0, 0]), (20, [0, 0, 4, 16])])
def test_no_request_is_timed_twice_unless_the_report_says_so(missing, repeats):
    config = Config(eval_limit=6, clients=(1, 4), temperature=(0, 0.7))
    count = requests_needed(config) - missing
    eval_set = [LoggedRequest(str(i), {"prompt": str(i)}) for i in range(count)]
    schedule = list(cells(config, eval_set))
    assert [cell.repeats for cell in schedule] == repeats
    sent = []
    for cell in schedule:
        for requests in cell.rounds:
            assert len(requests) == cell.clients
            assert {request.body["temperature"] for request in requests} == {cell.temperature}
            sent += [request.where for request in requests]
    assert len(sent) - len(set(sent)) == missing
