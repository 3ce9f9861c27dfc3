"""Start a job's nannies and workers, and wait for them to end."""

import asyncio
import contextlib
import errno
import multiprocessing
import os
import sys
import traceback
from typing import Any

import dask.config
from distributed import Status
from distributed.core import rpc
from distributed.utils import import_term

from .. import causes
from ..backends.requests import share_of
from ..config import worker_args
from ..dask_ext import internals, versions
from ..dask_ext.nanny import JobNanny
from ..errors import connection_advice
from ..utils import processes, signals
from . import memory

#: How long the scheduler gets to answer a signal, if the job has a worker and so data to lose.
_ANSWER_SECONDS = 30


def _names(job_id: str, nodes: int, count: int) -> list[str]:
    """Of this node's workers."""
    first = int(os.environ["DRMAA_NODE"]) * count
    return [f"{job_id}-{first + n}" for n in range(count)] if nodes * count > 1 else [job_id]


def _servers(
    names: list[str], granted: str, gpus: list[str], keywords: dict[str, Any]
) -> list[Any]:
    for unused in ("name", "pid_file", "tls_ca_file", "tls_cert", "tls_key", "dashboard_prefix"):
        keywords.pop(unused, None)
    address = keywords.pop("scheduler")
    count = len(names)
    keywords["memory_limit"] = memory.limit(keywords["memory_limit"], granted, count)
    worker_class = import_term(keywords.pop("worker_class"))
    keywords["resources"] = worker_args.read_resources(keywords["resources"] or "")
    keywords.update(worker_args.with_our_preload(keywords["preload"], keywords["preload_argv"]))
    keywords["port"] = keywords.pop("nanny_port")

    if not keywords.pop("nanny"):
        keywords["port"] = keywords.pop("worker_port")
        del keywords["preload_nanny"], keywords["listen_address"]
        return [worker_class(address, name=names[0], **keywords)]
    nannies = []
    for index, name in enumerate(names):
        env = {"CUDA_VISIBLE_DEVICES": ",".join(share_of(gpus, index, count))} if gpus else {}
        nannies.append(JobNanny(address, name=name, env=env, worker_class=worker_class, **keywords))
    return nannies


async def serve(
    job_id: str, nodes: int, granted: str, gpus: list[str], arguments: list[str]
) -> int:
    """The job's exit status."""
    signals.record_in_main_process()
    keywords = worker_args.parse(arguments)
    address, scratch = keywords["scheduler"], keywords["local_directory"]
    names = _names(job_id, nodes, int(keywords.pop("n_workers")))
    try:
        internals.check()
        servers = _servers(names, granted, gpus, keywords)
    except Exception as error:
        return _failed_start(error, address, scratch)
    running = asyncio.ensure_future(_run(servers, address, scratch))
    leaving = asyncio.ensure_future(_until_time_is_up(job_id, address, servers))
    await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
    if name := signals.received():
        processes.end_descendants()
        print(f"Job {job_id} leaves after {name}", file=sys.stderr, flush=True)
        os._exit(signals.exit_status())  # without waiting for running tasks
    for worker in multiprocessing.active_children():
        worker.kill()  # Python would wait for ever on one that outlives SIGTERM
    return await running


async def _run(servers: list[Any], address: str, scratch: str) -> int:
    for server in servers:
        print(f"Starting worker {server.name}", file=sys.stderr)
    try:
        await asyncio.gather(*servers)
    except Exception as error:
        return _failed_start(error, address, scratch)
    await asyncio.gather(*(server.finished() for server in servers))
    return max((each.exit_status for each in servers if isinstance(each, JobNanny)), default=0)


def _failed_start(error: Exception, address: str, scratch: str) -> int:
    traceback.print_exception(error)
    # Errors show the end of the log, so the first cause comes last.
    cause: BaseException = error
    while cause.__cause__ and not isinstance(cause.__cause__, asyncio.CancelledError):
        cause = cause.__cause__
    kind = causes.Kind.START_FAILED
    advice = versions.mismatch(versions.installed(), dask.config.get("drmaa-job.versions"))
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        kind, advice = causes.scratch_full(os.path.dirname(scratch), os.strerror(cause.errno))
    elif isinstance(error.__cause__ or error, asyncio.TimeoutError | OSError):
        kind, advice = causes.Kind.SCHEDULER_UNREACHABLE, f"{connection_advice(address)} {advice}"
    message = " ".join(f"The worker could not start: {cause!r}. {advice}".split())
    print(causes.Cause(kind, message).log_line(), file=sys.stderr, flush=True)
    return 1


async def _until_time_is_up(job_id: str, address: str, servers: list[Any]) -> None:
    """Tell the scheduler of each signal. It answers for how long the job may hand over."""
    loop, told, deadline = asyncio.get_running_loop(), "", float("inf")
    while loop.time() < deadline:
        await asyncio.sleep(0.1)
        if (name := signals.received()) and name != told:
            told, seconds = name, 0
            working = any(server.status == Status.running for server in servers)
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                async with rpc(address, connection_args=servers[0].connection_args) as scheduler:
                    telling = scheduler.drmaa_signal(job_id=job_id, signal=name)
                    seconds = await asyncio.wait_for(telling, _ANSWER_SECONDS if working else 1)
            deadline = min(deadline, loop.time() + seconds)
