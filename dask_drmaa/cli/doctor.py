"""``dask-drmaa doctor``: follow one real job, and stop at the first step that fails."""

import contextlib
import logging
import platform
import shlex
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any

import distributed
from distributed.core import Status
from distributed.versions import get_versions

from .. import __version__
from ..backends import registry
from ..cluster import DRMAACluster
from ..control import failures
from ..control.history import JobRecord
from ..control.interface import Reason, State
from ..errors import BatchSystemError, LibraryLoadError, LibraryNotFoundError, connection_advice
from ..jobscript import logs
from ..utils import checks, units
from ..utils.output import echo

_STEPS = (
    "library",
    "session",
    "submission",
    "job start",
    "shared directory",
    "launcher",
    "connection back",
    "matching versions",
    "cancellation",
)
#: A file written on a node can take this long to show here.
_FILE_SYSTEM_SECONDS = 30


class StepError(Exception):
    """A step has failed. The message says what is wrong, and how to fix it."""


def run(keywords: dict[str, Any], timeout: str) -> int:
    """Print the outcome of each step, and return the command's exit status."""
    seconds = checks.apply_one("timeout", timeout, units.timeout)
    echo(
        f"dask-drmaa {__version__}, distributed {distributed.__version__}, "
        f"Python {platform.python_version()}, {platform.node()} ({platform.platform()})"
    )
    with contextlib.ExitStack() as stack:
        findings = _run_steps(stack, keywords, seconds)
        for step in _STEPS:
            try:
                if finding := next(findings):
                    echo(f"ok      {step}: {finding}")
            except (BatchSystemError, StepError) as error:
                echo(f"FAILED  {step}\n{textwrap.indent(str(error), '        ')}")
                return 1
    return 0


def _run_steps(
    stack: contextlib.ExitStack, keywords: dict[str, Any], timeout: float
) -> Iterator[str]:
    """Yield what each of ``_STEPS`` finds, or an empty string if the step does not apply."""
    keywords.update(n_workers=0, connection_file=None)  # overrides Dask's configuration
    try:
        cluster = stack.enter_context(DRMAACluster(**keywords))
    except (LibraryLoadError, LibraryNotFoundError):
        raise
    except BatchSystemError:
        yield "found, or not needed"
        raise
    # A step reports its own failure, so warnings are hidden until the cluster closes.
    logging.getLogger("dask_drmaa").addFilter(
        lambda record: record.levelno >= logging.ERROR or cluster.status is Status.closing
    )
    site = cluster.controller.snapshot().site
    yield site.library or site.warning or f"not needed by the {site.backend} backend"
    yield site.system

    [job_id] = cluster.sync(cluster.controller.submit, 1, {}, replace=False)
    job = cluster.jobs[job_id]
    yield f"job {job_id}"
    yield _check_start(job, timeout)
    yield _check_shared_directory(job)
    yield _check_launcher(cluster, job) if job.status.array.nodes > 1 else ""
    yield _check_connection(cluster, job)
    yield _check_versions(cluster)
    yield _check_cancellation(cluster, job)


def _check_start(job: JobRecord, seconds: float) -> str:
    """Wait until the job leaves the queue, and check that it has run."""
    if not _wait_until(lambda: not job.status.waits, seconds):
        raise StepError(
            f"The job is still {job.state}: {job.detail or 'no reason is given'}.\n"
            "Try another --queue or a smaller job, or wait longer with --timeout."
        )
    if job.status.started_at is None and job.exit_status is None:
        usual_cause = (
            f"\nThe usual cause is that the node cannot write {job.stderr}. Give a shared "
            "directory with --log-directory."
        )
        raise StepError(failures.summary(job) + ("" if job.status.cause else usual_cause))
    return f"on {job.host}" if job.host else "started"


def _check_shared_directory(job: JobRecord) -> str:
    """Check that the job has written its log where this host can read it."""

    def has_written() -> bool:
        return bool(logs.start_host(job.stderr, job.job_id))

    if not _wait_until(has_written, 3 if job.state is State.ENDED else _FILE_SYSTEM_SECONDS):
        raise StepError(
            f"The job did not write to {job.stderr}, or could not read its script.\n"
            "Give a directory that the nodes share with this host, with --log-directory."
        )
    return f"the job read its script and wrote {job.stderr}"


def _check_launcher(cluster: DRMAACluster, job: JobRecord) -> str:
    """Check that the launcher has started every node of a job that has several."""
    program = registry.dialect_for(cluster.controller.snapshot().site).launcher.program or "bash"
    paths = [job.node_log(node) for node in range(job.status.array.nodes)]

    def hosts() -> list[str]:
        return [host for path in paths if (host := logs.start_host(path, job.job_id))]

    # The cluster gives up on a node that does not start, so this needs no deadline of its own.
    _wait_until(lambda: len(hosts()) == len(paths) or bool(job.status.departure), float("inf"))
    if len(found := hosts()) < len(paths):
        raise StepError(
            f"{program} has started {len(found)} of {len(paths)} nodes. {failures.summary(job)}\n"
            f"{logs.excerpt(job.stderr)}"
        )
    return f"{program} has started {', '.join(found)}"


def _check_connection(cluster: DRMAACluster, job: JobRecord) -> str:
    """Check that a worker connects from each node, and that a task's result comes back."""
    address, nodes = cluster.controller.snapshot().address, job.status.array.nodes
    # The cluster ends a job that does not connect, so this needs no deadline of its own.
    _wait_until(
        lambda: _connected_nodes(cluster) == nodes or bool(job.status.departure), float("inf")
    )
    if _connected_nodes(cluster) < nodes:
        log = textwrap.indent(logs.tail(cluster.sync(failures.log_of, job), 15) or "", "    ")
        ended = job.exit_status is not None or job.status.failed_node is not None
        fix = "Fix what the log shows." if ended else connection_advice(address)
        raise StepError(f"{failures.summary(job)} End of its log:\n{log}\n{fix}")
    workers = job.status.addresses
    if _version_mismatches(cluster):  # a task could fail for that reason alone
        return f"a worker reached {address}"
    with cluster.get_client() as client:
        try:
            client.submit(abs, -1).result(60)
        except Exception as error:
            raise StepError(
                f"The worker connected, but no result came from {workers} ({error!r}).\n"
                "Choose a network with --interface, or open ports with "
                "--worker-extra-args=--worker-port=9000:9100."
            ) from None
    return f"a worker reached {address}, and ran a task"


def _connected_nodes(cluster: DRMAACluster) -> int:
    return len({worker.extra["job_node"] for worker in list(cluster.scheduler.workers.values())})


def _version_mismatches(cluster: DRMAACluster) -> list[str]:
    """Return a line for each package whose version differs between this host and a worker."""
    ours = {**get_versions()["packages"], "dask_drmaa": __version__}
    return [
        f"{name}: {ours.get(name)} here, {version} on the node"
        for worker in list(cluster.scheduler.workers.values())[:1]
        for name, version in {
            **worker.versions["packages"],
            "dask_drmaa": worker.extra["dask_drmaa"],
        }.items()
        if version != ours.get(name)
    ]


def _check_versions(cluster: DRMAACluster) -> str:
    """Check that the node has the same versions of Dask and its dependencies."""
    if lines := _version_mismatches(cluster):
        raise StepError(
            "\n".join([*lines, "Install the same versions, or name a Python with --python."])
        )
    return "the same here and on the node"


def _check_cancellation(cluster: DRMAACluster, job: JobRecord) -> str:
    """Cancel the job, and check that it leaves the queue."""
    cluster.controller.stop([job.job_id], by_adaptive=False, at_once=True)
    # The cluster writes off a job that will not leave the queue, but only after longer than this.
    if not _wait_until(lambda: job.state is State.ENDED, 25) or job.reason is not Reason.STOPPED:
        command = registry.dialect_for(cluster.controller.snapshot().site).cancel_command
        raise StepError(
            f"The job did not leave the queue. Try: {command} {shlex.quote(job.job_id)}"
        )
    return f"job {job.job_id} has left the queue"


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Return whether a condition comes true within that many seconds."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
