"""A real batch system books the same jobs for dask-jobqueue and for us."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest
from cells import wait_until

#: For each case on its standard input: make the cluster and scale it, then close it when told.
PROGRAM = """
import importlib, json, sys, warnings
import dask.config

warnings.simplefilter("ignore")
kind = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
for line in sys.stdin:
    keywords, amounts = json.loads(line)
    dask.config.refresh()
    on_loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with kind(**keywords, scheduler_options=on_loopback) as cluster:
        cluster.scale(**amounts)
        print(flush=True)
        sys.stdin.readline()
"""
SMALL = {"cores": 2, "memory": "2GB"}
ONE = {"jobs": 1}

SITE = """
jobqueue:
  slurm:
    name: site-worker
    cores: 8
    memory: 20 GB
    processes: null
    interface: null
    death-timeout: 60
    local-directory: $TMPDIR
    queue: other.q
    project: 1234
    walltime: '1-02'
    env-extra: ['#SBATCH --nice=7', module load python]
    job-extra: ['--comment=old']
    job-extra-directives: ['--gres=gpu:1']
    job-mem: null
    log-directory: null
  pbs:
    cores: 9
    memory: 10GB
    queue: other
    account: P123
    resource-spec: select=1:ncpus=9:mem=11GB
    walltime: 10:00:00
  sge:
    cores: 2
    memory: 3GB
    queue: all.q
    walltime: 10:00:00
    resource-spec: h_rss=3G
    job-extra: [-V]
"""
OWN_SECTION = """
jobqueue:
  long: {name: long, cores: 4, memory: 4GiB, processes: 2, python: null, interface: null,
    death-timeout: 60, local-directory: null, shared-temp-directory: null, extra: null,
    worker-command: distributed.cli.dask_worker, worker-extra-args: [], shebang: '#!/bin/bash -l',
    queue: null, account: physics, walltime: 120, env-extra: null, job-script-prologue: [],
    job-cpu: 6, job-mem: 5000, job-extra: null, log-directory: null}
"""

#: Each is a file, keywords, the arguments of ``scale``, and the number of jobs.
SLURM = [
    ("", {"cores": 24, "memory": "50 GB", "queue": "other.q", "account": "a1"}, {"n": 13}, 3),
    ("", {"cores": 1, "memory": "700MB", "walltime": "10:30", "job_name": "x"}, {"n": 2}, 2),
    ("", {"cores": 8, "memory": "16G", "walltime": 90, "project": "p"}, {"memory": "32G"}, 2),
    ("", {**SMALL, "job_cpu": 4, "job_mem": "3GB", "walltime": "2-0:30"}, {"cores": 5}, 3),
    ("", {**SMALL, "job_mem": "0", "walltime": "UNLIMITED"}, {"jobs": 2}, 2),
    ("", {**SMALL, "header_skip": ["--mem"], "job_extra": ["--mem-per-cpu=300"]}, ONE, 1),
    ("", {**SMALL, "account": "a", "job_directives_skip": ["-A", "-t ", "--mem"]}, ONE, 1),
    ("", {**SMALL, "job_directives_skip": ["-n", "-t"]}, ONE, 1),
    ("", {**SMALL, "job_extra_directives": ["-N 1", "--ntasks-per-node=2  # two"]}, ONE, 1),
    ("", {**SMALL, "job_extra_directives": ["--exclusive", "-p other.q", "-t 5"]}, ONE, 1),
    (SITE, {}, {"n": 5}, 2),
    (SITE, {"account": "mine", "processes": 1, "job_extra_directives": []}, {"n": 2}, 2),
    ("jobqueue: {slurm: {walltime: null}}", {**SMALL, "processes": 4}, {"n": 5}, 2),
    (OWN_SECTION, {"config_name": "long"}, {"n": 3}, 2),
]
GRID_ENGINE = [
    ("", {**SMALL, "queue": "all.q", "project": "optics", "walltime": "3600"}, {"n": 5}, 3),
    ("", {**SMALL, "resource_spec": "h_rss=1G,h_rt=2:00:00", "job_name": "x"}, ONE, 1),
    ("", {**SMALL, "job_extra_directives": ["-cwd", "-S /bin/bash", "-j y", "-A a"]}, ONE, 1),
    ("", {**SMALL, "header_skip": ["h_rt"], "job_extra": ["-pe smp 2", "-l h_rt=900"]}, ONE, 1),
    (SITE, {}, {"jobs": 2}, 2),
]
PBS = [
    ("", {"cores": 24, "memory": "50 GB", "queue": "other", "account": "a1"}, {"n": 13}, 3),
    ("", {**SMALL, "project": "p", "walltime": "10:30", "job_name": "x"}, ONE, 1),
    ("", {**SMALL, "header_skip": ["select"], "job_extra": ["-l ncpus=3", "-l mem=4GB"]}, ONE, 1),
    ("", {**SMALL, "resource_spec": "select=1:ncpus=2,walltime=2:00:00"}, ONE, 1),
    ("", {**SMALL, "job_extra": ["-l walltime=7200,place=excl", "-l select=1:ncpus=3"]}, ONE, 1),
    ("", {**SMALL, "header_skip": ["walltime="], "env_extra": ["#PBS -l walltime=7200"]}, ONE, 1),
    (SITE, {}, {"n": 4}, 2),
]
#: For each system: the class, its cases, and what is compared of a job's description.
SYSTEMS = {
    "slurm": (
        "SLURMCluster",
        SLURM,
        r"\b(?:JobName|Partition|Account|NumCPUs|NumTasks|CPUs/Task|MinMemory\w+|TimeLimit|Nice"
        r"|TresPerNode|OverSubscribe)=\S+",
    ),
    "gridengine": (
        "SGECluster",
        GRID_ENGINE,
        r"(?:job_name|account|project|hard_queue_list): +\S+|\bh_(?:rt|rss)=\w+",
    ),
    "pbs": ("PBSCluster", PBS, r"(?:Job_Name|queue|Account_Name|Resource_List\.\w+) = .*"),
}


def booked(system, program, case, facts):
    text, keywords, amounts, count = case
    Path(".config/dask").mkdir(parents=True, exist_ok=True)
    Path(".config/dask/jobqueue.yaml").write_text(text)
    print(json.dumps([keywords, amounts]), file=program.stdin, flush=True)
    assert program.stdout.readline() == "\n", program.stderr.read()
    with contextlib.suppress(AssertionError):  # the caller shows the difference
        wait_until(lambda: len(system.queue()) == count, 20)
    job_ids = list(system.queue())
    description = "".join(map(system.cell.describe, job_ids[:1]))
    description = re.sub(r"(?i)(\d+)gb", lambda it: f"{int(it[1]) * 1024}mb", description)
    print(file=program.stdin, flush=True)
    wait_until(lambda: not system.queue())
    return len(job_ids), {fact.lower() for fact in re.findall(facts, description)}, description


@pytest.mark.on(*SYSTEMS)
def test_both_libraries_book_the_same(system):
    kind, cases, facts = SYSTEMS[system.name]
    if system.name == "gridengine":
        system.cell.add_project("optics")
    peer, ours = (
        system.spawn(sys.executable, "-c", PROGRAM, module, kind)
        for module in ("dask_jobqueue", "dask_drmaa.jobqueue")
    )
    with system.cell.full():
        for case in cases:
            *theirs, _ = booked(system, peer, case, facts)
            *mine, description = booked(system, ours, case, facts)
            assert mine == theirs, case
            assert (mine[0], len(mine[1]) >= 3) == (case[-1], True), case
            # The stated difference: there, cores and memory are reserved only by us.
            if system.name == "gridengine":
                assert re.search("mem_free=1908M|h_rss", description)
                assert "smp range: 2" in description
