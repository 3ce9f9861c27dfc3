"""Short business with the batch system, through a keeper that lasts only as long. No Dask."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ..backends.jobs import Report
from ..backends.keeper.client import KeeperClient
from ..backends.keeper.ledger import Ledger
from ..backends.requests import ClusterTag
from ..errors import UnreachableError
from .record import Record

_T = TypeVar("_T")
_TIMEOUT = 20


def blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """The caller's thread may have a running loop, as a notebook's has."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def job_report(record: Record) -> Report | None:
    """What the batch system says of the scheduler's job, if anything."""
    with _keeper(record, *record.tags[0], only_looks=True) as keeper:
        [report], _ = blocking(keeper.call("poll", [record.job_id]))
    return report  # type: ignore[no-any-return]


def sweep(record: Record) -> int:
    """Cancel the cluster's jobs and delete its secrets. Returns the number of workers' jobs found.

    Jobs are known by their tags alone, since the ids in an old record may have been used again.
    """
    found = 0
    for prefix, private in record.tags:  # the scheduler's job first, or it would submit more
        with _keeper(record, prefix, private, only_looks=False) as keeper:
            keeper.ledger.remove_files()
            found = blocking(_sweep(keeper, record)) if record.job_names else 0
    return found


async def _sweep(keeper: KeeperClient, record: Record) -> int:
    site = await keeper.open()
    if record.job_id and not record.swept and not site.searchable:
        await keeper.call("terminate", [record.job_id])  # there is no other way to find it
    _, orphans = await keeper.call("poll", [])
    if not await keeper.close(_TIMEOUT):
        raise UnreachableError("The batch system has not confirmed that they are gone.")
    return sum(map(len, orphans.values()))


@contextlib.contextmanager
def _keeper(
    record: Record, prefix: str, private: str, *, only_looks: bool
) -> Iterator[KeeperClient]:
    tag = ClusterTag(prefix, Path(private), set(record.job_names))
    key_files = {Path(path): text.encode() for path, text in record.key_files.items()}
    ledger = Ledger(record.backend, record.dialect or None, tag, key_files, only_looks=only_looks)
    keeper = KeeperClient(ledger, _TIMEOUT, record.environ)
    try:
        yield keeper
    finally:
        keeper.discard()
