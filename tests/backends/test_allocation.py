"""``backend="allocation"``. Each driver runs in a real job of four cores and 8 GiB on each node."""

import json
import os
import re
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from cells import wait_until
from helpers import ROOT, is_alive, node_processes

from dask_drmaa import BatchSystemError, DRMAACluster

pytestmark = pytest.mark.on("wide")

GIB = 2**30
PREAMBLE = f"""
import json, os, sys, time
sys.path.append({str(ROOT / "tests")!r})
import pytest
from cells import wait_until
from dask_drmaa import *

def tell(name, value=None):
    with open("telling", "w") as file:
        json.dump(value, file)
    os.rename("telling", name)

def hear(name):
    wait_until(lambda: os.path.exists(name), 120)

def workers(cluster):
    def facts(dask_worker):
        limit, gpus = dask_worker.memory_manager.memory_limit, os.getenv("CUDA_VISIBLE_DEVICES")
        return dict(threads=dask_worker.state.nthreads, memory=limit, gpus=gpus, pid=os.getpid(),
                    scratch=dask_worker.local_directory, greeting=os.getenv("GREETING"),
                    step_cpus=os.getenv("SLURM_CPUS_ON_NODE"))
    found, known = cluster.get_client().run(facts), cluster.scheduler.workers
    return [dict(seen, host=known[at].extra["job_host"]) for at, seen in found.items()]
"""


class Script:
    """A batch script that runs Python. It stays afterwards, so that the job cleans up nothing."""

    def __init__(self, system, code, seconds=600, before=""):
        Path("analysis.py").write_text(PREAMBLE + textwrap.dedent(code))
        Path("batch.sh").write_text(
            f"#!/bin/bash\ncd {os.getcwd()}\n"
            f"export GREETING=\"it's\"$'\\n'late\n"
            f"{before} {sys.executable} analysis.py > output 2>&1\n"
            "echo $? > exiting; mv exiting status; sleep 300\n"
        )
        self.job_id = system.cell.allocate("batch.sh", seconds)
        system.stack.callback(system.cell.cancel, self.job_id)

    def hear(self, name):
        wait_until(lambda: os.path.exists(name) or os.path.exists("status"), 120)
        assert os.path.exists(name), self.output()
        return json.loads(Path(name).read_text())

    def output(self):
        return Path("output").read_text()


def sizes(workers):
    return sorted((worker["threads"], worker["memory"] // GIB) for worker in workers)


def test_it_fills_the_job_submits_nothing_and_leaves_the_exit_status_alone(system):
    script = Script(
        system,
        f"""
        import dask
        dask.config.set(drmaa__cores=1, drmaa__nodes=9, drmaa__queue="none", drmaa__walltime="1s")
        cluster = DRMAACluster(backend="allocation")
        cluster.wait_for_workers({len(system.cell.nodes)})
        tell("workers", workers(cluster))
        hear("go")
        sys.exit(7)
        """,
    )
    workers = script.hear("workers")
    assert sorted(worker["host"] for worker in workers) == sorted(system.cell.nodes)
    assert sizes(workers) == [(3, 6)] + [(4, 8)] * (len(workers) - 1)
    assert {worker["gpus"] for worker in workers} == {
        None if "gridengine" in system.name else "0,1"
    }
    assert {worker["greeting"] for worker in workers} == {"it's\nlate"}
    assert list(system.queue()) == [script.job_id]
    processes = [process for worker in workers for process in node_processes(worker["pid"])]
    Path("go").touch()
    assert (script.hear("status"), script.output()) == (7, "")
    assert not any(map(is_alive, processes))
    assert not any(os.path.exists(worker["scratch"]) for worker in workers)


@pytest.mark.on("slurm")
def test_keywords_ask_for_less_and_scaling_stays_within(system):
    script = Script(
        system,
        """
        for keywords in [{"nodes": 4}, {"cores": 5}, {"memory": "9GiB"}, {"gpus": 3},
                         {"processes": 5}]:
            with pytest.raises(ValueError, match=f"Bad {min(keywords)}=.*Slurm job .* has"):
                DRMAACluster(backend="allocation", **keywords)
        cluster = DRMAACluster(backend="allocation", nodes=2, cores=2, nanny=False)
        cluster.wait_for_workers(2)
        tell("first", workers(cluster))
        cluster.scale(4)
        cluster.wait_for_workers(4)
        tell("full", workers(cluster))
        for too_much in (lambda: cluster.scale(5), cluster.start_workers,
                         lambda: cluster.adapt(minimum=5)):
            with pytest.raises(ValueError, match="room for 4 job"):
                too_much()
        with pytest.raises(WorkerStartError, match="5 workers cannot come"):
            cluster.wait_for_workers(5)
        with pytest.raises(ValueError, match="Bad cores=3"):
            cluster.add_pool("big", cores=3)
        client = cluster.get_client()
        data = client.scatter(list(range(8)))
        cluster.scale(1)
        wait_until(lambda: len(cluster.workers) == 1)
        tell("data", client.gather(data))
        """,
        before="srun -N1 -n1 -c1 --mem-per-cpu=1000",  # whose variables must not shape our steps
    )
    first, full = script.hear("first"), script.hear("full")
    assert sorted(worker["host"] for worker in first) == ["node2", "node3"]
    assert sizes(full) == [(2, 4)] * 4
    assert len({(worker["host"], worker["gpus"]) for worker in full}) == 4
    assert (script.hear("data"), script.hear("status")) == (list(range(8)), 0)
    assert script.output() == ""


@pytest.mark.on("slurm")
@pytest.mark.parametrize("gpus", ["--gpus=4 --gpus-per-node=2", "--gpus-per-task=1"])
def test_under_salloc_no_node_is_the_drivers_and_the_end_raises(system, gpus):
    code = """
        import signal
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        with DRMAACluster(backend="allocation", processes=2) as cluster:
            cluster.wait_for_workers(4)
            tell("workers", workers(cluster))
            os.system("scancel $SLURM_JOB_ID")
            wait_until(lambda: not cluster.observed)
            with pytest.raises(WorkerStartError, match="has ended"):
                cluster.get_client().submit(abs, -1).result()
        tell("raised")
    """
    Path("analysis.py").write_text(PREAMBLE + textwrap.dedent(code))
    request = f"-pwide.q -N2 --ntasks-per-node=2 -c2 --mem-per-cpu=1G {gpus}"
    salloc = system.spawn("salloc", *request.split(), sys.executable, "analysis.py")
    _, errors = salloc.communicate(timeout=120)
    assert os.path.exists("raised"), errors
    workers = json.loads(Path("workers").read_text())
    assert (sizes(workers), sorted(worker["gpus"] for worker in workers)) == (
        [(2, 2)] * 4,
        list("0011"),
    )


def test_a_lost_worker_comes_back_and_all_end_when_the_driver_is_killed(system):
    count = len(system.cell.nodes)
    script = Script(
        system,
        f"""
        cluster = DRMAACluster(backend="allocation")
        cluster.wait_for_workers({count})
        before = set(cluster.workers)
        tell("before", workers(cluster))
        wait_until(lambda: len(cluster.observed - before) == 2)
        cluster.wait_for_workers({count})
        tell("after", [os.getpid(), workers(cluster)])
        time.sleep(300)
        """,
    )
    for worker in script.hear("before")[:2]:
        for process in node_processes(worker["pid"]):
            process.kill()
    driver, workers = script.hear("after")
    assert sorted(worker["host"] for worker in workers) == sorted(system.cell.nodes)
    processes = [process for worker in workers for process in node_processes(worker["pid"])]
    processes += psutil.Process(driver).children(recursive=True)
    psutil.Process(driver).kill()
    wait_until(lambda: not any(map(is_alive, processes)))
    assert script.hear("status") == 137
    assert not any(os.path.exists(worker["scratch"]) for worker in workers)
    assert not list(Path().glob("dask-logs/*/private"))


@pytest.mark.on("slurm")
def test_the_others_work_on_when_a_node_is_down_or_starts_no_worker(system):
    script = Script(
        system,
        """
        prologue = '[ $SLURMD_NODENAME != node2 ] || { echo no licence >&2; false; }'
        cluster = DRMAACluster(backend="allocation", job_script_prologue=prologue)
        with pytest.raises(WorkerStartError, match="start on the node node2.*Its log is"):
            cluster.wait_for_workers(3)
        cluster.wait_for_workers(2)
        tell("workers", workers(cluster))
        wait_until(lambda: len(cluster.observed) == 1)
        with pytest.raises(WorkerStartError, match="node3"):
            cluster.wait_for_workers(2)
        tell("result", cluster.get_client().submit(abs, -1).result())
        """,
    )
    [pid] = [worker["pid"] for worker in script.hear("workers") if worker["host"] == "node3"]
    processes = node_processes(pid)
    with system.cell.node_down("node3", [processes[0].parent(), *processes]):
        assert (script.hear("result"), script.hear("status")) == (1, 0)
    assert "The other nodes work on" in script.output()


@pytest.mark.on("slurm")
def test_a_task_for_a_pool_without_room_says_what_to_scale_down(system):
    script = Script(
        system,
        """
        cluster = DRMAACluster(backend="allocation", nodes=1, nanny=False)
        cluster.add_pool("special", resources={"A": 1}).adapt(interval="2s")
        future = cluster.get_client().submit(abs, -1, resources={"A": 1})
        wait_until(lambda: cluster.history.warnings)
        cluster.scale(0)
        tell("result", future.result(60))
        """,
    )
    assert (script.hear("result"), script.hear("status")) == (1, 0)
    [warning] = script.output().splitlines()
    assert re.search("need A=1 .* room for only 1 job.* Scale those down first", warning)


def test_a_warning_comes_before_the_time_runs_out(system):
    code = 'cluster = DRMAACluster(backend="allocation", n_workers=0); tell("up"); time.sleep(300)'
    script = Script(system, code, seconds=60 if system.name == "slurm" else 32)
    script.hear("up")
    warning = rf"job {re.escape(script.job_id)}, runs out of time in 0:00:(1[0-5]|0[1-9])"
    wait_until(lambda: re.search(warning, script.output()), 70)


def test_outside_a_job_it_says_so(system):
    with pytest.raises(BatchSystemError, match="this process is not in a job"):
        DRMAACluster(backend="allocation")


@pytest.mark.on("slurm")
def test_all_components_of_a_heterogeneous_salloc_are_used_and_tasks_can_call_srun(system):
    Path("analysis.py").write_text(
        PREAMBLE
        + textwrap.dedent("""
        import subprocess
        with DRMAACluster(backend="Allocation", nanny=False) as cluster:
            cluster.wait_for_workers(2, timeout=90)
            tell("workers", workers(cluster))
            command = ["srun", "-N1", "-n1", "echo", "ran"]
            said = cluster.get_client().run(subprocess.check_output, command, text=True, timeout=30)
            tell("said", list(said.values()))
        """)
    )
    request = "-pwide.q -wnode2 -c2 --mem=2G : -pwide.q -wnode3 -c4 --mem=3G"
    command = "salloc", *request.split(), "env", "SRUN_CPUS_PER_TASK=1", sys.executable
    driver = system.spawn(*command, "analysis.py")
    output = driver.communicate(timeout=180)
    assert driver.returncode == 0, output
    workers = json.loads(Path("workers").read_text())
    assert {(it["host"], it["threads"]) for it in workers} == {("node2", 2), ("node3", 4)}
    assert {it["step_cpus"] for it in workers} == {"2", "4"}
    assert json.loads(Path("said").read_text()) == ["ran\n"] * 2


@pytest.mark.on("slurm")
def test_the_srun_of_a_task_sees_the_whole_allocation_as_the_program_does(system):
    script = Script(
        system,
        """
        import subprocess

        def hosts():
            command = ["srun", "printenv", "SLURMD_NODENAME"]
            return sorted(subprocess.check_output(command, text=True, timeout=60).split())

        with DRMAACluster(backend="allocation", nodes=1, nanny=False) as cluster:
            tell("hosts", [hosts(), cluster.get_client().submit(hosts).result()])
        """,
    )
    assert script.hear("hosts") == [["node", "node2", "node3"]] * 2
