"""Measure dask_drmaa beside dask-jobqueue, on private Grid Engine and Slurm cells.

Each trial runs in a fresh Python, after its imports, and the two libraries take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from cells import GridEngine, Slurm, wait_until  # noqa: E402
from cells.gridengine import PROGRAMS  # noqa: E402

# Debian's wrappers around qsub and qdel take far longer than the commands, which would tell
# against a library that runs one for each job.
PATH = f"{PROGRAMS}:{os.environ['PATH']}"
CELLS = {"gridengine": GridEngine, "slurm": Slurm}
COMPARED = ["queue", "one_worker", "eight_processes", "adaptive"]
OURS_ALONE = ["scale_1000", "scale_10000", "connected", "transfer"]
KEPT_QUEUED = {"queue", "scale_1000", "scale_10000"}


def run_trial(cell, system, trial, library):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE / "trials.py", trial, library, system]
        done = subprocess.run(
            command,
            env={**cell.environ, "HOME": folder, "PATH": PATH},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(f"{trial} failed for {library} on {system}:\n{done.stderr[-3000:]}")
        wait_until(lambda: not cell.queue(), 120)
    return json.loads(done.stdout.splitlines()[-1])


def medians(cell, system, trial, libraries, repeats):
    """For each library, each figure's median."""
    runs = {library: [] for library in libraries}
    for _ in range(repeats):
        for library in libraries:
            if trial in KEPT_QUEUED:
                with cell.full():
                    runs[library].append(run_trial(cell, system, trial, library))
            else:
                runs[library].append(run_trial(cell, system, trial, library))
    return [
        {name: statistics.median(run[name] for run in found) for name in found[0]}
        for found in runs.values()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--trials", nargs="+", choices=COMPARED + OURS_ALONE)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    for system in arguments.systems:
        print(f"\n{system}, {os.cpu_count()} cores, medians of {arguments.repeats}")
        print(f"{'':58}{'dask_drmaa':>12}{'dask-jobqueue':>15}{'ratio':>8}")
        for trial in arguments.trials or COMPARED + OURS_ALONE:
            libraries = ["drmaa", "jobqueue"] if trial in COMPARED else ["drmaa"]
            with CELLS[system]() as cell:
                ours, *peers = medians(cell, system, trial, libraries, arguments.repeats)
            for name, value in ours.items():
                peer = "".join(f"{each[name]:15.4g}{each[name] / value:8.1f}" for each in peers)
                print(f"{name:58}{value:12.4g}{peer}", flush=True)


if __name__ == "__main__":
    main()
