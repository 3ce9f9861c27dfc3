"""Keywords, worker arguments and the template come to one description of a job."""

import asyncio
import os
from pathlib import Path

import pytest

from dask_drmaa import DRMAACluster

pytestmark = pytest.mark.core

B = ["--resources", "B=1"]


@pytest.mark.parametrize("place", ["worker_extra_args", "template", "later", "script"])
def test_a_task_that_needs_resources_from_two_places_gets_a_job(system, place):
    Path("mine.sh").write_text('#!/bin/sh\nexec dask worker "$@"\n')
    keywords = {
        "worker_extra_args": {"worker_extra_args": B},
        "template": {"template": {"args": B}},
        "script": {"template": {"args": B}, "script": "mine.sh"},
    }
    cluster = system.cluster(resources={"A": 1}, **keywords.get(place, {}))
    cluster.adapt(maximum=1)
    if place == "later":
        cluster.template["args"] += B
    assert system.client(cluster).submit(abs, -1, resources={"A": 1, "B": 1}).result(90) == 1


def test_workers_of_a_users_script_have_the_resources_of_the_keyword(system):
    Path("mine.sh").write_text('#!/bin/sh\nexec dask worker "$@"\n')
    _, client = system.running(1, script="mine.sh", resources={"A": 1})
    assert client.submit(abs, -1, resources={"A": 1}).result(60) == 1


def test_a_script_follows_edits_and_its_last_copy_serves_when_it_is_gone(system):
    script = Path("mine.sh")
    script.write_text('#!/bin/sh\nEDITION=1 exec dask worker "$@"\n')
    cluster = system.cluster(script=script)
    script.write_text(script.read_text().replace("=1", "=2"))
    pool = cluster.add_pool("other")
    script.unlink()
    cluster.scale(1)
    pool.scale(1)
    cluster.wait_for_workers(2, timeout=90)
    assert list(system.client(cluster).run(os.getenv, "EDITION").values()) == ["2", "2"]


def test_a_script_may_be_gone_before_an_asynchronous_cluster_starts(system):
    async def main():
        Path("mine.sh").write_text('#!/bin/sh\nexec dask worker "$@"\n')
        cluster = DRMAACluster(script="mine.sh", asynchronous=True, n_workers=1)
        Path("mine.sh").unlink()
        async with cluster:
            await cluster.wait_for_workers(1, timeout=90)
            assert list(system.queue()) == list(cluster.workers)

    asyncio.run(main())
