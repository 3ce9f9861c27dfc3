"""What a worker tells the scheduler of its own accord, as Dask events."""

import contextlib
import logging
import os
import re
import sys
import traceback
from typing import Any, NoReturn

from distributed import Worker, WorkerPlugin

from .. import causes
from . import modules, processes

#: The topics. A death's message has the worker's mark, and the others have its address.
DIED = "drmaa-died"
IMPORTED = "drmaa-imported"
PEAK = "drmaa-peak"
SIGNALLED = "drmaa-signalled"
SPILL_FAILED = "drmaa-spill-failed"
UNREADABLE = "drmaa-unreadable"


def write_cause(cause: str) -> None:
    """The driver looks for this line in the log of a job that has failed."""
    print(causes.LOG_PREFIX + " ".join(cause.split()), file=sys.stderr, flush=True)


async def die(worker: Worker, cause: str) -> NoReturn:
    """Say why, and exit so that a nanny starts another worker. Closing would end the whole job."""
    traceback.print_exc()
    with contextlib.suppress(OSError):
        message = {"mark": os.environ[processes.MARK], "cause": cause}
        await worker.scheduler.log_event(topic=DIED, msg=message)
    os._exit(1)


def words(error: BaseException) -> str:
    """Short, and fit for a message."""
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()


def watch_exits(worker: Worker) -> None:
    async def execute(key: Any, *, stimulus_id: str, execute: Any = worker.execute) -> Any:
        try:
            return await execute(key, stimulus_id=stimulus_id)
        except (SystemExit, KeyboardInterrupt) as error:
            advice = "Raise another error, or catch this one in the task."
            await die(worker, f"A task raised {words(error)}, as sys.exit() does. {advice}")

    worker.execute = execute  # type: ignore[method-assign]


def watch_spilling(worker: Worker) -> None:
    """Dask only logs that the disk is full, and then behaves as if memory were short."""

    def report(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], OSError):
            # Without the names that the job and Dask have added, it is the same for all workers.
            folder = re.sub(r"(/dask-\w{6})?/dask-scratch-space.*", "", worker.local_directory)
            cause = causes.full_scratch(folder, error.strerror or str(error))
            worker.log_event(SPILL_FAILED, {"cause": cause})
        return True

    logging.getLogger("distributed.spill").addFilter(report)


class Imports(WorkerPlugin):
    """Reports each of the user's files that is imported, so that the driver can notice an edit."""

    def setup(self, worker: Worker) -> None:
        self._worker, self._seen = worker, set(sys.modules)
        self._count = len(sys.modules)

    def transition(self, *_: Any, **__: Any) -> None:
        if len(sys.modules) == self._count:
            return
        loaded = sys.modules.copy()
        new = [loaded[name] for name in loaded.keys() - self._seen]
        self._seen, self._count = set(loaded), len(loaded)
        own = [path for path in map(_source, new) if path and not modules.is_library(path)]
        # upload_file() puts files in the worker's folder, and reloads them itself.
        if own := [path for path in own if not path.startswith(self._worker.local_directory)]:
            files = [(path, modules.digest(path)) for path in own]
            self._worker.log_event(IMPORTED, {"files": files})


def _source(module: object) -> str | None:
    try:
        # Asking in the usual way would make a lazy module load itself.
        path = object.__getattribute__(module, "__file__")
    except AttributeError:
        return None
    return os.path.abspath(path) if isinstance(path, str) else None
