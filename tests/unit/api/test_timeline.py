import pytest

from serving.api.admin.timeline import MAX_SPANS, SAMPLE_SECONDS, Timeline

SAMPLES = 10_000  # for each of two engines


def status_after(samples, version, speed_up):
    counters = {
        "seconds": samples,
        "plain_seconds": samples * speed_up,
        "passes": samples,
        "tokens": 4 * samples,
    }
    return {"speculation": counters, "drafter": {"version": version}}


def test_a_long_run_keeps_its_start_and_its_end_in_few_points_through_a_restart():
    before = [status_after(samples, version=1, speed_up=2) for samples in range(1, SAMPLES)]
    after = [status_after(samples, version=2, speed_up=3) for samples in range(SAMPLES)]
    timeline = Timeline(client=None)
    for tick, status in enumerate(before + after, 1):
        timeline.add(status, now=tick * SAMPLE_SECONDS)

    points = timeline.points()
    assert MAX_SPANS / 2 <= len(points) <= MAX_SPANS
    first = {"time": SAMPLE_SECONDS, "version": 1, "speed_up": 2, "tokens_per_pass": 4}
    assert first.items() <= points[0].items()
    assert points[1]["time"] - points[0]["until"] == SAMPLE_SECONDS
    assert sum(point["decode_seconds"] for point in points) == 2 * (SAMPLES - 1)
    assert points[-1]["speed_up"] == 3
    assert points[-1]["time"] == pytest.approx(2 * SAMPLES * SAMPLE_SECONDS, rel=0.01)
