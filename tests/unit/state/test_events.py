"""When a warning is emitted, when it clears, and which warnings a late client gets."""

import math

import pytest

from dask_drmaa.state.events import QUIET_SECONDS, EventStream, WarningEvent


class Trouble:
    """A warning's condition that a test can switch on and off."""

    def __init__(self):
        self.goes_on = True

    def __call__(self):
        return self.goes_on


@pytest.fixture
def events():
    return EventStream()


@pytest.fixture
def emitted(events):
    """The text of each warning that listeners have got."""
    texts = []
    events.subscribe(lambda event: texts.append(str(event)))
    return texts


def test_a_warning_is_emitted_once_for_as_long_as_its_condition_holds(events, emitted):
    events.warn("No job.", remedy=" Call scale().", condition=Trouble())
    for now in (0, 1, 10 * QUIET_SECONDS):
        events.review(now)
    events.warn("No job.", remedy=" Call scale().", condition=Trouble())
    assert emitted == ["No job. Call scale()."]


def test_a_warning_clears_when_its_condition_ends_and_comes_again_with_it(events, emitted):
    trouble = Trouble()
    events.warn("No job.", condition=trouble)
    first = events.review(0)
    trouble.goes_on = False
    assert events.review(0.5) == {}

    trouble.goes_on = True
    events.warn("No job.", condition=trouble)
    second = events.review(1)
    assert emitted == ["No job.", "No job."]
    # Clients skip the numbers that they have had, so the second occasion needs a new one.
    assert list(first.values()) == list(second.values()) == [WarningEvent("No job.")]
    assert first.keys() != second.keys()


@pytest.mark.parametrize(("calm_seconds", "times"), [(119, 1), (120, 2)])
def test_quiet_seconds_are_counted_from_the_end_of_the_condition(
    events, emitted, calm_seconds, times
):
    trouble = Trouble()
    events.warn("Outage.", condition=trouble, quiet_seconds=120)
    events.review(0)
    events.review(1000)
    trouble.goes_on = False
    assert events.review(1000 + calm_seconds) == {}
    events.warn("Outage.", condition=trouble, quiet_seconds=120)
    assert len(emitted) == times


@pytest.mark.parametrize(
    ("quiet_seconds", "gap", "times"),
    [
        (None, QUIET_SECONDS - 1, 1),
        (None, QUIET_SECONDS, 3),
        (5, 4, 1),
        (5, 5, 3),
        (math.inf, 1e9, 1),
    ],
)
def test_a_warning_without_a_condition_repeats_only_after_a_quiet_time(
    events, emitted, quiet_seconds, gap, times
):
    for now in (0, gap, 2 * gap):
        events.review(now)
        events.warn("A worker died.", quiet_seconds=quiet_seconds)
        events.review(now)
    assert len(emitted) == times


def test_warnings_are_told_apart_by_their_topic_or_else_by_their_text(events, emitted):
    events.warn("Job 1 failed.", topic="failure")
    events.warn("Job 2 failed.", topic="failure")
    events.warn("Job 3 is slow.")
    events.warn("Job 4 is slow.")
    assert emitted == ["Job 1 failed.", "Job 3 is slow.", "Job 4 is slow."]


def test_a_repeat_updates_the_text_of_a_warning_and_keeps_its_number(events):
    events.warn("10 s are left.", topic="walltime", condition=Trouble())
    [number] = events.review(0)
    events.warn("5 s are left.", topic="walltime", condition=Trouble())
    assert events.review(5) == {number: WarningEvent("5 s are left.")}


def test_a_late_client_gets_only_the_warnings_that_still_apply(events):
    outage = Trouble()
    events.warn("A worker died.")
    events.warn("Outage.", condition=outage, quiet_seconds=120)
    events.warn("Paused.", condition=Trouble(), is_pause=True)
    assert list(map(str, events.review(0).values())) == ["A worker died.", "Outage.", "Paused."]

    outage.goes_on = False
    paused = WarningEvent("Paused.", is_pause=True)
    assert events.ongoing_warnings() == [paused]
    assert list(events.review(1).values()) == [paused]


def test_a_warning_whose_condition_ends_at_once_is_still_in_the_next_review(events):
    events.warn("Outage.", condition=lambda: False)
    assert list(events.review(0).values()) == [WarningEvent("Outage.")]
    assert events.review(1) == {}


def test_a_flood_of_topics_pushes_out_the_oldest_warnings(events):
    for number in range(5000):
        events.warn(f"Job {number} failed.")
    texts = list(map(str, events.review(0).values()))
    assert (len(texts), texts[-1]) == (1000, "Job 4999 failed.")


def test_a_display_has_each_warning_with_its_first_time_until_it_is_over(events):
    def displayed(now):
        events.review(now)
        return [(time, str(event)) for time, event in events.displayed]

    outage = Trouble()
    events.warn("Outage.", condition=outage, quiet_seconds=120)
    assert displayed(1) == [(1, "Outage.")]
    events.warn("Outage.", condition=outage, quiet_seconds=120)
    events.warn("A worker died.", quiet_seconds=math.inf)
    assert displayed(2) == [(1, "Outage."), (2, "A worker died.")]
    outage.goes_on = False
    assert displayed(3) == [(2, "A worker died.")]
    assert displayed(2 + QUIET_SECONDS) == []


def test_a_flood_of_warnings_does_not_push_a_pause_off_the_display(events):
    events.warn("Paused.", condition=Trouble(), is_pause=True)
    for number in range(100):
        events.warn(f"Job {number} failed.")
    events.review(0)
    texts = [str(event) for _, event in events.displayed]
    assert (len(texts), texts[0], texts[-1]) == (21, "Paused.", "Job 99 failed.")
