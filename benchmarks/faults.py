"""What the soak does to the batch system's commands, its queue, jobs, tasks and the store.

Only two things excuse a loss: a worker that is killed before it has stored the data, and damage to
the record of that data.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import time
from pathlib import Path

import dask
from cells import wait_until
from distributed import KilledWorker
from helpers import job_processes, stopped

from dask_drmaa import TaskTimeoutError

#: After this long, a wait is a hang.
HANG_SECONDS = 300
MOST_JOBS = 4
PROLOGUE = "test ! -e broken"
#: The user's own module, which the workload's tasks call.
MODEL = Path("model.py")
MODEL_CODE = """import time, zlib
def checksum(data, seconds):
    time.sleep(seconds)
    return zlib.crc32(data)
"""

_EMPTY_QSTAT = "<job_info><queue_info/><job_info/></job_info>"
_CACHE_SECONDS = 10
_CACHE = f"""cache=$0.$(cksum <<< "$*" | tr -d ' ')
[ -n "$(find $cache -newermt '{_CACHE_SECONDS} seconds ago' 2>/dev/null)" ] ||
    {{ $real "$@" > $cache.new && mv $cache.new $cache || exit; }}
exec cat $cache"""
_LOSE = "(( n % 3 == 0 )) && exit; (( n % 3 == 1 )) && kill -KILL $$"
#: Shell that runs in front of each command, with the number of the call in ``n``.
COMMAND_FAULTS = {
    "honest commands": {},
    "empty listings": {
        "squeue": "(( n % 3 )) || exit 0",
        "qstat": f"(( n % 3 )) || exec echo '{_EMPTY_QSTAT}'",
    },
    "stale listings": {"squeue": _CACHE, "qstat": _CACHE},
    "lost cancellations": {"scancel": _LOSE, "qdel": _LOSE},
    "odd submissions": {
        "sbatch": """$real "$@" >/dev/null
        (( n % 2 )) || { echo "sbatch: error: Unexpected message received" >&2; exit 1; }"""
    },
}


class Wrappers:
    """A site's scripts around the batch system's commands, in a directory for the ``PATH``."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        self._real = {name: shutil.which(name) for each in COMMAND_FAULTS.values() for name in each}
        self.choose("honest commands")

    def choose(self, fault):
        for name, real in self._real.items():
            count = 'echo >> "$0.calls"; n=$(wc -l < "$0.calls")'
            lines = ["#!/bin/bash", f"real={real}", count, COMMAND_FAULTS[fault].get(name, "")]
            new = self.directory / "new"
            new.write_text("\n".join([*lines, 'exec $real "$@"\n']))
            new.chmod(0o755)
            new.replace(self.directory / name)


class Faults:
    """Each returns when the cluster has no more to fear from it."""

    def __init__(self, cell, cluster, client, random):
        self._cell, self._cluster, self._client, self._random = cell, cluster, client, random
        #: For each key whose data may be lost: why.
        self.excuses = {}

    def all(self):
        return [
            self.closed_queue,
            self.failing_prologue,
            self.deleted_logs,
            self.frozen_controller,
            self.default_time_limit,
            self.closed_queue_at_time_limit,
            self.queued_jobs_cancelled,
            self.damaged_store,
            self.cancelled_job,
            self.terminated_job,
            self.killed_job,
            self.suspended_job,
            self.frozen_job,
            self.hanging_tasks,
            self.crashing_task,
            self.growing_task,
            self.edited_code,
            *([self.preempted_job] if hasattr(self._cell, "preempt") else []),
        ]

    def rescale(self, times=1):
        for _ in range(times):
            size = self._random.randint(1, MOST_JOBS)
            if self._random.random() < 0.25:
                self._cluster.adapt(minimum=1, maximum=size, idle_timeout=3)
            else:
                self._cluster.scale(size)
            time.sleep(self._random.uniform(0.2, 4))

    # The site

    def closed_queue(self):
        self._grow_through(self._cell.closed())

    def failing_prologue(self):
        with contextlib.ExitStack() as mending:
            Path("broken").touch()
            mending.callback(Path("broken").unlink)
            self._grow_through(mending)

    def deleted_logs(self):
        shutil.rmtree("dask-logs", ignore_errors=True)
        self._working(self._add_job())

    def frozen_controller(self):
        with self._cell.frozen():
            self.rescale(6)

    def default_time_limit(self):
        self._scale_and_wait()
        with self._cell.time_limit(1):
            time.sleep(_CACHE_SECONDS)
            self._working(self._add_job())
            job = self._jobs("running")[-1]
            self._wait(lambda: job.status.limit_at or job.state == "ended")
        self._wait(lambda: job.state == "ended")
        assert (job.reason, job.exit_status) in [("walltime", 0), ("walltime", None)], job

    def closed_queue_at_time_limit(self):
        self._end_all_jobs()
        with self._cell.time_limit(1):
            self._scale_and_wait()
            jobs = self._jobs("running")
            self._wait(lambda: all(job.status.limit_at for job in jobs))
            with self._cell.closed():
                self._wait(lambda: all(job.state == "ended" for job in jobs))
        self._scale_and_wait()

    def damaged_store(self):
        """Change one byte in some records, and end all jobs so that the records are read."""
        records = self._records()
        for key in self._random.sample(list(records), len(records) // 4):
            path, offset, size = records[key]
            self.excuses[key] = "damaged record"
            with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
                position = file.seek(offset + self._random.randrange(size))
                byte = file.read(1)[0]
                os.pwrite(file.fileno(), bytes([byte ^ 1]), position)
        self._end_all_jobs()
        self._scale_and_wait()

    def queued_jobs_cancelled(self):
        with self._cell.full():
            self._cell.cancel(*self._cluster.start_workers(40)[:3])
            self.rescale()

    # One job

    def cancelled_job(self):
        job = self._victim()
        self._cell.cancel(job.job_id)
        self._wait(lambda: job.state == "ended")

    def terminated_job(self):
        job = self._victim()
        for process in self._processes(job):
            process.send_signal(signal.SIGTERM)
        self._rescale_until_ended(job)

    def killed_job(self):
        job = self._victim()
        [address], processes = job.status.addresses, self._processes(job)
        with stopped(processes):
            time.sleep(1)  # for its last messages
            unstored = self._client.has_what([address])[address] - self._records().keys()
            self.excuses.update(dict.fromkeys(unstored, "not yet stored"))
            for process in processes:
                process.kill()
        self._rescale_until_ended(job)

    def suspended_job(self):
        with self._cell.suspended(self._victim().job_id):
            time.sleep(self._random.uniform(10, 40))

    def frozen_job(self):
        with stopped(self._processes(self._victim())):
            time.sleep(self._random.uniform(10, 50))

    def preempted_job(self):
        self._scale_and_wait()
        with self._cell.partition(GraceTime=60):
            [job_id] = self._cluster.start_workers(gpus=1)
            job = self._cluster.jobs[job_id]
            self._wait(lambda: any(self._client.has_what(job.status.addresses).values()))
            self._cell.preempt()
            self._wait(lambda: job.state == "ended")

    # Tasks and code

    def hanging_tasks(self):
        with dask.annotate(task_timeout=2):
            in_c = self._client.submit(time.sleep, 1000, pure=False)
            with_the_gil = self._client.submit(lambda: ctypes.PyDLL(None).sleep(1000), pure=False)
        # Data that is scattered just as the GIL is taken cannot be stored before the worker dies.
        unstored, deadline = set(), time.monotonic() + HANG_SECONDS
        while not with_the_gil.done() and time.monotonic() < deadline:
            in_memory = set().union(*self._client.has_what().values())
            before, unstored = unstored, in_memory - self._records().keys()
            self.excuses.update(dict.fromkeys(before & unstored, "not yet stored"))
            time.sleep(1.5)
        for future in (in_c, with_the_gil):
            assert isinstance(future.exception(HANG_SECONDS), TaskTimeoutError)

    def crashing_task(self):
        crash = self._client.submit(ctypes.string_at, 0, pure=False)
        assert isinstance(crash.exception(HANG_SECONDS), KilledWorker)

    def growing_task(self):
        def grow():
            data = b"x" * 600 * 2**20
            time.sleep(1)
            return len(data)

        assert self._client.submit(grow, pure=False).result(HANG_SECONDS) == 600 * 2**20

    def edited_code(self):
        """Jobs that start meanwhile would give the workload wrong results from the edited file."""
        computation = self._client.submit(abs, -1, pure=False)
        computation.result(HANG_SECONDS)
        MODEL.write_text(MODEL_CODE.replace("crc32", "adler32"))
        self._end_all_jobs()
        self._scale_and_wait()
        time.sleep(3)
        MODEL.write_text(MODEL_CODE)

    # Steps

    def _wait(self, condition):
        return wait_until(condition, HANG_SECONDS)

    def _jobs(self, state):
        return [job for job in self._cluster.workers.values() if job.state == state]

    def _working(self, size):
        self._wait(lambda: len(self._jobs("running")) == size == len(self._cluster.workers))

    def _add_job(self):
        self._cluster.scale(size := len(self._jobs("running")) + 1)
        return size

    def _grow_through(self, trouble):
        """Nobody calls ``scale`` again when the trouble is over."""
        with trouble:
            size = self._add_job()
            time.sleep(self._random.uniform(10, 25))
        self._working(size)

    def _scale_and_wait(self):
        self._cluster.scale(size := self._random.randint(1, MOST_JOBS))
        self._working(size)

    def _end_all_jobs(self):
        self._cluster.scale(0)
        self._working(0)

    def _records(self):
        """Return where each key's record is."""
        locations = self._cluster.scheduler.plugins["drmaa-catalog"].index.locations.copy()
        return {task.key: location for task, location in locations.items()}

    def _victim(self):
        self._scale_and_wait()
        return self._random.choice(self._jobs("running"))

    def _processes(self, job):
        return job_processes(self._client, *job.status.addresses)

    def _rescale_until_ended(self, job):
        self.rescale()
        self._wait(lambda: job.state == "ended")
