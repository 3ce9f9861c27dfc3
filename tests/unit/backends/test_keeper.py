"""The keeper's client, with a keeper that stops answering."""

import asyncio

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
