"""The keeper's client: the environment that it gives, and a keeper that stops answering."""

import asyncio

import pytest
from helpers import keeper_of

from dask_drmaa.backends.keeper.client import KeeperClient
from dask_drmaa.backends.keeper.ledger import Ledger
from dask_drmaa.backends.requests import ClusterTag


def test_a_call_that_ends_with_another_calls_timeout_names_that_timeout(tmp_path):
    async def both_errors():
        client = KeeperClient(Ledger("local", None, ClusterTag("tag", tmp_path)), timeout=1)
        await client.open()
        keeper_of().suspend()
        first = asyncio.create_task(client.call("site"))
        await asyncio.sleep(0.5)
        return await asyncio.gather(first, client.call("submit"), return_exceptions=True)

    assert list(map(str, asyncio.run(both_errors()))) == ["No answer came in 1 s."] * 2


@pytest.mark.parametrize(("backend", "scratch"), [("local", None), ("allocation", "/scratch")])
def test_a_keeper_gets_the_sites_variables_and_not_those_of_our_job(tmp_path, backend, scratch):
    of_job = dict.fromkeys(["SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_CONFIG_FETCH"], "1")
    environ = {**of_job, "TMPDIR": "/scratch", "SLURM_CONF": "/conf", "LSF_ENVDIR": "/lsf"}
    client = KeeperClient(Ledger(backend, None, ClusterTag("tag", tmp_path)), 60, environ)
    asyncio.run(client.open())
    given = keeper_of().environ()
    client.discard()
    assert not given.keys() & of_job
    expected = {"TMPDIR": scratch, "SLURM_CONF": "/conf", "LSB_NTRIES": "1"}
    assert {name: given.get(name) for name in expected} == expected
