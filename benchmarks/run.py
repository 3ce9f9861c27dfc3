"""Measure dask_drmaa beside dask-jobqueue, on private Grid Engine and Slurm cells.

Each trial runs in a fresh Python, after its imports, and the two libraries take turns.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).absolute().parent
TESTS = HERE.parent / "tests"
sys.path.insert(0, str(TESTS))

from cells import GridEngine, Slurm, wait_until  # noqa: E402
from cells.gridengine import PROGRAMS  # noqa: E402

# Debian's wrappers around qsub and qdel take far longer than the commands, which would tell
# against a library that runs one for each job.
PATH = f"{PROGRAMS}:{os.environ['PATH']}"
CELLS = {"gridengine": GridEngine, "slurm": Slurm}
OURS = ("drmaa",)
#: In one Python, for a trial that returns the figures of each.
BOTH = ("both",)
SLURM = ("slurm",)


class Trial(NamedTuple):
    #: A function in the package ``trials``, and its arguments.
    call: str
    libraries: tuple = ("drmaa", "jobqueue")
    systems: tuple = tuple(CELLS)
    jobs_start: bool = True


TRIALS = [
    Trial("starting.first_result 1"),
    Trial("starting.first_result 8"),
    Trial("starting.wide", OURS, SLURM),
    Trial("starting.adaptive"),
    Trial("detaching.clusters 20", OURS),
    *(Trial(f"resuming.many_tasks {n}", OURS, SLURM, jobs_start=False) for n in (10000, 100000)),
    Trial("resuming.overhead", OURS, SLURM),
    Trial("resuming.kills 1", OURS),
    *(
        Trial(f"computing.{name} {hosts}", BOTH, SLURM)
        for name in ("idle_transfer", "transfer", "workloads", "python")
        for hosts in (1, 2)
    ),
    Trial("surviving.sweep", systems=SLURM),
    Trial("surviving.pipeline", systems=SLURM),
    Trial("storing.overhead", OURS, SLURM),
    Trial("guarding.small_tasks", OURS, SLURM),
    Trial("guarding.start 200", OURS, SLURM),
    Trial("storing.rates", OURS, SLURM),
    *(Trial(f"storing.many {n} {gib}", OURS, SLURM) for n in (10000, 100000) for gib in (0, 10)),
    Trial("queueing.queue", jobs_start=False),
    Trial("queueing.at_scale 1000", OURS, jobs_start=False),
    Trial("queueing.at_scale 10000", OURS, jobs_start=False),
    Trial("queueing.connected", OURS),
    Trial("adapting.many_tasks 100000", systems=SLURM, jobs_start=False),
    *(Trial(f"adapting.many_pools {n}", OURS, SLURM, jobs_start=False) for n in (1, 20, 40)),
    Trial("crowds.shrink 500", systems=SLURM, jobs_start=False),
    *(Trial(f"crowds.life {n}", OURS, SLURM, jobs_start=False) for n in (100, 1000)),
    Trial("crowds.turnover 10000", OURS, SLURM, jobs_start=False),
]


def run_trial(cell, system, trial, library):
    queue = contextlib.nullcontext() if trial.jobs_start else cell.full()
    with tempfile.TemporaryDirectory() as directory, queue:
        done = subprocess.run(
            [sys.executable, "-m", "trials", library, system, *trial.call.split()],
            env={
                **cell.environ,
                "HOME": directory,
                "XDG_STATE_HOME": directory,
                "PATH": PATH,
                "PYTHONPATH": f"{HERE}:{TESTS}",
            },
            cwd=directory,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{trial.call} failed for {library} on {system}:\n{done.stderr[-3000:]}")
        wait_until(lambda: not cell.queue(), 120)
    return json.loads(done.stdout.splitlines()[-1])


def repeat(cell, system, trial, repeats):
    """For each library, the values that each figure has had."""
    runs = [
        [each for library in trial.libraries for each in run_trial(cell, system, trial, library)]
        for _ in range(repeats)
    ]
    return [
        {name: [run[name] for run in found] for name in found[0]}
        for found in zip(*runs, strict=True)
    ]


def ratio(ours, theirs):
    """The mean ratio of figures that were measured side by side, and twice its standard error."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5 if len(ratios) > 1 else math.nan
    return f"{statistics.mean(ratios):9.2f} ± {error:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--trials", nargs="+", default=[""], help="such as crowds, or crowds.life")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    for system in arguments.systems:
        print(f"\n{system}, {os.cpu_count()} cores, medians of {arguments.repeats}")
        print(f"{'':60}{'dask_drmaa':>15}{'dask-jobqueue':>15}")
        for trial in TRIALS:
            if system in trial.systems and trial.call.startswith(tuple(arguments.trials)):
                with CELLS[system]() as cell:
                    figures = repeat(cell, system, trial, arguments.repeats)
                print(trial.call)
                for name in figures[0]:
                    values = [each[name] for each in figures]
                    medians = "".join(f"{statistics.median(each):15.4g}" for each in values)
                    end = ratio(*values) if trial.libraries == BOTH else ""
                    print(f"  {name:58}{medians}{end}", flush=True)


if __name__ == "__main__":
    main()
