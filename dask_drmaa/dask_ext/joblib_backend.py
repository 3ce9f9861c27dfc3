"""Make joblib's Dask backend work on a cluster whose workers come late, and whose tasks may die."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

#: joblib's default for ``wait_for_workers_timeout``, which is far too short for a queue.
_DEFAULT_SECONDS = 10


def prepare(backend: Any, has_workers: bool) -> int:
    """Wait for a first worker, and return the number of threads that the backend should count on.

    That includes those which are to come, since joblib submits only twice as many calls at a time.
    It is at least 2, since with 1 joblib runs all calls in the user's own process.
    """
    client, seconds = backend.client, backend.wait_for_workers_timeout
    if seconds and not has_workers:
        _wait_for_worker(client, None if seconds == _DEFAULT_SECONDS else seconds)
    threads, has_time_limit = client.sync(client.scheduler.drmaa_joblib_facts)
    name = "submit" if hasattr(backend, "submit") else "apply_async"  # before joblib 1.5
    if name not in vars(backend):
        setattr(backend, name, partial(_submit, getattr(backend, name)))
    if has_time_limit:  # a batch of calls is one task, and would get the time of one call
        backend.compute_batch_size = lambda: 1
    return max(2, int(threads))


def _wait_for_worker(client: Any, seconds: float | None) -> None:
    """Run a task. Its wait asks for a job, brings the usual warnings, and raises any cause."""
    try:
        client.submit(int, pure=False).result(seconds)
    except asyncio.TimeoutError:
        raise TimeoutError(
            f"joblib got no worker in {seconds} s. To wait for as long as the queue takes, leave "
            "out wait_for_workers_timeout=."
        ) from None


def _submit(submit: Callable[..., Future[Any]], batch: Any, callback: Any = None) -> Future[Any]:
    """Pass on errors such as ``KilledWorker``, for which joblib would wait for ever."""

    def pass_on_error(done: Future[Any]) -> None:
        if callback and (error := done.exception()):
            callback(error)

    future = submit(batch, callback=callback)
    future.add_done_callback(pass_on_error)
    return future
