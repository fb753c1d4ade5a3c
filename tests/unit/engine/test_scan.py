"""The sampler's scans in C against the same in numpy."""

import math

import numpy as np
import pytest

from serving.core.noise import gumbels
from serving.sampling import _scan
from serving.sampling.host import NEGLIGIBLE, draw_in_numpy, likeliest_in_numpy

SIZES = [1, 7, 127, 128, 129, 5000]


def rows(size, count):
    """Yield flat and peaked logits, some of them with most tokens banned."""
    rng = np.random.default_rng(size)
    for number in range(count):
        row = (rng.standard_normal(size) * [0.1, 2, 6][number % 3] - 9).astype(np.float32)
        if number % 4 == 0:
            row[1:][rng.random(size - 1) < 0.9] = -np.inf
        yield row


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("temperature", [1e-30, 0.3, 1, 50])
def test_a_draw_is_the_highest_of_all_the_perturbed_scores(size, temperature):
    for number, row in enumerate(rows(size, 120)):
        key, greedy = number * 0x1234567890ABCDEF % 2**64, int(row.argmax())
        threshold = float(row.max()) - 2.1 if number % 5 == 0 else -math.inf
        tempered = (row.astype(np.float64) - row.max()) / temperature
        perturbed = np.where(row >= threshold, tempered + gumbels(key, np.arange(size)), -np.inf)
        for draw in (_scan.draw, draw_in_numpy):
            assert draw(row, greedy, threshold, temperature, key) == perturbed.argmax()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("count", [1, 8, 64])
def test_the_likeliest_tokens_are_the_same(size, count):
    for row in rows(size, 24):
        found = _scan.likeliest(row, NEGLIGIBLE, count)
        expected = likeliest_in_numpy(row, NEGLIGIBLE, count)
        assert list(found) == list(expected) != []
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 130, 299])
def test_logits_that_are_not_finite_have_no_likeliest_tokens(bad, at):
    row = np.zeros(300, np.float32)
    row[at] = bad
    assert _scan.likeliest(row, NEGLIGIBLE, 8) == likeliest_in_numpy(row, NEGLIGIBLE, 8) == {}


@pytest.mark.parametrize(
    "scores", [np.zeros(4), np.zeros((2, 2), np.float32), np.zeros(8, np.float32)[::2], [0.0]]
)
def test_a_scan_takes_only_one_contiguous_row_of_float32(scores):
    with pytest.raises((TypeError, ValueError)):
        _scan.likeliest(scores, NEGLIGIBLE, 8)


@pytest.mark.parametrize("count", [0, 65])
def test_a_scan_refuses_a_count_that_it_has_no_room_for(count):
    with pytest.raises(ValueError, match="from 1 to 64"):
        _scan.likeliest(np.zeros(100, np.float32), NEGLIGIBLE, count)
