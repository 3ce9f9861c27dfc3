"""Start a job's nannies and workers, and wait for them to end."""

import asyncio
import multiprocessing
import os
import signal
import sys
import traceback
from typing import Any

from distributed import Nanny
from distributed.utils import import_term

from ..errors import connection_advice
from ..spec import worker_args
from . import memory, signals


class _Nanny(Nanny):
    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        """The worker is closing. Left alone, its process would linger for two seconds."""
        super().close_gracefully(reason)
        self.loop.add_callback(self.close, reason=reason)


def share_of(gpus: list[str], index: int, processes: int) -> list[str]:
    """A process's own GPUs. Where there are too few, processes take them in turn."""
    return gpus[index::processes] or [gpus[index % len(gpus)]]


def _servers(job_id: str, granted: str, gpus: list[str], keywords: dict[str, Any]) -> list[Any]:
    for unused in ("name", "pid_file", "tls_ca_file", "tls_cert", "tls_key", "dashboard_prefix"):
        keywords.pop(unused, None)
    address = keywords.pop("scheduler")
    processes = int(keywords.pop("n_workers"))
    keywords["memory_limit"] = memory.limit(keywords["memory_limit"], granted, processes)
    worker_class = import_term(keywords.pop("worker_class"))
    keywords["resources"] = worker_args.read_resources(keywords["resources"] or "")
    keywords.update(worker_args.with_our_preload(keywords["preload"], keywords["preload_argv"]))
    keywords["port"] = keywords.pop("nanny_port")

    if not keywords.pop("nanny"):
        keywords["port"] = keywords.pop("worker_port")
        del keywords["preload_nanny"], keywords["listen_address"]
        return [worker_class(address, name=job_id, **keywords)]
    nannies = []
    for index in range(processes):
        name = f"{job_id}-{index}" if processes > 1 else job_id
        env = {"CUDA_VISIBLE_DEVICES": ",".join(share_of(gpus, index, processes))} if gpus else {}
        nannies.append(_Nanny(address, name=name, env=env, worker_class=worker_class, **keywords))
    return nannies


async def serve(job_id: str, granted: str, gpus: list[str], arguments: list[str]) -> int:
    """The job's exit status."""
    signals.record_signals()
    keywords = worker_args.parse(arguments)
    address = keywords["scheduler"]
    servers = _servers(job_id, granted, gpus, keywords)
    running = asyncio.ensure_future(_run(servers, address))
    leaving = asyncio.ensure_future(signals.until_time_is_up(job_id, address, servers))
    await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
    for worker in multiprocessing.active_children():
        worker.kill()  # Python would wait for ever on one that outlives SIGTERM
    if name := signals.received():
        print(f"Job {job_id} leaves after {name}", file=sys.stderr, flush=True)
        os._exit(128 + signal.Signals[name])  # without waiting for running tasks
    return await running


async def _run(servers: list[Any], address: str) -> int:
    for server in servers:
        print(f"Starting worker {server.name}", file=sys.stderr)
    try:
        await asyncio.gather(*servers)
    except Exception as error:
        traceback.print_exc()
        # Errors show the end of the log, so the first cause comes last.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        print(f"The worker could not start: {cause!r}", file=sys.stderr)
        if isinstance(error.__cause__ or error, asyncio.TimeoutError | OSError):
            print(connection_advice(address), file=sys.stderr)
        return 1
    await asyncio.gather(*(server.finished() for server in servers))
    return 0
