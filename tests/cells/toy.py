"""The toy batch system in tests/toy, which dask_drmaa knows only through an entry point."""

from pathlib import Path

from .base import Cell

TESTS = Path(__file__).parents[1]


class Toy(Cell):
    #: The directory of its command, which the ``system`` fixture puts on the PATH.
    bin = TESTS / "toy"

    def start(self):
        # With PYTHONPATH, a driver in a process of its own finds the plug-in too.
        self.env = {"TOY_SPOOL": str(self.root), "PYTHONPATH": str(TESTS)}
        self.path += f":{self.bin}"

    def _lines(self):
        return {line.split()[0]: line for line in self.run("toyq", "list").splitlines()}

    def queue(self):
        return {id: "running" for id, line in self._lines().items() if line.split()[1] == "running"}

    def cancel(self, *ids):
        self.run("toyq", "cancel", *ids)

    def describe(self, job_id):
        return self._lines()[job_id]
