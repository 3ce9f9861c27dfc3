"""Tasks are counted seldom when there are many, and again as soon as their number has changed."""

import pytest
from cells import wait_until

from dask_drmaa.control import backlog

pytestmark = [pytest.mark.core, pytest.mark.on("local")]


def test_a_count_stands_until_it_is_old_or_a_tenth_has_changed(system, monkeypatch):
    monkeypatch.setattr(backlog, "_VALID_SECONDS_PER_TASK", 1)
    cluster, futures = system.cluster(), []
    client, counter = system.client(cluster), backlog.TaskCounter(cluster.scheduler)

    def count_after_adding(number, resource):
        futures.extend(client.map(abs, range(number), resources={resource: 1}, pure=False))
        wait_until(lambda: len(cluster.scheduler.unrunnable) == len(futures))
        return {needs[0][0]: work.tasks for needs, work in cluster.sync(counter.work)}

    assert count_after_adding(2500, "A") == {"A": 2500}
    assert count_after_adding(1, "B") == {"A": 2500}
    assert count_after_adding(400, "B") == {"A": 2500, "B": 401}
    later = backlog.monotonic() + 3000
    monkeypatch.setattr(backlog, "monotonic", lambda: later)
    assert count_after_adding(1, "C") == {"A": 2500, "B": 401, "C": 1}
