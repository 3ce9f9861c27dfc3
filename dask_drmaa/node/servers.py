"""Start one node's nannies and workers, and wait until they end or the job is signalled."""

import asyncio
import contextlib
import errno
import multiprocessing
import os
import resource
import sys
import traceback
from typing import Any

import dask.config
from dask.utils import parse_bytes
from distributed import Status
from distributed.core import rpc
from distributed.utils import import_term

from .. import causes
from ..backends.requests import share_of, spare_address_space
from ..config import worker_args
from ..dask_ext import internals
from ..dask_ext.nanny import JobNanny
from ..errors import connection_advice
from ..utils import processes, signals, units

#: How long we wait for the scheduler to answer the report of a signal, if the job has a worker and
#: so has results to lose.
_ANSWER_SECONDS = 30


def _worker_names(job_id: str, nodes: int, count: int) -> list[str]:
    """Return the names of this node's ``count`` workers. The job's nodes share one numbering."""
    first = int(os.environ["DRMAA_NODE"]) * count
    return [f"{job_id}-{first + n}" for n in range(count)] if nodes * count > 1 else [job_id]


def memory_limit(asked: str, granted: str, count: int) -> str:
    """Return the memory limit for each of ``count`` workers, within what the job was granted.

    ``asked`` is the value of ``--memory-limit``. ``granted`` is the job's memory on this node in
    MiB, or "ulimit" to take it from the process's limits, or empty if it is not known.
    """
    total = (
        _memory_from_ulimit(count) if granted == "ulimit" else units.read_size(granted, units.MiB)
    )
    if not (share := (total or 0) // count):
        return asked
    return str(share if asked == "auto" else min(share, parse_bytes(asked)))


def _memory_from_ulimit(count: int) -> int:
    """Return the bytes that this process's limits leave for ``count`` workers, or 0 for no limit.

    The limits are for the whole job, except that Grid Engine sets the one on RSS for one slot.
    """
    sizes, slots = [], int(os.environ.get("DRMAA_SLOTS") or 1)
    for kind in (resource.RLIMIT_RSS, resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (size := resource.getrlimit(kind)[1]) != resource.RLIM_INFINITY:
            usable = max(size - spare_address_space(count), size // 3)
            sizes.append(size * slots if kind == resource.RLIMIT_RSS else usable)
    return min(sizes, default=0)


def _make_servers(
    names: list[str], granted: str, gpus: list[str], keywords: dict[str, Any]
) -> list[Any]:
    """Return a nanny for each name, or one bare worker with ``--no-nanny``.

    ``keywords`` are the parsed arguments of ``dask worker``, and are changed in place.
    """
    for unused in ("name", "pid_file", "tls_ca_file", "tls_cert", "tls_key", "dashboard_prefix"):
        keywords.pop(unused, None)
    address = keywords.pop("scheduler")
    count = len(names)
    keywords["memory_limit"] = memory_limit(keywords["memory_limit"], granted, count)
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
    """Run this node's workers, and return the job's exit status.

    After a signal, the process exits from here as soon as the workers have closed or their time to
    hand over is up.
    """
    signals.record_in_main_process()
    keywords = worker_args.parse(arguments)
    address, scratch = keywords["scheduler"], keywords["local_directory"]
    names = _worker_names(job_id, nodes, int(keywords.pop("n_workers")))
    try:
        internals.check()
        servers = _make_servers(names, granted, gpus, keywords)
    except Exception as error:
        return _report_failed_start(error, address, scratch)
    running = asyncio.ensure_future(_run(servers, address, scratch))
    leaving = asyncio.ensure_future(_report_signals(job_id, address, servers))
    await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
    if name := signals.received():
        processes.end_descendants()
        print(f"Job {job_id} leaves after {name}", file=sys.stderr, flush=True)
        os._exit(signals.exit_status())  # a normal exit would wait for running tasks
    for worker in multiprocessing.active_children():
        worker.kill()  # Python would wait for ever on a worker that survives SIGTERM
    return await running


async def _run(servers: list[Any], address: str, scratch: str) -> int:
    """Start the servers, wait until all have finished, and return the highest exit status."""
    for server in servers:
        print(f"Starting worker {server.name}", file=sys.stderr)
    try:
        await asyncio.gather(*servers)
    except Exception as error:
        return _report_failed_start(error, address, scratch)
    await asyncio.gather(*(server.finished() for server in servers))
    return max(
        (server.exit_status for server in servers if isinstance(server, JobNanny)), default=0
    )


def _report_failed_start(error: Exception, address: str, scratch: str) -> int:
    """Write the traceback and the cause of a failed start to the log, and return exit status 1."""
    traceback.print_exception(error)
    # The user's error shows only the end of the log, so the root cause is written last.
    cause: BaseException = error
    while cause.__cause__ and not isinstance(cause.__cause__, asyncio.CancelledError):
        cause = cause.__cause__
    kind = causes.Kind.START_FAILED
    advice = internals.version_mismatch(
        internals.installed_versions(), dask.config.get("drmaa-job.versions")
    )
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        kind, advice = causes.scratch_full(os.path.dirname(scratch), os.strerror(cause.errno))
    elif isinstance(error.__cause__ or error, asyncio.TimeoutError | OSError):
        kind, advice = causes.Kind.SCHEDULER_UNREACHABLE, f"{connection_advice(address)} {advice}"
    message = " ".join(f"The worker could not start: {cause!r}. {advice}".split())
    print(causes.Cause(kind, message).log_line(), file=sys.stderr, flush=True)
    return 1


async def _report_signals(job_id: str, address: str, servers: list[Any]) -> None:
    """Tell the scheduler of each signal that the job gets, and return when the job must exit.

    The scheduler answers with the seconds that the job has to hand over. Without an answer, it has
    none.
    """
    loop, reported, deadline = asyncio.get_running_loop(), "", float("inf")
    while loop.time() < deadline:
        await asyncio.sleep(0.1)
        if (name := signals.received()) and name != reported:
            reported, seconds = name, 0
            working = any(server.status == Status.running for server in servers)
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                async with rpc(address, connection_args=servers[0].connection_args) as scheduler:
                    answer = scheduler.drmaa_signal(job_id=job_id, signal=name)
                    seconds = await asyncio.wait_for(answer, _ANSWER_SECONDS if working else 1)
            deadline = min(deadline, loop.time() + seconds)
