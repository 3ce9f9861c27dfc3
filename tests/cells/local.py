"""This machine, in the role of a batch system, as the local backend uses it."""

import contextlib
import os
import signal

import psutil

from .base import Cell


class Local(Cell):
    wide = {"nodes": 2}

    def start(self):
        self.env = {"LOCAL_CELL": str(self.root)}

    def queue(self):
        jobs = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                leads = os.getsid(process.pid) == process.pid and process.name() == "bash"
                if leads and process.environ().get("LOCAL_CELL") == str(self.root):
                    jobs[str(process.pid)] = "running"
        return jobs

    def cancel(self, *ids):
        for job_id in ids:
            os.killpg(int(job_id), signal.SIGKILL)
