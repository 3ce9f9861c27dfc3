"""Defaults from Dask's configuration, in files as people save them."""

import asyncio
import importlib

import dask.config
import pytest

pytestmark = pytest.mark.core


@pytest.mark.on("local")
def test_dask_jobqueues_section_brings_one_warning_unless_keywords_cover_it(system, warned):
    section = {"cores": 2, "queue": "main", "walltime": "00:30:00", "account": None, "name": "w"}
    with dask.config.set({"jobqueue": {"slurm": section, "pbs": None}}):
        system.cluster(cores=1, queue="other")
        assert not warned()
        system.cluster()
    [warning] = warned()
    assert "(jobqueue.slurm.cores, jobqueue.slurm.queue). Use a cluster of" in warning


def test_the_steps_of_dask_labextensions_factory(system):
    async def main():
        factory = importlib.import_module("dask_drmaa").DRMAACluster
        cluster = await factory(asynchronous=True)
        cluster.name = "DRMAACluster 1"
        await cluster.scale(1)
        await cluster.wait_for_workers(1)
        assert [each["nthreads"] for each in cluster.scheduler_info["workers"].values()] == [2]
        assert cluster.dashboard_link.endswith("/status")
        assert cluster.adapt(minimum=1, maximum=3).maximum == 3
        await cluster.close()

    with dask.config.set({"drmaa.cores": 2}):
        asyncio.run(main())
