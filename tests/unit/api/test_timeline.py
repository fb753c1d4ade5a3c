import pytest

from serving.api.admin.timeline import MOST_SPANS, Timeline


def test_a_long_run_keeps_its_start_and_its_end_in_few_points_through_a_restart():
    timeline = Timeline(None)
    for tick in range(1, 20000):
        run, gain = tick % 10000, 2 + (tick >= 10000)
        totals = {"seconds": run, "plain_seconds": run * gain, "passes": run, "tokens": 4 * run}
        timeline.add({"speculation": totals, "drafter": {"version": gain}}, 5.0 * tick)
    first, *_, last = points = timeline.points()
    assert MOST_SPANS / 2 <= len(points) <= MOST_SPANS
    assert first == {"time": 5, "version": 2, "speed_up": 2, "tokens_per_pass": 4}
    assert (last["speed_up"], last["time"]) == (3, pytest.approx(1e5, rel=0.01))
