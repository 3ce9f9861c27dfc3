"""Pauses grow by a factor, up to a limit, and start again after a reset."""

import pytest

from dask_drmaa.utils.backoff import Backoff


def test_pauses_grow_by_the_factor_up_to_the_longest():
    backoff = Backoff(shortest=1, longest=10, factor=2)
    assert [backoff.next_pause() for _ in range(6)] == [1, 2, 4, 8, 10, 10]


def test_a_reset_starts_again_from_the_shortest_pause():
    backoff = Backoff(shortest=1, longest=10, factor=2)
    for _ in range(5):
        backoff.next_pause()
    backoff.reset()
    assert [backoff.next_pause() for _ in range(2)] == [1, 2]


def test_asking_for_a_pause_by_its_number_does_not_count_as_one():
    backoff = Backoff(shortest=2, longest=256, factor=2)
    assert [backoff.pause_number(number) for number in (1, 2, 8, 9)] == [2, 4, 256, 256]
    assert backoff.next_pause() == 2


def test_months_of_polling_do_not_overflow_and_stay_under_one_request_in_ten_seconds():
    assert 10 < Backoff().pause_number(10**6) == Backoff().longest


@pytest.mark.parametrize(("elapsed", "pause"), [(0, 1), (2, 1), (100, 50), (86400, 240)])
def test_a_pause_by_elapsed_time_is_half_of_that_time_within_the_limits(elapsed, pause):
    assert Backoff(shortest=1, longest=240).pause_after(elapsed) == pause
