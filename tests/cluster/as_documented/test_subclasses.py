"""A site's subclass sets its defaults in ``__init__``, also for detached clusters."""

import asyncio
import json
import os
import uuid

import pytest
from helpers import run

from dask_drmaa import DRMAACluster
from dask_drmaa.jobqueue import SLURMCluster

pytestmark = pytest.mark.on("slurm")


class WithDefaults(DRMAACluster):
    def __init__(self, *arguments, **keywords):
        keywords.setdefault("account", "physics")
        keywords.setdefault("walltime", "1h")
        super().__init__(*arguments, name="site", env={"RUN": uuid.uuid4().hex}, **keywords)
        self.site = "north"


class WithFewKeywords(DRMAACluster):
    def __init__(self, walltime="1h"):
        self.site = "north"
        super().__init__(account="physics", walltime=walltime, env={"RUN": "1"})


class FromJobqueue(SLURMCluster):
    def __init__(self, name, cores=1, **keywords):
        fixed = {"memory": "1GB", "account": "physics", "env_extra": [f"export RUN={name}"]}
        super().__init__(name=name, cores=cores, **fixed, **keywords)
        self.site = "north"


@pytest.mark.parametrize("kind", [WithDefaults, WithFewKeywords, FromJobqueue])
def test_the_defaults_of_a_subclass_apply_to_a_detached_cluster(system, kind):
    with kind.detached("night", walltime="2h") as cluster:
        [job_id] = cluster.start_workers()
        booked = system.cell.describe(job_id)
        assert ("Account=physics" in booked, "TimeLimit=02:00:00" in booked) == (True, True)
        assert (cluster.name, cluster.site) == ("night", "north")
    with kind.detached("night", walltime="2h") as again:
        assert list(again.workers) == [job_id]
    with pytest.raises(ValueError, match="walltime: '2h', and here '3h'"):
        kind.detached("night", walltime="3h")
    with kind.from_name("night") as handle, handle.get_client() as client:
        assert (type(handle), handle.site, list(handle.workers)) == (kind, "north", [job_id])
        assert client.submit(os.getenv, "RUN").result(90)


def test_a_subclass_can_put_the_scheduler_in_a_job_unless_the_caller_objects(system):
    class InAJob(DRMAACluster):
        def __init__(self):
            super().__init__(scheduler_job={"account": "physics"})

    InAJob.detached("here", scheduler_job=False).close()
    assert not system.cell.queue()
    InAJob.detached("there").close()
    assert "Account=physics" in system.cell.describe(*system.cell.queue())


def test_from_name_works_for_a_subclass_that_requires_an_argument(system):
    class Mixin:
        pass

    class Group(Mixin, WithDefaults):
        def __init__(self, group):
            super().__init__(account=group)

    async def attach():
        async with Group.from_name("night", asynchronous=True) as handle:
            return handle.site, await handle.start_workers()

    Group.detached("night", group="optics").close()
    site, [job_id] = asyncio.run(attach())
    assert (site, "Account=optics" in system.cell.describe(job_id)) == ("north", True)


class Scaling(DRMAACluster):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.scale(1)
        self.add_pool("spare").adapt(maximum=3)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_subclass_scales_a_cluster_that_it_starts_and_none_that_it_attaches_to(
    system, asynchronous
):
    def use(make):
        async def main():
            await (await make("night", asynchronous=True)).close()

        asyncio.run(main()) if asynchronous else make("night").close()

    def sizes():
        pools = json.loads(run("status", "night", "--json").stdout)["pools"]
        return pools["default"]["wanted"], pools["spare"].get("maximum")

    use(Scaling.detached)
    assert sizes() == (1, 3)
    with DRMAACluster.from_name("night") as plain:
        plain.scale(2)
        plain.pools["spare"].adapt(maximum=5)
    use(Scaling.from_name)
    use(Scaling.detached)
    assert sizes() == (2, 5)
