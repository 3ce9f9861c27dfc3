"""Let any result that fits in memory move between processes, and find out which cannot move."""

import contextlib
import sys
from collections.abc import Collection
from typing import Any

import distributed
import psutil
from dask.typing import Key
from distributed.comm import tcp
from distributed.worker import get_data_from_worker

#: The fraction of its memory that the scheduler may fill with results on their way to a client.
_RELAY_FRACTION = 0.9


def lift_message_limit(worker: distributed.Worker | None = None) -> None:
    """Let this process receive messages of any size. Call it only in a process that is ours alone.

    Dask refuses a message above half of the memory limit, which under Slurm is the job's memory.
    The receiver then dies. ``worker`` is one that is listening already.
    """
    tcp.MAX_BUFFER_SIZE = sys.maxsize
    listener: Any
    for listener in worker.listeners if worker else ():
        with contextlib.suppress(AttributeError):  # another protocol has no such limit
            listener.tcp_server.max_buffer_size = sys.maxsize


def room_to_relay() -> float:
    """Return how many bytes of results can pass through this process at once."""
    used = psutil.Process().memory_info().rss
    return min(tcp.MAX_BUFFER_SIZE, _RELAY_FRACTION * distributed.system.MEMORY_LIMIT - used)


async def fetch_singly(
    worker: distributed.Worker, address: str, keys: Collection[Key]
) -> dict[Key, object]:
    """Fetch each of these results by itself, and return those that arrive.

    Dask fetches results in batches, and one that cannot be pickled fails its whole batch. The
    second try uses pickle alone, since Dask's serializer for PyTorch fails on a GPU's tensors.
    """
    arrived = {}
    _close_idle_comms(worker, address)
    for key in keys:
        for serializers in (None, ["pickle"]):
            try:
                reply: Any = await get_data_from_worker(
                    worker.rpc, [key], address, who=worker.address, serializers=serializers
                )
                arrived.update(reply.get("data", {}))
                break
            except Exception:
                _close_idle_comms(worker, address)
    return arrived


def _close_idle_comms(worker: distributed.Worker, address: str) -> None:
    """Close the idle comms to a worker, so that Dask does not reuse that of a failed fetch.

    The sender still waits there for an acknowledgement, and would mistake the next request for one.
    """
    for comm in list(worker.rpc.available[address]):
        comm.abort()


def spill(worker: distributed.Worker, nbytes: int) -> None:
    """Make room for a result, by spilling up to ``nbytes`` to the worker's scratch directory."""
    data: Any = worker.data
    while nbytes > 0 and getattr(data, "fast", None) and (freed := data.evict()) >= 0:
        nbytes -= freed
